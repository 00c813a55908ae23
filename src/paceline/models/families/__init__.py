"""One file a family, listed by the `model_type` of its config.json."""

from collections.abc import Callable

from paceline.models.architecture import Architecture, Config
from paceline.models.families import (
    deepseek,
    gemma,
    glm,
    internlm3,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "deepseek_v2": deepseek.describe_2,
    "deepseek_v3": deepseek.describe_3,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "glm": glm.describe,
    "glm4": glm.describe_0414,
    "internlm3": internlm3.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen2_5_vl_text": qwen2.describe,
    "qwen2_vl_text": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
}
