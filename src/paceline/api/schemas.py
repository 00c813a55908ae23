"""Request bodies. A field that is not known here is refused, since it might change the answer."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    model_validator,
)

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_PARTS = 16384  # in all the messages of a chat
MAX_PROMPT_TOKENS = 1 << 22  # over all of a request's choices
MAX_ECHOED_LOGPROBS = 1 << 21
MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids

_ANY = object()


def _listed(value: object) -> list[Any]:
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list")
    return [value] if isinstance(value, str) else value


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else _listed(content)


def _as_prompts(prompt: object) -> object:
    is_tokens = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))
    return [prompt] if is_tokens else _listed(prompt)


# These two count before anything is validated, which would hold up every other request.


def _few_biases(biases: object) -> object:
    if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
        raise ValueError(f"it has {len(biases)} tokens; the limit is {MAX_LISTED_TOKENS}")
    return biases


def _few_parts(messages: object) -> object:
    if isinstance(messages, list) and len(messages) <= MAX_PARTS:
        contents = [message.get("content") for message in messages if isinstance(message, dict)]
        if sum(len(it) if isinstance(it, list) else 1 for it in contents) <= MAX_PARTS:
            return messages
    raise ValueError(f"it must be a list of messages, with at most {MAX_PARTS} parts in all")


TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[TokenIds, Tag("tokens")],
    Discriminator(lambda prompt: "tokens" if isinstance(prompt, list) else "text"),
]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Body(BaseModel):
    # A length limit makes pydantic read each string, and so refuse half of a surrogate pair.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=1 << 30)
    # Fields that change nothing, or nothing while they have one of these values.
    harmless: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        kept = {}
        for name, value in body.items():
            values = cls.harmless.get(name, ())
            if value is not None and values is not _ANY and value not in values:
                kept[name] = value
                if len(kept) > len(cls.model_fields):
                    break  # one of them is unknown, and one error is enough
        return kept


class StreamOptions(Body):
    harmless = {"include_obfuscation": _ANY}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Body):
    """What both kinds of completion take. Unset sampling fields follow the model's defaults."""

    harmless: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["user", "metadata", "store", "service_tier", "safety_identifier"], _ANY),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention", "prediction"], _ANY),
        "parallel_tool_calls": _ANY,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "best_of": (1,),
        "suffix": ("",),
        "use_beam_search": (False,),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63, description="0 or -1 keeps every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Bias], BeforeValidator(_few_biases)] = {}
    stop: Annotated[
        list[Stop],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_LISTED_TOKENS)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)


class CompletionRequest(Generation):
    @model_validator(mode="before")
    @classmethod
    def _read_flag_as_count(cls, body: object) -> object:
        """Clients that are written for chat send `logprobs` as a flag."""
        if isinstance(body, dict) and isinstance(flag := body.get("logprobs"), bool):
            return body | {"logprobs": 1 if flag else None}
        return body

    prompt: Annotated[
        list[Prompt],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(
            _as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]
        ),
    ]
    echo: bool = False
    logprobs: StrictInt | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True


class TextPart(Body):
    harmless = {"cache_control": _ANY}

    type: Literal["text"]
    text: str


class ChatMessage(Body):
    harmless = {"tool_calls": ([],), "annotations": _ANY, "cache_control": _ANY}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart]),
    ] = []
    name: str | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        message = {"role": self.role, "content": "\n".join(part.text for part in self.content)}
        return message | ({"name": self.name} if self.name else {})


Messages = Annotated[
    list[ChatMessage], Field(min_length=1, fail_fast=True), BeforeValidator(_few_parts)
]


class TemplateOptions(Body):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatRequest(Generation, TemplateOptions):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False


class TokenizeRequest(TemplateOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds
