"""The bodies that ask for text, and their limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    model_validator,
)

from paceline.api.bodies.base import ANY, Body, JsonObject, parsed
from paceline.chat.tool_formats import Json

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_PROMPT_TOKENS = 1 << 22  # over all of a request's choices
MAX_ECHOED_LOGPROBS = 1 << 21
MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids
MAX_PATTERN_LENGTH = 1 << 17  # of a regular expression or a grammar


def listed(value: object) -> list[Any]:
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list")
    return [value] if isinstance(value, str) else value


def as_prompts(prompt: object) -> object:
    is_tokens = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))
    return [prompt] if is_tokens else listed(prompt)


def _few_biases(biases: object) -> object:
    """This counts before anything is validated, which would hold up every other request."""
    if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
        raise ValueError(f"it has {len(biases)} tokens; the limit is {MAX_LISTED_TOKENS}")
    return biases


TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[TokenIds, Tag("tokens")],
    Discriminator(lambda prompt: "tokens" if isinstance(prompt, list) else "text"),
]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class StreamOptions(Body):
    harmless = {"include_obfuscation": ANY}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    harmless = {"name": ANY, "description": ANY, "strict": ANY}

    schema_: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(Body):
    harmless = {
        "disable_any_whitespace": ANY,
        "disable_additional_properties": (False,),
        "json_object": (False,),
    }

    json_: Annotated[
        JsonObject | None, BeforeValidator(parsed, json_schema_input_type=Json | str)
    ] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = Field(None, max_length=MAX_PATTERN_LENGTH)
    choice: list[str] | None = Field(None, min_length=1, max_length=1 << 16)
    grammar: str | None = Field(None, min_length=1, max_length=MAX_PATTERN_LENGTH)

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of json, json_object, regex, choice and grammar")
        return self


class Generation(Body):
    """What both kinds of completion take. Unset sampling fields follow the model's defaults."""

    harmless: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["user", "metadata", "store", "service_tier", "safety_identifier"], ANY),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention", "prediction"], ANY),
        "response_format": ({"type": "text"},),
        "structured_outputs": ({},),
        **dict.fromkeys(["prompt_cache_options", "request_id", "stream_interval"], ANY),
        "modalities": (["text"],),
        "best_of": (1,),
        "functions": ([],),
        "function_call": ("none", "auto"),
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
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_LISTED_TOKENS)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    lora_name: str | None = None  # as Xinference names an adapter of `model`


class CompletionRequest(Generation):
    harmless = Generation.harmless | {
        "parallel_tool_calls": ANY,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }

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
            as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]
        ),
    ]
    echo: bool = False
    logprobs: StrictInt | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds
