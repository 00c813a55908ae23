"""Checks a chat's images, and gives each its tokens in the prompt."""

import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from paceline.chat.template import IMAGE
from paceline.chat.tokenizer import Tokenizer
from paceline.errors import RequestError, StartupError, one_line
from paceline.kv.keys import digest
from paceline.models.vision.pixels import open_image, read_size
from paceline.models.vision.processor import Outline, Processor
from paceline.protocol import Image

MAX_CHAT_PIXELS = 1 << 28
_REMEMBERED_OUTLINES = 1024


class ImageFile(NamedTuple):
    content: bytes
    is_small: bool


class Picture(NamedTuple):
    """An image that has no place in a prompt yet."""

    key: bytes
    file: ImageFile
    outline: Outline


class ImageSide:
    def __init__(self, folder: Path, tokenizer: Tokenizer, overrides: dict[str, Any]) -> None:
        self._processor, self._decoding = Processor(folder, overrides), threading.Semaphore(2)
        self.family = family = self._processor.family
        if family.placeholder not in tokenizer.added_tokens:
            raise StartupError(f"the tokenizer in {folder} lacks the token {family.placeholder}")
        self._placeholder = tokenizer.added_tokens[family.placeholder]
        outlines: LRUCache[bytes, Outline] = LRUCache(_REMEMBERED_OUTLINES)
        self._outline = cached(outlines, lambda key, file: key, threading.Lock())(self._decode)

    def examine(self, files: Sequence[ImageFile], root: bytes) -> Iterator[Picture]:
        """Each is decoded here once, so that a damaged one is refused before any answer begins."""
        pixels = 0
        for number, file in enumerate(files, 1):
            with _blaming(number):
                width, height = open_image(file.content).size
            pixels += width * height
        if pixels > MAX_CHAT_PIXELS:
            message = f"the images have {pixels} pixels in all; the limit is {MAX_CHAT_PIXELS}"
            raise RequestError(message, param="messages")
        for number, file in enumerate(files, 1):
            with _blaming(number):
                outline = self._outline(key := digest(root, *file), file)
            yield Picture(key, file, outline)

    def spell(self, prompt: str, pictures: Sequence[Picture]) -> str:
        first, *rest = prompt.split(IMAGE)
        if len(rest) != len(pictures):
            message = f"the chat template made room for {len(rest)} of {len(pictures)} images"
            raise RequestError(message, param="messages")
        return first + "".join(
            it.outline.text + text for it, text in zip(pictures, rest, strict=True)
        )

    def locate(
        self, prompt: str, pictures: Sequence[Picture], tokens: array[int]
    ) -> tuple[Image, ...]:
        """`tokens` are those of the spelled prompt. A placeholder that was typed stays a token."""
        places, images = np.flatnonzero(np.asarray(tokens) == self._placeholder), []
        for (key, file, outline), before in zip(pictures, prompt.split(IMAGE), strict=False):
            typed = before.count(self.family.placeholder)
            own, places = places[typed:][: outline.tokens], places[typed + outline.tokens :]
            runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
            spans = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
            images.append(Image(key, *file, spans, outline.columns, self.family.is_mutual))
        return tuple(images)

    def _decode(self, key: bytes, file: ImageFile) -> Outline:
        with self._decoding:  # the largest takes half a gigabyte
            return self._processor.outline(read_size(*file))


@contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise all kinds
        message = f"image {number} can't be used: {one_line(error)}"
        raise RequestError(message, code="invalid_image", param="messages") from error
