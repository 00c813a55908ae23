"""Anthropic's Messages API, translated to a chat."""

from collections.abc import Iterable
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from paceline.api.bodies.base import ANY, Body, JsonObject
from paceline.api.bodies.chat import (
    MAX_TOOLS,
    ChatRequest,
    Content,
    Effort,
    TextPart,
    ToolChoice,
    ToolName,
    few_parts,
    image_part,
    or_text,
)
from paceline.api.errors import translated
from paceline.api.lookup import find_model
from paceline.api.openapi import MAY_STREAM
from paceline.api.reply import Reply, json_response
from paceline.api.text.messages_format import MessagesFormat
from paceline.api.text.prepare import chat_job, chat_tokens
from paceline.chat.tool_formats import Json

router = APIRouter()


class ThinkingBlock(Body):
    harmless = {"signature": ANY, "cache_control": ANY}

    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Body):
    harmless = {"cache_control": ANY, "caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class InlineSource(Body):
    harmless = {"media_type": ANY}  # the file itself says

    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    harmless = {"cache_control": ANY}

    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")


def _as_parts(blocks: Iterable[object]) -> list[Json]:
    parts = []
    for block in blocks:
        match block:
            case TextPart(text=text):
                parts.append({"type": "text", "text": text})
            case ImageBlock(source=UrlSource(url=url)):
                parts.append(image_part(url))
            case ImageBlock(source=InlineSource(data=data)):
                parts.append(image_part(f"data:;base64,{data}"))
    return parts


ResultPart = Annotated[TextPart | ImageBlock, Field(discriminator="type")]


class ToolResultBlock(Body):
    harmless = {"cache_control": ANY, "status": ("completed",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultPart], or_text("text")] = []
    is_error: bool = False

    def as_chat(self) -> Json:
        parts = _as_parts(self.content)
        if self.is_error:
            first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts.insert(0, {"type": "text", "text": f"Error: {first}"})
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


Block = Annotated[
    TextPart | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], or_text("text")]

    def as_chat(self) -> list[Json]:
        blocks = self.content
        results = [it.as_chat() for it in blocks if isinstance(it, ToolResultBlock)]
        own = {
            "role": self.role,
            "content": _as_parts(blocks),
            "reasoning": "\n".join(it.thinking for it in blocks if isinstance(it, ThinkingBlock)),
            "tool_calls": [
                {"id": it.id, "function": {"name": it.name, "arguments": it.input}}
                for it in blocks
                if isinstance(it, ToolUseBlock)
            ],
        }
        return results if results and len(results) == len(blocks) else [*results, own]


class MessagesTool(Body):
    harmless = {"cache_control": ANY, "eager_input_streaming": ANY, "defer_loading": (False,)}
    harmless |= {"allowed_callers": (["direct"],), "input_examples": ([],)}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: JsonObject
    strict: bool = False

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(mode="required", names=[self.name], once=True)
        mode: Literal["auto", "required", "none"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode=mode, once=self.disable_parallel_tool_use)


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(Body):
    harmless = dict.fromkeys(["metadata", "service_tier", "cache_control", "speed"], ANY) | {
        **dict.fromkeys(["inference_geo", "diagnostics"], ANY),
        "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},),
    }

    model: str | None = None
    messages: Annotated[
        list[Message], Field(min_length=1, fail_fast=True), BeforeValidator(few_parts)
    ]
    system: Annotated[Content, BeforeValidator(few_parts)] = []
    tools: list[MessagesTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()

    def as_chat(self, **generation: object) -> ChatRequest:
        system = [{"role": "system", "content": self.system}] if self.system else []
        form, last = self.output_config.format, self.messages[-1]
        chat = {
            "model": self.model,
            "messages": system + [it for message in self.messages for it in message.as_chat()],
            "continue_final_message": last.role == "assistant",
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "chat_template_kwargs": {"enable_thinking": self.thinking.type != "disabled"},
            "reasoning_effort": self.output_config.effort,
            "thinking_token_budget": self.thinking.budget_tokens,
            "structured_outputs": form and {"json": form.schema_},
        }
        return translated(ChatRequest, chat | generation)


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0)
    stop_sequences: list[str] = Field([], fail_fast=True)
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


@router.post("/v1/messages", responses=MAY_STREAM)
async def create_message(body: MessagesRequest, request: Request) -> Response:
    sampling = body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
    # Clients must give max_tokens, and often give more than a small context holds.
    job = await chat_job(request, body.as_chat(stop=body.stop_sequences, **sampling), clamp=True)
    return Reply(
        job, MessagesFormat(job, body.max_tokens, body.thinking.display != "omitted"), body.stream
    )


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request) -> Response:
    model, chat = find_model(request, body.model), body.as_chat()
    tokens = await chat_tokens(request, model, chat.messages, chat, False)
    return json_response({"input_tokens": len(tokens)})
