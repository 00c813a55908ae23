"""How one model is to be served: the same for `serve`, `launch`, the REST route and the record."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from paceline.api.bodies.base import Body, JsonObject, parsed
from paceline.settings import DiskOptions, EngineName, EngineOptions, Role, Shape, Transport

_DISK_BYTES = 10 << 30
_MAX_NAME_LENGTH = 1024
_PLAIN_ARGUMENTS = {"kv_cache_dtype", "scheduling_policy", "limit_mm_per_prompt"}
_NUMBER_OR_SWITCH = re.compile(r"-?\d+(\.\d+)?|true|false", re.IGNORECASE)
_OURS_TO_SET = {
    *("trust_remote_code", "tokenizer", "skip_tokenizer_init", "kv_transfer_config", "block_size"),
    *("kv_cache_memory_bytes", "data_parallel_size", "distributed_executor_backend"),
    *("structured_outputs_config", "runner", "convert", "logprobs_mode"),
    *("model_weights", "hf_config_path"),  # whose files no block's key would cover
}


@dataclass(frozen=True)
class Flag:
    """A field's form on the command line."""

    panel: str
    meaning: str
    short: str | None = None
    given_as: Any = None  # if not as the field's own type
    metavar: str | None = None


def _size(value: object) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError, OverflowError:
        size = 0
    if not 0 < size < 2**63:
        raise ValueError(f"{value!r} is not a size such as 512MiB or 2GiB")
    return size


def _pairs(values: object) -> object:
    if not isinstance(values, list):
        return values
    pairs: dict[str, str] = {}
    for pair in values:
        name, _, value = str(pair).partition("=")
        if not name or not value or name in pairs:
            raise ValueError(f"it takes NAME=VALUE, each name once, not {pair!r}")
        pairs[name] = value
    return pairs


def _engine_arguments(given: dict[str, Any]) -> dict[str, str]:
    arguments = {
        name.lstrip("-").replace("-", "_"): it if isinstance(it, str) else json.dumps(it)
        for name, it in given.items()
    }
    for name in arguments:
        if name in ModelSpec.model_fields or name in _OURS_TO_SET:
            raise ValueError(f"{name} is Paceline's to set; use its own option, if it has one")
    return arguments


