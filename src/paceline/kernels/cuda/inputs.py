"""A batch as the kernels read it, in one copy to the device."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.kernels.device import Device
from paceline.kernels.ops import Batch
from paceline.memory import round_up

SHORT_SPAN = 16  # up to so many rows attend one by one, each with its context split
PIECE_ROWS = 128  # of a longer span
_ALIGNMENT = 4  # integers. Triton compiles a kernel again for a pointer that is not aligned


@dataclass(frozen=True)
class Inputs:
    """A row of padding has a position and an end of 0."""

    groups: int  # of layers
    tokens: Tensor
    positions: Tensor
    ends: Tensor
    turns: Tensor  # [rows * 3]
    row_tables: Tensor  # each row's first entry
    output_rows: Tensor
    single_rows: Tensor  # these two are pieces: a first row, and the last + 1
    pieces: Tensor
    adapters: Tensor  # empty if no row has one
    tables: Tensor  # [entries * groups], whose length alone may differ within a bucket


def load_inputs(
    batch: Batch, device: Device, bucket: int = 0, memory: Tensor | None = None
) -> Inputs:
    """In a `bucket` of rows all spans are short, and each field has one place in `memory`."""
    rows, lengths = len(batch.tokens), np.diff(batch.span_starts)
    if bucket:
        singles, pieces = np.arange(bucket), []
    else:
        singles = np.flatnonzero((lengths <= SHORT_SPAN).repeat(lengths))
        pieces = [
            (first, min(first + PIECE_ROWS, stop))
            for start, stop in pairwise(batch.span_starts.tolist())
            if stop - start > SHORT_SPAN
            for first in range(start, stop, PIECE_ROWS)
        ][::-1]  # those that see the most go first
    padded = bucket or rows
    fields: list[tuple[NDArray[np.integer], int]] = [
        (batch.tokens, padded),
        (batch.positions, padded),
        (batch.positions + 1 if batch.ends is None else batch.ends, padded),
        (batch.positions.repeat(3) if batch.turns is None else batch.turns, 3 * padded),
        (batch.table_starts.repeat(lengths), padded),
        (batch.output_rows, bucket or max(1, len(batch.output_rows))),
        (np.stack([singles, singles + 1], 1).ravel(), 2 * len(singles)),
        (np.array(pieces, np.int32).ravel(), 2 * len(pieces)),
        (batch.tokens[:0], 0) if batch.adapters is None else (batch.adapters, rows),
        (batch.block_tables.T.ravel(), batch.block_tables.size),
    ]
    starts = np.cumsum([0, *(round_up(size, _ALIGNMENT) for _, size in fields)]).tolist()
    packed = np.zeros(starts[-1], np.int32)
    for start, (values, _) in zip(starts, fields, strict=False):
        packed[start : start + len(values)] = values
    whole = device.upload(packed, None if memory is None else memory[: len(packed)])
    views = (whole[start : start + size] for start, (_, size) in zip(starts, fields, strict=False))
    return Inputs(len(batch.block_tables), *views)


def bucket_memory(rows: int, table_entries: int, device: Device) -> Tensor:
    return torch.zeros(
        16 * (rows + _ALIGNMENT) + table_entries, dtype=torch.int32, device=device.place
    )
