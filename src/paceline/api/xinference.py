"""Reads what Xinference's client sends as the same request in our own words."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from paceline.api.bodies.base import ANY, Body
from paceline.api.errors import translated
from paceline.api.hosting.spec import anchored
from paceline.chat.tool_formats import Json
from paceline.errors import RequestError

_Gpus = Annotated[int, Field(ge=0)] | Literal["auto"]
_ROUNDINGS = {"none": None, "8-bit": "int8", "int8": "int8", "4-bit": "int4", "int4": "int4"}
_UNPLACED = "worker_ip, gpu_idx and replica_uid are not used: Paceline places and names replicas"


class _Device(Body):
    n_gpu: _Gpus = "auto"
    worker_ip: str | None = None
    gpu_idx: list[int] | int | None = None

    @property
    def ranks(self) -> int | None:
        if isinstance(self.gpu_idx, list) and self.gpu_idx:
            return len(self.gpu_idx)
        return self.n_gpu if isinstance(self.n_gpu, int) and self.n_gpu else None

    @property
    def is_placed(self) -> bool:
        return bool({"worker_ip", "gpu_idx"} & self.model_fields_set)


class _Replica(Body):
    role: Literal["prefill", "decode", "hybrid", "both"] = "both"
    replica_uid: str | None = None
    devices: list[_Device] = Field([], max_length=1)


class _Lora(Body):
    lora_name: str
    local_path: str


class _Peft(Body):
    lora_list: list[_Lora] = []


class _Launch(_Device):
    """Other fields are taken for our own options, which are spelled as vLLM's are."""

    model_config = ConfigDict(extra="allow")
    most_extras = 64
    harmless = {
        **dict.fromkeys(["model_size_in_billions", "enable_virtual_env", "reasoning_content"], ANY),
        **dict.fromkeys(["enable_xavier", "enable_prefix_caching"], ANY),
        "download_hub": ("huggingface",),
        "envs": ({},),
        "virtual_env_packages": ([],),
    }

    model_name: str
    model_path: str | None = None
    model_uid: str | None = None
    model_type: Literal["LLM", "embedding", "rerank", "image"] = "LLM"  # its files say what it is
    model_engine: str = ""
    model_format: Literal["pytorch", "gptq", "awq", "fp8"] = "pytorch"
    quantization: str = "none"
    replica: int = 1
    n_worker: int = 1
    replica_config: list[_Replica] = Field([], max_length=256)
    request_limits: int | None = None
    peft_model_config: _Peft = _Peft()


def launch_fields(body: Json) -> tuple[Json, list[str]]:
    """Those of a `ModelSpec`, and warnings."""
    launch = translated(_Launch, body)
    model = launch.model_path or launch.model_name
    if "/" not in anchored(model) and not launch.model_path:
        raise RequestError(
            f"{model!r} looks like a name from Xinference's catalogue. As model_name give the "
            "Hugging Face name, such as Qwen/Qwen2.5-0.5B-Instruct, or as model_path a folder",
            param="model_name",
        )
    fields: Json = {
        "model": model,
        "engine": "vllm" if launch.model_engine.lower() == "vllm" else "native",
        "served_model_name": launch.model_uid or launch.model_name,
        "device": "cpu" if body.get("n_gpu", "auto") in (None, 0) else None,
        "tensor_parallel_size": launch.ranks,
        "pipeline_parallel_size": launch.n_worker,
        "max_num_queued_reqs": launch.request_limits,
        "lora_modules": {it.lora_name: it.local_path for it in launch.peft_model_config.lora_list},
    }
    if launch.model_format == "pytorch":  # the others name how the checkpoint is quantized
        fields["quantization"] = _ROUNDINGS.get(launch.quantization.lower(), launch.quantization)
    replicas = launch.replica_config
    is_placed = launch.is_placed or any(
        it.replica_uid or any(device.is_placed for device in it.devices) for it in replicas
    )
    return fields | _layout(launch) | (launch.model_extra or {}), [_UNPLACED] * is_placed


def _layout(launch: _Launch) -> dict[str, Any]:
    replicas = launch.replica_config
    if not replicas:
        return {"replicas": launch.replica}
    if launch.replica not in (1, len(replicas)):
        message = f"replica is {launch.replica}, but replica_config has {len(replicas)} entries"
        raise RequestError(message, param="replica_config")
    counts = Counter(it.role if it.role in ("prefill", "decode") else "replicas" for it in replicas)
    sizes: dict[str, Any] = {}
    for replica in replicas:
        name = f"{replica.role}_tp" if replica.role in counts else "tensor_parallel_size"
        ranks = (replica.devices[0].ranks if replica.devices else None) or launch.ranks
        if sizes.setdefault(name, ranks) != ranks:
            raise RequestError(
                "the replicas of one role need the same n_gpu", param="replica_config"
            )
    return {**counts, **sizes}
