"""How each vision family, by its `model_type`, writes an image into a prompt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.models.architecture import Config

type Inputs = Mapping[str, Any]  # what its image processor makes of one image


@dataclass(frozen=True)
class VisionFamily:
    marker: str  # what its chat template writes for an image
    placeholder: str  # the token whose place an embedding takes
    spell: Callable[[Config, Inputs, str], str]  # the text for the marker, from the placeholder
    options: dict[str, bool] = field(default_factory=dict)  # for the image processor
    has_grid: bool = False  # the image is encoded whole, and rotary positions follow its grid
    is_mutual: bool = False  # in the decoder, its tokens all see each other


def _spell_qwen(config: Config, inputs: Inputs, placeholder: str) -> str:
    patches = int(inputs["image_grid_thw"][0].prod())
    return placeholder * (patches // config.vision_config.spatial_merge_size**2)


def _spell_gemma(config: Config, inputs: Inputs, placeholder: str) -> str:
    return f"\n\n<start_of_image>{placeholder * config.mm_tokens_per_image}<end_of_image>\n\n"


def _spell_internvl(config: Config, inputs: Inputs, placeholder: str) -> str:
    return f"<img>{placeholder * config.image_seq_length * len(inputs['pixel_values'])}</img>"


def _spell_smolvlm(config: Config, inputs: Inputs, placeholder: str) -> str:
    side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
    tile, border = placeholder * side**2, "<fake_token_around_image>"
    rows, columns = (range(1, inputs[it][0][0] + 1) for it in ("rows", "cols"))
    lines = ["".join(f"{border}<row_{y}_col_{x}>{tile}" for x in columns) for y in rows]
    tiles = "\n".join(lines) + "\n\n" if lines else ""
    return f"{tiles}{border}<global-img>{tile}{border}"


_QWEN = VisionFamily("<|image_pad|>", "<|image_pad|>", _spell_qwen, has_grid=True)
_SMOLVLM = VisionFamily(
    "<image>", "<image>", _spell_smolvlm, {"return_row_col_info": True, "do_pad": False}
)
VISION_FAMILIES = {
    "gemma3": VisionFamily(
        "<start_of_image>",
        "<image_soft_token>",
        _spell_gemma,
        {"do_pan_and_scan": False},
        is_mutual=True,
    ),
    "idefics3": _SMOLVLM,
    "internvl": VisionFamily(
        "<IMG_CONTEXT>", "<IMG_CONTEXT>", _spell_internvl, {"crop_to_patches": True}
    ),
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
    "smolvlm": _SMOLVLM,
}
