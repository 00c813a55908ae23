"""Turns a plan into a flat batch, and runs the model on it."""

from array import array
from collections.abc import Iterable

import numpy as np
import torch

from paceline.engine.scheduler import Plan
from paceline.engine.sequence import Sequence
from paceline.kernels.ops import Batch, Forward, Int32s, KVCache

_HEADROOM_BLOCKS, _HEADROOM_BYTES = 512, 1 << 30


class Runner:
    def __init__(self, forward: Forward, cache: KVCache) -> None:
        self._forward, self.cache = forward, cache

    def prepare(self, touched_blocks: int) -> bool:
        """Take a little of the memory that the next blocks will need. False if none is wanted.

        A virtual machine can take seconds a gigabyte to hand over fresh pages.
        """
        memory, stride = self.cache.memory, self.cache.block_stride
        ahead = min(_HEADROOM_BLOCKS * stride, _HEADROOM_BYTES)
        if memory.committed >= min(touched_blocks * stride + ahead, self.cache.blocks * stride):
            return False
        memory.commit(memory.committed + 1)
        return True

    def run(self, plan: Plan, touched_blocks: int) -> tuple[torch.Tensor, dict[Sequence, range]]:
        """Return logits, and each sequence's rows of them, which end at its last planned token."""
        self.cache.memory.commit(touched_blocks * self.cache.block_stride)
        tokens, positions, output_rows = array("i"), array("i"), array("i")
        span_starts, table_starts, owned = [0], [0], {}
        # Side by side, streams with a common prefix can have it read once.
        ordered = sorted(plan, key=lambda it: (plan[it] > 1, it.tables[0].tobytes()))
        for sequence in ordered:
            start, stop = sequence.computed, sequence.computed + plan[sequence]
            tokens += sequence.tokens[start:stop]
            positions.extend(range(start, stop))
            if (wanted := stop - max(start, sequence.first_output_position)) > 0:
                owned[sequence] = range(len(output_rows), len(output_rows) + wanted)
                output_rows.extend(range(len(tokens) - wanted, len(tokens)))
            span_starts.append(len(tokens))
            table_starts.append(table_starts[-1] + len(sequence.tables[0]))
        groups = zip(*(sequence.tables for sequence in ordered), strict=True)
        tables = np.frombuffer(b"".join(table for group in groups for table in group), np.int32)
        batch = Batch(
            tokens=_int32s(tokens),
            positions=_int32s(positions),
            span_starts=_int32s(span_starts),
            block_tables=tables.reshape(-1, table_starts[-1]),
            table_starts=_int32s(table_starts[:-1]),
            output_rows=_int32s(output_rows),
        )
        return self._forward(batch), owned


def _int32s(numbers: Iterable[int]) -> Int32s:
    return np.asarray(numbers, np.int32)