def checked_name(name: str) -> str:
    if not name.isprintable() or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ValueError(f"a name is 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


Name = Annotated[str, AfterValidator(checked_name)]
Device = Literal["auto", "cpu", "cuda", "mps", "npu", "xpu"]
_Size = Annotated[int, BeforeValidator(_size, json_schema_input_type=int | str)]
_Count = Annotated[int, Field(ge=1, le=256)]


class Counts(Body):
    replicas: Annotated[_Count | None, Flag("Layout", "Replicas that share their KV caches.")] = (
        None
    )
    prefill: Annotated[int, Flag("Layout", "Replicas that compute prompts.")] = Field(
        0, ge=0, le=256
    )
    decode: Annotated[int, Flag("Layout", "Replicas that answer them.")] = Field(0, ge=0, le=256)

    @model_validator(mode="after")
    def _require_one_form(self) -> Self:
        if self.replicas and (self.prefill or self.decode):
            raise ValueError("give either --replicas, or --prefill and --decode")
        if bool(self.prefill) != bool(self.decode):
            raise ValueError("--prefill and --decode must both be at least 1")
        return self


class ModelSpec(Counts):
    model: Name
    served_model_name: Annotated[Name | None, Flag("Model", "Its name in the API.")] = None
    revision: Annotated[Name | None, Flag("Model", "A branch, tag or commit.")] = None
    engine: Annotated[EngineName, Flag("Model", "What computes in a replica.")] = "native"
    engine_arg: Annotated[
        dict[str, Any],
        BeforeValidator(_pairs),
        AfterValidator(_engine_arguments),
        Flag("Model", "One of vLLM's own arguments. Repeatable.", None, list[str], "NAME=VALUE"),
    ] = {}
    device: Annotated[
        Device, Flag("Model", "Where to compute. auto is cuda if there is a GPU.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        Flag("Model", "Of weights and cache. auto keeps the checkpoint's."),
    ] = "auto"
    quantization: Annotated[
        Name | None,
        Flag("Model", "int8 or int4, or one of vLLM's: round the weights at load.", "-q"),
    ] = None
    max_model_len: Annotated[
        int | None, Flag("Model", "The context, in tokens. By default the model's.")
    ] = Field(None, ge=1, lt=2**31)
    max_num_seqs: Annotated[int, Flag("Model", "The most choices in a replica's batch.")] = Field(
        256, ge=1, le=4096
    )
    max_num_queued_reqs: Annotated[
        int, Flag("Model", "The most choices waiting or running; more get a 429.")
    ] = Field(2048, ge=1)
    chat_template: Annotated[str | None, Flag("Model", "A Jinja file, or its text.")] = None
    lora_modules: Annotated[
        dict[Name, Name],
        BeforeValidator(_pairs),
        Flag(
            "Model", "LoRA adapters, to serve under these names.", None, list[str], "NAME=PATH..."
        ),
    ] = {}
    speculate: Annotated[
        Literal["auto", "off"], Flag("Model", "Guess tokens from the text. It changes no answer.")
    ] = "auto"
    mm_processor_kwargs: Annotated[
        JsonObject,
        BeforeValidator(parsed),
        Flag("Model", "Settings for the image processor, such as max_pixels.", None, str, "JSON"),
    ] = {}
    step_cache: Annotated[
        float,
        Flag(
            "Model", "For image models: a threshold such as 0.1. Faster, but the picture changes."
        ),
    ] = Field(0, ge=0, le=1)
    tensor_parallel_size: Annotated[
        _Count, Flag("Layout", "Ranks on one host that share each layer.", "-tp")
    ] = 1
    pipeline_parallel_size: Annotated[
        _Count, Flag("Layout", "Stages that the layers are dealt to.", "-pp")
    ] = 1
    prefill_tp: Annotated[_Count | None, Flag("Layout", "-tp for prefill replicas.")] = None
    prefill_pp: Annotated[_Count | None, Flag("Layout", "-pp for prefill replicas.")] = None
    decode_tp: Annotated[_Count | None, Flag("Layout", "-tp for decode replicas.")] = None
    decode_pp: Annotated[_Count | None, Flag("Layout", "-pp for decode replicas.")] = None
    threads: Annotated[
        int | None, Flag("Layout", "A rank's compute threads. By default its share of the cores.")
    ] = Field(None, ge=1, le=1024)
    routing: Annotated[
        Literal["cache", "round-robin"],
        Flag("Layout", "cache weighs a replica's cached prefix against its queue."),
    ] = "cache"
    kv_cache_size: Annotated[
        _Size | None,
        Flag(
            "Cache",
            "A replica's, such as 2GiB. By default a share of the free memory.",
            None,
            str,
            "SIZE",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Flag("Cache", "The share of each GPU's memory to use.")
    ] = Field(0.9, ge=0.01, le=1)
    kv_offloading_size: Annotated[
        float | None,
        Flag("Cache", "GiB of the host's memory, a replica, for blocks that a GPU evicts."),
    ] = Field(None, ge=0, le=2**30)
    kv_disk: Annotated[Name | None, Flag("Cache", "A folder that keeps KV blocks.")] = None
    kv_disk_size: Annotated[
        _Size | None, Flag("Cache", "The most it may hold. By default 10GiB.", None, str, "SIZE")
    ] = None
    kv_transport: Annotated[
        Transport, Flag("Cache", "How replicas pull blocks. auto is shared memory, or CUDA IPC.")
    ] = "auto"

    @model_validator(mode="after")
    def _require_companions(self) -> Self:
        if self.engine == "native" and self.quantization not in (None, "int8", "int4"):
            raise ValueError(f"--quantization is int8 or int4, not {self.quantization!r}")
        if self.engine == "native" and self.engine_arg:
            raise ValueError("--engine-arg needs --engine vllm")
        if self.engine == "vllm" and self.kv_transport == "nixl":
            raise ValueError("--kv-transport nixl is not for --engine vllm")
        if self.kv_disk_size and not self.kv_disk:
            raise ValueError("--kv-disk-size needs --kv-disk")
        if not self.prefill and any(
            [self.prefill_tp, self.prefill_pp, self.decode_tp, self.decode_pp]
        ):
            raise ValueError("a role's own -tp or -pp needs --prefill and --decode")
        if self.served_model_name and self.name.endswith("/progress"):
            raise ValueError("a model's name can't end in /progress, which is a route")
        if self.name in self.lora_modules:
            raise ValueError(
                f"the name {self.name!r} is taken by the model, so no adapter can have it"
            )
        return self

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def duties(self) -> tuple[tuple[Role, Shape], ...]:
        tp, pp = self.tensor_parallel_size, self.pipeline_parallel_size
        counts: dict[tuple[Role, Shape], int] = {
            ("both", Shape(tp, pp)): self.replicas or int(not self.prefill),
            ("prefill", Shape(self.prefill_tp or tp, self.prefill_pp or pp)): self.prefill,
            ("decode", Shape(self.decode_tp or tp, self.decode_pp or pp)): self.decode,
        }
        return tuple(duty for duty, count in counts.items() for _ in range(count))

    @property
    def code_arguments(self) -> list[str]:
        """Those of vLLM's that might name a module or a file for it to run."""
        return [
            name
            for name, value in self.engine_arg.items()
            if name not in _PLAIN_ARGUMENTS and not _NUMBER_OR_SWITCH.fullmatch(value)
        ]

    @property
    def disk(self) -> DiskOptions | None:
        return DiskOptions(self.kv_disk, self.kv_disk_size or _DISK_BYTES) if self.kv_disk else None

    def engine_options(self, default_device: str, trust_remote_code: bool) -> EngineOptions:
        aliases: dict[str, Any] = {"half": "float16", "float": "float32"}
        spill = self.kv_offloading_size
        rounding: Any = self.quantization if self.engine == "native" else None
        theirs = {"quantization": self.quantization} if self.quantization and not rounding else {}
        return EngineOptions(
            engine=self.engine,
            vllm_arguments=self.engine_arg | theirs,
            device=default_device if self.device == "auto" else self.device,
            gpu_share=self.gpu_memory_utilization,
            spill_bytes=None if spill is None else int(spill * 2**30),
            dtype=aliases.get(self.dtype, self.dtype),
            rounding=rounding,
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            kv_cache_bytes=self.kv_cache_size,
            speculate=self.speculate == "auto",
            trust_remote_code=trust_remote_code,
            step_cache=self.step_cache,
            image_settings=self.mm_processor_kwargs,
        )

    def scaled(self, counts: Counts) -> Self:
        own = ("prefill_tp", "prefill_pp", "decode_tp", "decode_pp")
        return self.model_copy(
            update=counts.model_dump() | dict.fromkeys(() if counts.prefill else own)
        )

    def anchored(self) -> Self:
        """With paths that mean the same from any folder."""
        return self.model_copy(
            update={
                "served_model_name": self.name,
                "model": anchored(self.model),
                "chat_template": self.chat_template and anchored(self.chat_template),
                "lora_modules": {name: anchored(it) for name, it in self.lora_modules.items()},
                "kv_disk": self.kv_disk and _absolute(self.kv_disk),
            }
        )


def anchored(text: str) -> str:
    """An absolute path, if it names a file or folder."""
    return path if os.path.exists(path := _absolute(text)) else text  # noqa: PTH110 (it never raises)


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (nor does this)
