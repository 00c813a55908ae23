"""The bodies of requests for pictures."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from paceline.api.bodies.base import ANY, Body, with_kwargs

MAX_PICTURES = 10
MAX_STEPS = 200
MAX_PROMPT_LENGTH = 32_000


def _sides(size: object) -> object:
    if not (found := re.fullmatch(r"([0-9]{1,9}) ?[xX*] ?([0-9]{1,9})", str(size))):
        raise ValueError("it must be auto, or WIDTHxHEIGHT such as 1024x1024")
    return tuple(map(int, found.groups()))


class PictureRequest(Body):
    """Unset fields follow the pipeline's defaults."""

    harmless: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["user", "safety_identifier", "moderation", "request_id"], ANY),
        "size": ("auto",),
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "partial_images": (0, "0"),
        "seed": (-1, "-1"),
    }

    model: str | None = None
    prompt: str = Field(max_length=MAX_PROMPT_LENGTH)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_LENGTH)
    n: int = Field(1, ge=1, le=MAX_PICTURES)
    size: Annotated[
        tuple[int, int] | None, BeforeValidator(_sides), WithJsonSchema({"type": "string"})
    ] = None
    seed: int | None = Field(None, ge=0, lt=2**63)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    true_cfg_scale: float | None = Field(None, ge=0, le=100)
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False

    @classmethod
    def respelled(cls, body: dict[str, Any]) -> dict[str, Any]:
        return with_kwargs(body)


class EditRequest(PictureRequest):
    strength: float | None = Field(None, gt=0, le=1)
