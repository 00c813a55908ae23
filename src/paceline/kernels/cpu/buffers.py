"""The fixed memory that a recorded program reads its batch from and keeps its activations in."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.kernels.cpu.attention import SECTIONS
from paceline.kernels.cpu.pieces import Pieces
from paceline.kernels.cpu.pointer import F32, Floats
from paceline.kernels.cpu.target import CACHE_LINE, PANEL
from paceline.kernels.cpu.threads import Threads, address
from paceline.kernels.ops import Batch
from paceline.memory import private_bytes, round_up

_MAX_TABLE_ENTRIES = 1 << 24  # a layer group; only what is written takes memory


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations. Their memory goes to a later operation once the model drops this handle."""

    memory: NDArray[np.uint8]
    width: int
    stride: int  # in elements
    rows: int  # the address of the step's number of rows
    element: type[Floats] = F32

    @property
    def address(self) -> int:
        return address(self.memory)

    def as_tensor(self) -> torch.Tensor:
        """All the rows that it has room for."""
        dtype = torch.float32 if self.element is F32 else torch.bfloat16
        rows = torch.from_numpy(self.memory).view(dtype).view(-1, self.stride)
        return rows[:, : self.width]


def row_stride(element: type[Floats], width: int) -> int:
    # The extra line keeps rows out of each other's cache sets, and makes overreads safe.
    return round_up(width, PANEL) + CACHE_LINE // element.size


class BufferPool:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._free: dict[tuple[type[Floats], int, int], list[NDArray[np.uint8]]] = defaultdict(list)

    def take(self, element: type[Floats], width: int, rows: int, copies: int = 1) -> Buffer:
        """It has room for so many `copies` of each of a step's rows."""
        stride, free = row_stride(element, width), self._free[element, width, copies]
        memory = (
            free.pop() if free else private_bytes(copies * self._max_rows * stride * element.size)
        )
        buffer = Buffer(memory, width, stride, rows, element)
        weakref.finalize(buffer, free.append, memory)
        return buffer


class BatchInputs:
    """A batch, at addresses that don't change."""

    def __init__(self, max_rows: int, threads: Threads) -> None:
        self.tokens, self.positions, self.ends, self.row_tables, self.output_rows = np.zeros(
            (5, max_rows), np.int32
        )
        self.turns = np.zeros((max_rows, SECTIONS), np.int32)
        self.given: torch.Tensor | None = None  # for embeddings, or else what is carried
        self.pieces = Pieces(max_rows, threads)
        self.tables: dict[int, NDArray[np.int32]] = defaultdict(
            lambda: private_bytes(4 * _MAX_TABLE_ENTRIES).view(np.int32)
        )
        self._counts = np.zeros(5, np.int64)
        self.row_count, self.output_count, *adapted, self.no_rows = (
            address(self._counts) + 8 * index for index in range(len(self._counts))
        )
        self._slots = np.zeros((2, max_rows), np.int32)
        # By a buffer's `rows`: its rows' adapters, and their number or, if none has one, 0.
        self.adapted = {
            rows: (address(slots), count)
            for rows, slots, count in zip(
                (self.row_count, self.output_count), self._slots, adapted, strict=True
            )
        }

    def load(self, batch: Batch) -> None:
        rows, outputs = len(batch.tokens), len(batch.output_rows)
        self.tokens[:rows] = batch.tokens
        self.positions[:rows] = batch.positions
        self.ends[:rows] = batch.positions + 1 if batch.ends is None else batch.ends
        turns = batch.positions if batch.turns is None else batch.turns
        self.turns[:rows] = turns.reshape(rows, -1)
        given = batch.embeddings if batch.carried is None else batch.carried
        if given is not None and self.given is not None:
            self.given[: len(given)] = given
        self.row_tables[:rows] = batch.table_starts.repeat(np.diff(batch.span_starts))
        self.output_rows[:outputs] = batch.output_rows
        for group, table in self.tables.items():
            table[: batch.block_tables.shape[1]] = batch.block_tables[group]
        self.pieces.load(batch)
        self._counts[:] = rows, outputs, 0, 0, 0
        if batch.adapters is not None:
            self._slots[0, :rows] = batch.adapters
            self._slots[1, :outputs] = batch.adapters[batch.output_rows]
            self._counts[2:4] = rows, outputs

    def set_rows(self, rows: int) -> None:
        self._counts[0] = rows
