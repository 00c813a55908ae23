"""An image model that can answer: its limits, and what it is asked for each request."""

import math
from typing import Any

from PIL import Image

from paceline.api.bodies.pictures import PictureRequest
from paceline.api.hosting.served import Served
from paceline.cluster.deployment import Deployment
from paceline.errors import RequestError
from paceline.models.vision.pixels import to_pixels
from paceline.protocol import Mode, Painting

MIN_SIDE, MAX_SIDE = 16, 4096
MAX_AREA = 2048 * 2048
_MAX_QUEUED = 256  # each may hold the pixels of an image to edit
_AUTO_AREA = 1024 * 1024  # the most that an edit keeps of its image, if no size is asked for
_ROUTES: dict[Mode, str] = {
    "generate": "make pictures from text alone",
    "edit": "edit pictures without a mask",
    "inpaint": "edit pictures with a mask",
}
_ABILITIES = {"generate": "text2image", "edit": "image2image", "inpaint": "inpainting"}
_SETTINGS = {"num_inference_steps", "guidance_scale", "true_cfg_scale", "strength"}


class ServedPipeline(Served):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, "paint")
        assert deployment.facts.easel
        self.easel = deployment.facts.easel
        self.abilities = [_ABILITIES[it] for it in self.easel.modes]
        deployment.quota.lower(_MAX_QUEUED)

    def painting(self, body: PictureRequest, sources: dict[str, Image.Image]) -> Painting:
        """`sources` are the image to edit and its mask, by the pipeline's names for them."""
        mode: Mode = "inpaint" if len(sources) > 1 else "edit" if sources else "generate"
        if (taken := self.easel.modes.get(mode)) is None:
            raise RequestError(f"{self.name} can't {_ROUTES[mode]}", param="model")
        settings = body.model_dump(include=_SETTINGS, exclude_none=True)
        texts = body.model_dump(include={"prompt", "negative_prompt"}, exclude_none=True)
        if unknown := sorted({*settings, *texts} - {"prompt", *taken}):
            message = f"this model's pipeline takes no {unknown[0]}"
            raise RequestError(message, code="unsupported_parameter", param=unknown[0])
        size = self._checked(body.size) if body.size else None
        if sources:
            _require_a_step(taken | settings)
            shape = sources["image"].size
            size = size or self._checked(self._fitted(shape))
            # With a strength it paints over the image. Otherwise it only looks at it.
            fitted = size if "strength" in taken else self._checked(self._fitted(shape, MAX_AREA))
            sources = {
                name: it.resize(fitted, Image.Resampling.LANCZOS) for name, it in sources.items()
            }
        if size:
            asked = {"width": size[0], "height": size[1], "max_area": math.prod(size)}
            settings |= {name: it for name, it in asked.items() if name in taken}
        pixels = {name: to_pixels(it) for name, it in sources.items()}
        return Painting(mode, settings, texts, pixels)

    def warnings(self, painting: Painting) -> list[str]:
        """Of fields that diffusers takes, but that change nothing in this model's pictures."""
        settings = self.easel.modes[painting.mode] | painting.settings
        is_guided = (
            not isinstance(scale := settings.get("true_cfg_scale"), int | float) or scale > 1
        )
        has_negative, found = "negative_prompt" in painting.texts, []
        if has_negative and not is_guided:
            found.append("negative_prompt has no effect unless true_cfg_scale is above 1")
        if "true_cfg_scale" in painting.settings and is_guided and not has_negative:
            found.append("true_cfg_scale has no effect without a negative_prompt")
        if "guidance_scale" in painting.settings and self.easel.ignores_guidance:
            found.append("guidance_scale has no effect on this model, which has true_cfg_scale")
        return found

    @property
    def _longest_side(self) -> int:
        return min(MAX_SIDE, self.easel.longest_side or MAX_SIDE)

    def _checked(self, size: tuple[int, int]) -> tuple[int, int]:
        step, longest = self.easel.size_step, self._longest_side
        if (
            any(it % step or not MIN_SIDE <= it <= longest for it in size)
            or math.prod(size) > MAX_AREA
        ):
            raise RequestError(
                f"the size is {size[0]}x{size[1]}, but each side must be a multiple of {step} from "
                f"{max(step, MIN_SIDE)} to {longest}, with at most {MAX_AREA} pixels in all",
                param="size",
            )
        return size

    def _fitted(self, size: tuple[int, int], area: int = _AUTO_AREA) -> tuple[int, int]:
        step = self.easel.size_step
        scale = min(1, math.sqrt(area / math.prod(size)), self._longest_side / max(size))
        width, height = (max(int(it * scale) // step, -(-MIN_SIDE // step)) * step for it in size)
        return width, height


def _require_a_step(settings: dict[str, Any]) -> None:
    steps, strength = settings.get("num_inference_steps"), settings.get("strength")
    if steps and strength and steps * strength < 1:
        message = f"{steps} steps at a strength of {strength} leave none to run: raise either"
        raise RequestError(message, param="strength")
