"""Attention in which every row sees all the others, as in a vision tower."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from paceline.kernels.ops import Attention, Batch, Function, KVCache, Ops
from paceline.kv.keys import BLOCK_TOKENS, blocks_for
from paceline.protocol import MAX_CHUNK

MAX_ROWS, _LEAST_ROOM = 1 << 17, 1 << 12


class MutualAttention:
    """Its keys and values go to a cache of its own. Calls that are under way each have one."""

    def __init__(self, ops: Ops, pause: Callable[[], None]) -> None:
        self._ops, self._pause = ops, pause
        self._idle: dict[tuple[int, int, float, int], list[Function]] = defaultdict(list)

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """From [rows, heads, size] each, to the same."""
        rows, heads, size = queries.shape
        if rows > MAX_ROWS:
            raise ValueError(f"it has {rows} patches; the limit is {MAX_ROWS}")
        kind = heads, size, scale, max(_LEAST_ROOM, 1 << (rows - 1).bit_length())
        function = idle.pop() if (idle := self._idle[kind]) else self._record(*kind)
        chunks = torch.cat([queries, keys, values], dim=1).flatten(1).split(MAX_CHUNK)

        def attend(index: int, end: int) -> torch.Tensor:
            self._pause()
            return function(chunks[index], _batch(index * MAX_CHUNK, len(chunks[index]), end, rows))

        try:
            for index in range(1, len(chunks)):
                attend(index, 1)  # only to store it, before the first chunk looks ahead
            return torch.cat([attend(it, rows) for it in range(len(chunks))]).view(queries.shape)
        finally:
            idle.append(function)

    def _record(self, heads: int, size: int, scale: float, room: int) -> Function:
        ops, blocks = self._ops, blocks_for(room)
        stride = BLOCK_TOKENS * heads * 2 * size * ops.dtype.itemsize
        memory = ops.cache_memory((blocks + 1) * stride)
        layer = Attention.unturned(
            heads, heads, size, scale, room, KVCache(memory, blocks, stride, BLOCK_TOKENS)
        )
        return ops.function(
            lambda qkv, batch: ops.attention(qkv, layer, batch), 3 * heads * size, False
        )


def _batch(first: int, count: int, end: int, total: int) -> Batch:
    positions = np.arange(first, first + count, dtype=np.int32)
    return Batch(
        tokens=positions,
        positions=positions,
        span_starts=np.array([0, count], np.int32),
        block_tables=np.arange(blocks_for(total), dtype=np.int32)[None],
        table_starts=np.zeros(1, np.int32),
        output_rows=positions[:0],
        ends=np.full(count, end, np.int32),
    )
