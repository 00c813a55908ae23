"""Cuts a batch's attention into tasks."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from paceline.kernels.cpu.attention import BLOCK, MAX_DIVIDED_ROWS, PIECE, SEGMENT
from paceline.kernels.cpu.target import LANES, PANEL
from paceline.kernels.cpu.threads import Threads, address
from paceline.kernels.ops import Attention, Batch
from paceline.memory import private_bytes, round_up

_PIECE_QUERIES = 96  # enough to repay reading a segment, and few enough to share out evenly
_TASKS_PER_THREAD = 4
_LEAST_PART = 2 * SEGMENT


class Pieces:
    def __init__(self, max_rows: int, threads: Threads) -> None:
        self._threads, self._most_rows, self._kv_heads = threads, max_rows, 1
        self.bounds = np.zeros((max_rows, PIECE), np.int32)
        self._counts = np.zeros(4, np.int64)
        # Addresses. The last two are the rows of attention's first pass and of its second.
        self.count, self.parts, self.part_count, self.merge_count = (
            address(self._counts[index:]) for index in range(len(self._counts))
        )
        self._asides: dict[int, NDArray[np.uint8]] = {}

    def add_layer(self, layer: Attention) -> int:
        """Return the address of its `aside`."""
        group, self._kv_heads = layer.heads // layer.kv_heads, layer.kv_heads
        self._most_rows = min(self._most_rows, max(1, _PIECE_QUERIES // group))
        queries = -(-len(layer.rotary) // SEGMENT) * MAX_DIVIDED_ROWS * layer.heads
        size = 4 * queries * (round_up(layer.value_size, PANEL) + LANES)
        if size not in self._asides:
            self._asides[size] = private_bytes(size)
        return address(self._asides[size])

    def load(self, batch: Batch) -> None:
        pieces, parts = self._cut(batch), 1
        self.bounds[: (count := len(pieces))] = pieces
        tasks = count * self._kv_heads
        if tasks % self._threads.count and len(batch.tokens) <= MAX_DIVIDED_ROWS:
            wanted = -(-_TASKS_PER_THREAD * self._threads.count // tasks)
            parts = max(1, min(wanted, int(batch.positions.max()) // _LEAST_PART))
        self._counts[:] = count, parts, count * parts, count * (parts > 1)

    def _cut(self, batch: Batch) -> list[tuple[int, int]]:
        """Long spans are cut into pieces. Neighbouring streams with a common prefix are joined."""
        pieces: list[tuple[int, int]] = []
        most_joined = min(self._most_rows, -(-len(batch.table_starts) // self._threads.count))
        # The block that ends the first segment: the least that is worth sharing.
        marks = batch.block_tables[0].take(batch.table_starts + SEGMENT // BLOCK - 1, mode="clip")
        previous = None
        for (start, stop), mark in zip(
            pairwise(batch.span_starts.tolist()), marks.tolist(), strict=True
        ):
            is_stream = stop - start == 1 and batch.positions[start] >= SEGMENT
            if is_stream and mark == previous and stop - pieces[-1][0] <= most_joined:
                pieces[-1] = pieces[-1][0], stop
            else:
                starts = range(start, stop, self._most_rows)
                pieces += [(first, min(first + self._most_rows, stop)) for first in starts]
            previous = mark if is_stream else None
        return pieces
