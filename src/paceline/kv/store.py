"""A pool's bytes, and what every source of blocks has in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from paceline.memory import SharedMemory
from paceline.protocol import Name

Bytes: TypeAlias = NDArray[np.uint8]
Locate: TypeAlias = Callable[[Name], tuple[int, int] | None]  # as `BlockPool.locate`


class BlockStore:
    """The blocks, one spare that kernels may read into, and then each block's generation."""

    def __init__(self, file: BinaryIO, blocks: int, stride: int) -> None:
        self.blocks, self.stride, end = blocks, stride, (blocks + 1) * stride
        self.memory = SharedMemory(file, end + 8 * blocks)
        self.generations = self.memory.bytes[end : end + 8 * blocks].data.cast("q")

    def view(self, block: int) -> Bytes:
        return self.memory.bytes[block * self.stride : (block + 1) * self.stride]


class Source(Protocol):
    def read(self, names: Sequence[Name], destinations: Sequence[Bytes]) -> Iterator[bool]:
        """Copy each block, and yield whether it arrived whole. It may raise OSError."""

    def close(self) -> None: ...


def checksum(name: Name, data: Bytes) -> int:
    """It covers the name too, so that the right bytes of another block don't pass."""
    group, key = name
    return xxh3_64_intdigest(data.data, seed=int.from_bytes(key[:7]) + group)
