"""OpenAI's Responses API, translated to a chat. Nothing is stored between requests."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from paceline.api.bodies.base import ANY, Body, JsonObject
from paceline.api.bodies.chat import (
    MAX_TOOLS,
    ChatRequest,
    Detail,
    Effort,
    Function,
    Verbosity,
    few_parts,
    image_part,
    or_text,
)
from paceline.api.bodies.generation import Generation
from paceline.api.errors import translated
from paceline.api.lookup import find_model
from paceline.api.openapi import MAY_STREAM
from paceline.api.reply import Reply, json_response
from paceline.api.text.prepare import chat_job, chat_tokens
from paceline.api.text.responses_format import ResponsesFormat
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

router = APIRouter()
_BOOKKEEPING = dict.fromkeys(["id", "status"], ANY)


class Text(Body):
    harmless = dict.fromkeys(["annotations", "logprobs", "parsed", "prompt_cache_breakpoint"], ANY)

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Texts = Annotated[list[Text], or_text("input_text")]


class InputImage(Body):
    harmless = {"prompt_cache_breakpoint": ANY}

    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"


Part = Annotated[Text | InputImage, Field(discriminator="type")]
Parts = Annotated[list[Part], or_text("input_text")]


class MessageItem(Body):
    harmless = _BOOKKEEPING | {"phase": ANY}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Body):
    harmless = _BOOKKEEPING | {"encrypted_content": ANY}

    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class CallItem(Body):
    harmless = _BOOKKEEPING | {
        "parsed_arguments": ANY,
        "async": (False,),
        "caller": ({"type": "direct"},),
    }

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(Body):
    harmless = _BOOKKEEPING | {"name": ANY, "caller": ({"type": "direct"},)}

    type: Literal["function_call_output"]
    call_id: str
    output: Parts


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")],
    Discriminator(
        lambda it: str(it.get("type") or "message") if isinstance(it, dict) else "message"
    ),
]


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else few_parts(given)


class _OfFunctionType(Body):
    type: Literal["function"]  # as a base it is checked first, so that errors name a hosted tool


class FunctionTool(Function, _OfFunctionType):
    harmless = {"async": (False,), "defer_loading": (False,), "output_schema": ANY}
    harmless |= {"allowed_callers": (["direct"],)}


class TextFormat(Body):
    harmless = {"description": ANY}

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Verbosity | None = None


class ReasoningOptions(Body):
    harmless = {"summary": ANY, "generate_summary": ANY}  # the reasoning comes whole
    harmless |= {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class ResponsesRequest(Body):
    harmless = Generation.harmless | {
        **dict.fromkeys(["client_metadata", "storage_routing", "access_programs"], ANY),
        **dict.fromkeys(["background_options", "max_tool_calls"], ANY),  # the last: of hosted tools
        "context_management": ([],),
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ANY,
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    model: str | None = None
    input: Annotated[
        list[Item],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=0)
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_needs_state(cls, body: object) -> object:
        for name in ("previous_response_id", "conversation"):
            if isinstance(body, dict) and body.get(name):
                message = f"{name} needs stored responses, and none are: send the whole input"
                raise RequestError(message, code="unsupported_parameter", param=name)
        match body:
            case {"prompt_cache_options": {"prewarm": True}}:
                raise ValueError("prewarm is not supported: set max_output_tokens to 0 instead")
        return body

    def as_chat(self) -> ChatRequest:
        form = self.text.format
        schema = None if form.schema_ is None else {"schema": form.schema_}
        chat = {name: value for name, value in self if name in ChatRequest.model_fields} | {
            "verbosity": self.text.verbosity,
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": it.type, "function": it} for it in self.tools],
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
        }
        return translated(ChatRequest, chat)

    def _messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls are separate items, but one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, OutputItem):
                content = _parts(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
                continue
            if isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, ReasoningItem):
                messages[-1]["reasoning"] = "\n".join(
                    it.text for it in item.content or item.summary
                )
            else:
                messages[-1]["content"] += _parts(item.content)
        return messages


def _parts(parts: list[Part]) -> list[Json]:
    return [
        {"type": "text", "text": it.text}
        if isinstance(it, Text)
        else image_part(it.image_url, it.detail)
        for it in parts
    ]


@router.post("/v1/responses", responses=MAY_STREAM)
async def create_response(body: ResponsesRequest, request: Request) -> Response:
    job = await chat_job(request, body.as_chat())
    echoed = "instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"
    # Not dumped by pydantic, which is slow to copy a large schema.
    settings = {name: getattr(body, name) for name in (*echoed, "tool_choice")} | {
        "reasoning": dict(body.reasoning),
        "text": {"format": {key.rstrip("_"): it for key, it in body.text.format if it is not None}},
        "tools": list(map(dict, body.tools)),
    }
    return Reply(job, ResponsesFormat(job, settings), body.stream)


@router.post("/v1/responses/input_tokens")
async def count_tokens(body: ResponsesRequest, request: Request) -> Response:
    model, chat = find_model(request, body.model), body.as_chat()
    tokens = await chat_tokens(request, model, chat.messages, chat, False)
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})
