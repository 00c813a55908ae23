"""A pool's bytes: of each block, the part that one rank holds."""

from collections.abc import Callable, Iterable
from typing import BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from paceline.memory import SharedMemory
from paceline.protocol import Name, Part, Place, Span

Bytes: TypeAlias = NDArray[np.uint8]
Locate: TypeAlias = Callable[[Name], Place | None]  # as `BlockPool.locate`

_PAGE = 4096


class BlockStore:
    """The blocks, and one spare that kernels may read into."""

    def __init__(self, file: BinaryIO, blocks: int, part: Part) -> None:
        self.blocks, self.part, self.stride = blocks, part, stride_of(part)
        self.memory = SharedMemory(file, (blocks + 1) * self.stride)
        # [block][layer][head][bytes]
        self._heads = (
            self.memory.bytes[: blocks * self.stride]
            .reshape(blocks, -1)[:, : size_of(part)]
            .reshape(blocks, -1, _length(part.heads), part.head_bytes)
        )

    def view(self, block: int) -> Bytes:
        return self.memory.bytes[block * self.stride : (block + 1) * self.stride]

    def piece(self, block: int, group: int, part: Part) -> Bytes:
        """A view of `part`, which must lie within ours, in a block of `group`."""
        layers = _within(part.slots[group], self.part.slots[group])
        return self._heads[block, layers, _within(part.heads, self.part.heads)]


def size_of(part: Part) -> int:
    return max(map(_length, part.slots)) * _length(part.heads) * part.head_bytes


def stride_of(part: Part) -> int:
    """An odd number of pages, or one head's blocks would crowd into a few cache sets."""
    return (-(-size_of(part) // _PAGE) | 1) * _PAGE


def overlap(one: Part, other: Part) -> Part:
    slots = tuple(map(_common, one.slots, other.slots))
    return Part(slots, _common(one.heads, other.heads), one.head_bytes)


def union(parts: Iterable[Part]) -> Part:
    """The whole of a block, from all of a replica's parts."""
    every = list(parts)
    slots = tuple(
        (0, max(stop for _, stop in it)) for it in zip(*(it.slots for it in every), strict=True)
    )
    return Part(slots, (0, max(it.heads[1] for it in every)), every[0].head_bytes)


def _length(span: Span) -> int:
    return span[1] - span[0]


def _common(one: Span, other: Span) -> Span:
    start = max(one[0], other[0])
    return start, max(start, min(one[1], other[1]))


def _within(inner: Span, outer: Span) -> slice:
    return slice(inner[0] - outer[0], inner[1] - outer[0])
