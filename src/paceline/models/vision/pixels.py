"""Opens an image's file, and gives its pixels as a viewer shows them."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from paceline.protocol import Pixels

MAX_PIXELS = 1 << 26
SMALL_SIDE = 512  # for `detail: low`
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")

Image.MAX_IMAGE_PIXELS = None  # ours is lower, and its message says so
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors leave their history there
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


def open_image(file: bytes) -> Image.Image:
    """It reads only the header."""
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise ValueError(f"it is damaged, or is none of {', '.join(_FORMATS)}") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS}")
    return image


def read_upright(file: bytes) -> Image.Image:
    image, turn = open_image(file), None
    image.load()
    # Viewers show it whatever its EXIF data is like. `exif_transpose` would rewrite all of it.
    with contextlib.suppress(Exception):
        turn = _UPRIGHT.get(image.getexif()[ExifTags.Base.Orientation])
    return image if turn is None else image.transpose(turn)


def read_size(file: bytes, is_small: bool) -> tuple[int, int]:
    """That of `read_pixels`. It decodes the file, so it fails for a damaged one too."""
    image = read_upright(file)
    if is_small:
        image = Image.new("1", image.size)
        image.thumbnail((SMALL_SIDE, SMALL_SIDE))
    return image.size


def read_pixels(file: bytes, is_small: bool) -> Image.Image:
    """Upright, on white and in RGB. Of an animation, the first frame."""
    image = read_upright(file)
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


def to_pixels(image: Image.Image) -> Pixels:
    return Pixels(image.mode, image.size, image.tobytes())


def to_image(pixels: Pixels) -> Image.Image:
    return Image.frombytes(pixels.mode, pixels.size, pixels.data)
