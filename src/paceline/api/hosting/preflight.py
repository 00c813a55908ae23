"""What can be refused before a model's weights are fetched."""

from pathlib import Path

from paceline.api.hosting.spec import ModelSpec
from paceline.errors import StartupError
from paceline.models.folder import needs_own_code, pools, read_config, text_settings
from paceline.models.hub import STREAMED, require_native
from paceline.models.pipeline_folder import is_pipeline, require_loadable
from paceline.models.pooling import read_pooling
from paceline.models.quantization import require_roundable
from paceline.models.sharding import require_divisible
from paceline.settings import EngineOptions

_NVIDIA = Path("/dev/nvidiactl")


def require_servable(spec: ModelSpec, is_trusted: bool, folder: Path) -> None:
    if is_pipeline(folder):
        _require_fit_for_pictures(spec)
        return require_loadable(folder, is_trusted, spec.tensor_parallel_size)
    if spec.step_cache:
        raise StartupError("--step-cache is for image models")
    if spec.engine == "vllm":
        if pools(folder, read_config(folder)):
            raise StartupError("--engine vllm is for models that generate text")
        return
    require_native(folder, spec.model)
    needs_own_code(folder, is_trusted)
    if spec.quantization:
        require_roundable(folder, bool(read_pooling(folder)))
    settings = text_settings(read_config(folder))
    for _, shape in set(spec.duties):
        require_divisible(settings, shape)


def least_held(engine: EngineOptions, is_local: bool) -> float:
    """Of the weights' saved size, in a host's memory."""
    if is_local and (_NVIDIA.exists() if engine.device == "auto" else engine.device != "cpu"):
        return STREAMED
    if engine.rounding:
        return 0.25 if engine.rounding == "int8" else 0.125
    return 0.75 if engine.dtype == "auto" else 0.375


def _require_fit_for_pictures(spec: ModelSpec) -> None:
    given = {
        "--engine vllm": spec.engine == "vllm",
        "--quantization": spec.quantization,
        "--max-model-len": spec.max_model_len,
        "--chat-template": spec.chat_template,
        "--lora-modules": spec.lora_modules,
        "--mm-processor-kwargs": spec.mm_processor_kwargs,
        "--prefill": spec.prefill,
        "-pp": spec.pipeline_parallel_size > 1,
        "--kv-cache-size": spec.kv_cache_size,
        "--kv-disk": spec.kv_disk,
    }
    if flag := next((name for name, value in given.items() if value), None):
        raise StartupError(f"{flag} is not for image models")
