"""One file a family, listed by the `model_type` of its config.json."""

from collections.abc import Callable

from paceline.models.architecture import Architecture, Config
from paceline.models.families import llama, mistral, qwen2, qwen3

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.describe,
    "ministral": mistral.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
