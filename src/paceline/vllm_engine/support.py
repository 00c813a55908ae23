"""What the gateway has to know of vLLM, which it never imports."""

from collections.abc import Iterable
from importlib.metadata import version

from msgspec.structs import replace

from paceline.errors import StartupError
from paceline.host import require_extra
from paceline.models.peft import Adapter
from paceline.settings import EngineOptions

SUPPORTED = "0.32"  # its connector interface is experimental, and changes from one to the next
_ADAPTER_RANKS = (16, 32, 64, 128, 256, 320, 512)  # that it can make room for


def require_supported_vllm() -> None:
    require_extra("vllm", "vllm", "--engine vllm needs vLLM (not yet built for Python 3.15)")
    if not (found := version("vllm")).startswith(f"{SUPPORTED}."):
        raise StartupError(f"--engine vllm needs vLLM {SUPPORTED}, and {found} is installed")


def with_room_for(options: EngineOptions, adapters: Iterable[Adapter]) -> EngineOptions:
    ranks = [it.rank for it in adapters]
    rank = next(it for it in _ADAPTER_RANKS if it >= max(ranks))
    room = {"enable_lora": "true", "max_lora_rank": str(rank), "max_loras": str(min(len(ranks), 8))}
    return replace(options, vllm_arguments=room | options.vllm_arguments)
