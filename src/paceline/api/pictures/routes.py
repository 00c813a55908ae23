"""The routes of image models."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from PIL import Image, ImageOps
from starlette.datastructures import UploadFile

from paceline.api.bodies.pictures import EditRequest, PictureRequest
from paceline.api.errors import translated
from paceline.api.lanes import off_loop
from paceline.api.lookup import find_pipeline
from paceline.api.openapi import MAY_STREAM, request_body
from paceline.api.pictures.job import PictureFormat, PictureJob
from paceline.api.reply import Reply
from paceline.errors import RequestError, one_line
from paceline.models.vision.pixels import read_pixels, read_upright

_FILES = dict.fromkeys(["image", "image[]", "images", "images[]"], "image")
_FILES |= dict.fromkeys(["mask", "mask_image"], "mask")
_MAX_FIELDS = 64
_FORM = request_body(
    EditRequest, "multipart/form-data", image={"type": "string", "format": "binary"}
)

router = APIRouter()


@router.post("/v1/images/generations", responses=MAY_STREAM)
async def generate(body: PictureRequest, request: Request) -> Response:
    return await _answer(request, body, dict, "image_generation")


@router.post("/v1/images/edits", responses=MAY_STREAM, openapi_extra=_FORM)
@router.post("/v1/images/variations", include_in_schema=False)  # as Xinference has them
@router.post("/v1/images/inpainting", include_in_schema=False)
async def edit(request: Request) -> Response:
    """A multipart form: `image`, any `mask`, `strength`, and the fields of a generation."""
    fields, files = {}, {}
    async with request.form(max_files=_MAX_FIELDS, max_fields=_MAX_FIELDS) as form:
        for name, value in form.multi_items():
            if not isinstance(value, UploadFile):
                fields[name] = value
            elif name not in _FILES or _FILES[name] in files:
                raise RequestError("an edit takes one image, and at most one mask", param=name)
            else:
                files[_FILES[name]] = await value.read()
    if "image" not in files:
        raise RequestError("send a multipart form, with the file to edit as image", param="image")
    body = translated(EditRequest, fields)
    return await _answer(request, body, partial(_read_sources, files), "image_edit")


async def _answer(
    request: Request, body: PictureRequest, read: Callable[[], dict[str, Image.Image]], event: str
) -> Response:
    model = find_pipeline(request, body.model)
    painting = await off_loop(
        request, model.deployment.quota, body.n, lambda: model.painting(body, read()), event
    )
    job = PictureJob(model, painting, body, request.scope["tenant"])
    return Reply(job, PictureFormat(job, body, event, model.warnings(painting)), body.stream)


def _read_sources(files: dict[str, bytes]) -> dict[str, Image.Image]:
    images = {}
    for name, file in files.items():
        try:
            images[name] = _read_mask(file) if name == "mask" else read_pixels(file, False)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RequestError(
                f"the {name} can't be read: {one_line(error)}", param=name
            ) from error
    if not (mask := images.pop("mask", None)):
        return images
    if mask.size != images["image"].size:
        sizes = ("x".join(map(str, it.size)) for it in (mask, images["image"]))
        raise RequestError("the mask is {}, but the image is {}".format(*sizes), param="mask")
    if not mask.getbbox():
        raise RequestError("the mask has no transparent or white part to edit", param="mask")
    return images | {"mask_image": mask}


def _read_mask(file: bytes) -> Image.Image:
    """White where it is transparent, as OpenAI has it. An opaque one is read as diffusers does."""
    image = read_upright(file)
    if image.has_transparency_data:
        clear = ImageOps.invert(image.convert("RGBA").getchannel("A"))
        if clear.getbbox():
            return clear
    return read_pixels(file, False).convert("L")
