"""A pool's bytes: of each block, the part that one rank holds."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paceline.memory import SharedMemory
from paceline.protocol import Move, Name, Part, Place, Span

if TYPE_CHECKING:
    from paceline.kv.nixl_port import NixlPort

type Bytes = NDArray[np.uint8]
type Locate = Callable[[Name], Place | None]  # as `BlockPool.locate`

_PAGE = 4096


class Offer(NamedTuple):
    """What another process on this host can read a store through. It may be nothing."""

    blocks: int
    file: int | None = None
    gpu_handle: bytes = b""  # if the file is not the host's memory, or there is none


class Window(Protocol):
    """Another rank's blocks, which we read without its help."""

    def copy(self, moves: list[Move], part: Part) -> Iterator[None]:
        """Yield once for each block that is here. Nothing is written while it is paused."""

    def close(self) -> None: ...


class Store(ABC):
    """The blocks, and one spare that kernels may read into."""

    nixl: NixlPort | None = None
    gpu: int | None = None

    def __init__(self, memory: Any, address: int, blocks: int, part: Part) -> None:
        """`memory` is an array or a tensor of bytes."""
        self.bytes, self.address = memory, address
        self.blocks, self.part, self.stride = blocks, part, stride_of(part)
        # [block][layer][head][bytes]
        self._heads = (
            memory[: blocks * self.stride]
            .reshape(blocks, -1)[:, : size_of(part)]
            .reshape(blocks, -1, _length(part.heads), part.head_bytes)
        )

    def view(self, block: int) -> Any:
        return self.bytes[block * self.stride : (block + 1) * self.stride]

    def piece(self, block: int, group: int, part: Part) -> Any:
        """A view of `part`, which must lie within ours, in a block of `group`."""
        layers = _within(part.slots[group], self.part.slots[group])
        return self._heads[block, layers, _within(part.heads, self.part.heads)]

    def commit(self, blocks: int) -> None:  # noqa: B027
        """Call it before first writing to the first so many."""

    def commit_more(self, blocks: int) -> bool:
        """Take a little of the memory for those. False if it is all there."""
        return False

    @abstractmethod
    def read(self, block: int, group: int, part: Part) -> Bytes:
        """That piece, contiguous and in the host's memory."""

    @abstractmethod
    def writing(self, block: int, group: int, part: Part) -> AbstractContextManager[Bytes]:
        """Contiguous memory of the host's, which is that piece afterwards."""

    @abstractmethod
    def offer(self) -> Offer: ...

    def open(self, offer: Offer, part: Part) -> Window | None:
        """Onto a store of `part`, if we can. Its file is then the window's to close."""
        if offer.file is None or offer.gpu_handle:
            return None
        return _HostWindow(BlockStore(os.fdopen(offer.file, "rb"), offer.blocks, part), self)

    @abstractmethod
    def write(self, block: int, group: int, part: Part, data: Bytes) -> None: ...


class BlockStore(Store):
    """In the host's memory."""

    def __init__(self, file: BinaryIO, blocks: int, part: Part) -> None:
        self.memory = SharedMemory(file, (blocks + 1) * stride_of(part))
        super().__init__(self.memory.bytes, self.memory.address, blocks, part)

    def commit(self, blocks: int) -> None:
        self.memory.commit(blocks * self.stride)

    def commit_more(self, blocks: int) -> bool:
        if is_short := self.memory.committed < min(blocks, self.blocks) * self.stride:
            self.memory.commit(self.memory.committed + 1)
        return is_short

    def read(self, block: int, group: int, part: Part) -> Bytes:
        return np.ascontiguousarray(self.piece(block, group, part))

    def write(self, block: int, group: int, part: Part, data: Bytes) -> None:
        np.copyto(self.piece(block, group, part), data)

    @contextmanager
    def writing(self, block: int, group: int, part: Part) -> Iterator[Bytes]:
        ours = self.piece(block, group, part)
        yield (data := ours if ours.flags.c_contiguous else np.empty(ours.shape, np.uint8))
        if data is not ours:
            np.copyto(ours, data)

    def offer(self) -> Offer:
        return Offer(self.blocks, self.memory.file.fileno())


class _HostWindow(NamedTuple):
    theirs: BlockStore
    ours: Store

    def copy(self, moves: list[Move], part: Part) -> Iterator[None]:
        for move in moves:
            data = self.theirs.piece(move.source, move.group, part)
            self.ours.write(move.destination, move.group, part, data)
            yield

    def close(self) -> None:
        self.theirs.memory.file.close()


def runs_of(
    moves: list[Move], part: Part, source: Part, destination: Part
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """`part` of those blocks, a layer at a time: offsets in each store, and their one size."""
    groups, *blocks = np.array([(it.group, it.source, it.destination) for it in moves]).T
    starts, stops = np.array(part.slots)[groups].T
    move, layer = np.nonzero(np.arange((stops - starts).max()) < (stops - starts)[:, None])
    first, second = (
        numbers[move] * stride_of(own)
        + (starts[move] + layer - np.array(own.slots)[groups[move], 0]) * _layer_bytes(own)
        + (part.heads[0] - own.heads[0]) * own.head_bytes
        for numbers, own in zip(blocks, (source, destination), strict=True)
    )
    return first, second, _layer_bytes(part)


def _layer_bytes(part: Part) -> int:
    return _length(part.heads) * part.head_bytes


def size_of(part: Part) -> int:
    return max(map(_length, part.slots)) * _layer_bytes(part)


def stride_of(part: Part) -> int:
    """An odd number of pages, or one head's blocks would crowd into a few cache sets."""
    return (-(-size_of(part) // _PAGE) | 1) * _PAGE


def overlap(one: Part, other: Part) -> Part:
    slots = tuple(map(_common, one.slots, other.slots, strict=True))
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
