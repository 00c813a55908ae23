"""Packs a quantized weight's codes in words."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.kernels.grouping import Grouping
from paceline.kernels.ops import QuantizedRows


@dataclass(frozen=True)
class Words:
    """A quantized weight's rows, as the kernels read them."""

    rows: QuantizedRows
    grouping: Grouping

    @property
    def shape(self) -> Sequence[int]:
        return self.rows.shape[0], len(self.grouping.sources) * (self.grouping.steps + 1)

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        grouping, (values, scales, zeros) = self.grouping, self.rows.codes(rows)
        if grouping.order is not None:
            values = values[:, grouping.order]  # padding meets inputs of 0
        heads = scales[:, grouping.sources].view(torch.int32)
        if grouping.kind != "fp8":
            heads = (heads + 0x80) & ~0xFF | zeros[:, grouping.sources]
        lanes = values if grouping.input_bits == 8 else values.short()
        words, *others = (
            lanes.reshape(-1).view(torch.int32).view(*heads.shape, grouping.steps, -1).unbind(-1)
        )
        for term, other in enumerate(others, 1):
            words = words | other << term * grouping.bits
        return torch.cat([words, heads[..., None]], dim=-1).flatten(1)
