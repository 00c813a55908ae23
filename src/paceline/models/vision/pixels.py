"""Opens an image's file, and gives its pixels as a viewer shows them."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 1 << 26
SMALL_SIDE = 512  # for `detail: low`
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")

Image.MAX_IMAGE_PIXELS = None  # ours is lower, and its message says so


def open_image(file: bytes) -> Image.Image:
    """It reads only the header."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise ValueError(f"it is damaged, or is none of {', '.join(_FORMATS)}") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS}")
    return image


def read_pixels(file: bytes, is_small: bool) -> Image.Image:
    """Upright, on white and in RGB. Of an animation, the first frame."""
    image = open_image(file)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to 8
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency")
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    if is_small:
        image.thumbnail((SMALL_SIDE, SMALL_SIDE))
    return image
