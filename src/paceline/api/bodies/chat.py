"""The bodies that hold a chat. Every protocol is translated to `ChatRequest`."""

from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    field_validator,
    model_validator,
)

from paceline.api.bodies.base import ANY, Body, JsonObject, parsed
from paceline.api.bodies.generation import MAX_LOGPROBS, Generation, listed
from paceline.chat.template import IMAGE
from paceline.chat.tool_formats import Call, Json

MAX_PARTS = 16384  # in all the messages of a chat
MAX_TOOLS = 1024

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


def or_text(kind: str) -> Any:
    """Annotates a list of parts, for which a string may stand as one part of that kind."""

    def as_parts(content: object) -> object:
        return [{"type": kind, "text": content}] if isinstance(content, str) else listed(content)

    def schema(source: Any, handler: GetCoreSchemaHandler) -> Any:
        parts = Annotated[source, Field(fail_fast=True)]
        reader = BeforeValidator(as_parts, json_schema_input_type=str | source)
        return handler.generate_schema(Annotated[parts, reader])

    return GetPydanticSchema(schema)


def few_parts(messages: object) -> object:
    """This counts before anything is validated, which would hold up every other request."""
    lists, count = [messages] if isinstance(messages, list) else [], 0
    for parts in lists:
        if (count := count + len(parts)) > 2 * MAX_PARTS or len(parts) > MAX_PARTS:
            raise ValueError(
                f"it may have at most {MAX_PARTS} messages, and {2 * MAX_PARTS} with their parts"
            )
        fields = (it.get(key) for it in parts if isinstance(it, dict) for key in _NESTING)
        lists += [it for it in fields if isinstance(it, list)]
    return messages


_NESTING = "content", "tool_calls", "output", "summary"


class TextPart(Body):
    harmless = dict.fromkeys(["cache_control", "prompt_cache_breakpoint", "citations"], ANY)

    type: Literal["text"]
    text: str


Content = Annotated[list[TextPart], or_text("text")]


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"


class ImagePart(Body):
    harmless = dict.fromkeys(["cache_control", "prompt_cache_breakpoint"], ANY)

    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda it: {"url": it} if isinstance(it, str) else it)
    ]


def image_part(url: str, detail: Detail = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[Part], or_text("text")]


class FunctionCall(Body):
    harmless = {"parsed_arguments": ANY}  # which OpenAI's client adds to what it was sent

    name: str
    arguments: str | JsonObject = ""

    def as_object(self) -> Json:
        if not isinstance(self.arguments, str):
            return self.arguments
        with suppress(ValueError):
            if isinstance(value := parsed(self.arguments.strip() or "{}"), dict):
                return value
        return {"arguments": self.arguments}  # as after a call that was cut short


class ToolCall(Body):
    harmless = {"index": ANY, "provider_specific_fields": ANY}

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    harmless = {
        "tool_calls": ([],),
        **dict.fromkeys(
            ["annotations", "cache_control", "parsed", "provider_specific_fields"], ANY
        ),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _fit_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message can have tool_calls")
        if self.images and self.role not in ("user", "tool"):
            raise ValueError("only a user or tool message can have images")
        return self

    @property
    def text(self) -> str:
        return "".join(
            "\n".join(it.text for it in run if isinstance(it, TextPart))
            if kind == "text"
            else IMAGE * len(list(run))
            for kind, run in groupby(self.content, lambda part: part.type)
        )

    @property
    def images(self) -> list[ImageUrl]:
        return [part.image_url for part in self.content if isinstance(part, ImagePart)]

    def for_template(self) -> Json:
        calls = [Call(it.id, it.function.name, it.function.as_object()) for it in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        extras = {"name": self.name, "reasoning_content": reasoning, "calls": calls}
        message = {"role": self.role, "content": self.text}
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        return message | {name: value for name, value in extras.items() if value}


Messages = Annotated[
    list[ChatMessage], Field(min_length=1, fail_fast=True), BeforeValidator(few_parts)
]


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _require_object(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object":
            raise ValueError("its type must be object")
        return schema

    @property
    def arguments_schema(self) -> Json:
        return self.parameters or {"type": "object", "properties": {}}


class Tool(Body):
    harmless = {"cache_control": ANY}

    type: Literal["function"]
    function: Function

    def for_template(self) -> Json:
        function = self.function.model_dump(include={"name", "description"})
        return {
            "type": "function",
            "function": function | {"parameters": self.function.arguments_schema},
        }


class ToolChoice(Body):
    """The one form of all that `tool_choice` can say."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = Field(default=None, min_length=1, max_length=MAX_TOOLS)  # None is all
    once: bool = False

    @classmethod
    def read(cls, choice: Any) -> object:
        """Chat's spelling nests a level deeper than that of Responses."""
        match choice:
            case str() | ToolChoice():
                return {"mode": choice} if isinstance(choice, str) else choice
            case {"type": "function", "function": {"name": name}} | {
                "type": "function",
                "name": name,
            }:
                return {"mode": "required", "names": [name], "once": True}
            case {"type": "allowed_tools"} if isinstance(
                inner := choice.get("allowed_tools", choice), dict
            ) and isinstance(tools := inner.get("tools"), list):
                return {"mode": inner.get("mode"), "names": [_name_of(it) for it in tools]}
        raise ValueError("it must be none, auto, required, a function or allowed_tools")


def _name_of(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None


Choice = Annotated[ToolChoice, BeforeValidator(ToolChoice.read, json_schema_input_type=str | Json)]


class TemplateOptions(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Choice = ToolChoice()

    @property
    def shown_tools(self) -> list[Tool]:
        return [] if self.tool_choice.mode == "none" else self.tools

    @property
    def variables(self) -> Json:
        variables: Json = {"verbosity": self.verbosity} if self.verbosity else {}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= self.chat_template_kwargs
        # DeepSeek's templates have another name for it.
        return (
            {"thinking": variables["enable_thinking"]} | variables
            if "enable_thinking" in variables
            else variables
        )


class ChatRequest(Generation, TemplateOptions):
    messages: Messages
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=0, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False


class TokenizeRequest(TemplateOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
