"""What a loaded pipeline can do, itself or through its siblings that share its models."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import diffusers

from paceline.errors import StartupError
from paceline.protocol import Easel, Mode

_SIBLINGS: dict[Mode, str] = {"generate": "", "edit": "Img2Img", "inpaint": "Inpaint"}
_ASKED = (
    "width",
    "height",
    "max_area",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "negative_prompt",
    "strength",
)
_NOT_FOR_PICTURES = {"num_frames", "audio_length_in_s", "audio_end_in_s", "control_image"}


def arguments(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def find_modes(pipeline: Any) -> dict[Mode, Any]:
    name, taken = type(pipeline).__name__, arguments(pipeline)
    if "prompt" not in taken or _NOT_FOR_PICTURES & set(taken) or "ControlNet" in name:
        raise StartupError(f"a {name} does not make pictures from text alone, or edit them")
    own: Mode = "inpaint" if "mask_image" in taken else "edit" if "image" in taken else "generate"
    modes = {own: pipeline}
    unet, vae = (getattr(getattr(pipeline, it, None), "config", {}) for it in ("unet", "vae"))
    if unet.get("in_channels", 0) > vae.get("latent_channels", math.inf):
        return modes  # the image is among its denoiser's inputs, so it can't do without
    if own == "edit" and "strength" not in taken and "Edit" not in name:
        modes["generate"] = pipeline  # its image is optional, as FLUX.2's and Kontext's are
    family = name.removesuffix("Pipeline").removesuffix(_SIBLINGS[own])
    for mode, suffix in _SIBLINGS.items():
        kind = getattr(diffusers, f"{family}{suffix}Pipeline", None)
        if mode not in modes and kind and kind is not type(pipeline):
            parts = dict(pipeline.config) | pipeline.components
            wanted = inspect.signature(kind).parameters
            if all(it in parts or value.default is not value.empty for it, value in wanted.items()):
                modes[mode] = kind(**{it: parts[it] for it in wanted if it in parts})
    return modes


def describe(modes: dict[Mode, Any]) -> Easel:
    pipeline = next(iter(modes.values()))
    settings = getattr(getattr(pipeline, "transformer", None), "config", {})
    processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
    patch = settings.get("patch_size")
    step = getattr(pipeline, "vae_scale_factor", 8) * (patch if isinstance(patch, int) else 1)
    return Easel(
        modes={mode: _defaults(it) for mode, it in modes.items()},
        size_step=math.lcm(step, processor.get("vae_scale_factor", 1), 1 if settings else 8),
        longest_side=(patches := settings.get("pos_embed_max_size")) and patches * step,
        ignores_guidance="true_cfg_scale" in arguments(pipeline)
        and not settings.get("guidance_embeds", True),
    )


def default_pixels(pipeline: Any) -> int:
    """Near enough to size a batch by."""
    latent = getattr(getattr(pipeline, "unet", None), "config", {}).get("sample_size", 128)
    latent = getattr(pipeline, "default_sample_size", latent)
    return (
        (latent if isinstance(latent, int) else 128) * getattr(pipeline, "vae_scale_factor", 8)
    ) ** 2


def _defaults(pipeline: Any) -> dict[str, Any]:
    return {
        name: it.default if isinstance(it.default, int | float | str) else None
        for name, it in arguments(pipeline).items()
        if name in _ASKED
    }
