"""Replays a model's kernels for small batches, where launching them would take longer."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from paceline.kernels.cuda.inputs import SHORT_SPAN, Inputs, bucket_memory, load_inputs
from paceline.kernels.device import Device
from paceline.kernels.ops import Batch

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # of rows
_MAX_TABLE_ENTRIES = 1 << 22


class Graphs:
    def __init__(
        self, run: Callable[[Inputs], Tensor], device: Device, streams: int, layer_groups: int
    ) -> None:
        """Every rank records the same ones in the same order, since their sums meet."""
        self._run, self._device = run, device
        self._buckets = _BUCKETS[: bisect_left(_BUCKETS, streams) + 1]
        self._memory = bucket_memory(self._buckets[-1], _MAX_TABLE_ENTRIES, device)
        none = np.zeros(0, np.int32)
        starts, tables = np.zeros(1, np.int32), np.zeros((layer_groups, 1), np.int32)
        padding = Batch(none, none, starts, tables, none, none)
        order = self._buckets[::-1]  # the smaller ones then fit in the same memory
        # These all overlap, so at first each would see the others' fields. Zeros are padding too.
        each = [load_inputs(padding, device, bucket, self._memory) for bucket in order]
        self._memory.zero_()
        replays = device.record([partial(run, inputs) for inputs in each])
        self._replays = dict(zip(order, replays, strict=True))

    def prepare(self, batch: Batch) -> tuple[Inputs, Callable[[], Tensor]]:
        """Its inputs, and what runs the model on them. That gives any rows of padding too."""
        index = bisect_left(self._buckets, len(batch.tokens))
        if (
            index < len(self._buckets)
            and batch.adapters is None
            and batch.embeddings is None
            and batch.block_tables.size <= _MAX_TABLE_ENTRIES
            and np.diff(batch.span_starts).max() <= SHORT_SPAN
        ):
            bucket = self._buckets[index]
            return load_inputs(batch, self._device, bucket, self._memory), self._replays[bucket]
        inputs = load_inputs(batch, self._device)
        return inputs, lambda: self._run(inputs)
