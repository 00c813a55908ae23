"""Arranges a quantized weight's inputs in groups of one size, and its codes in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.kernels.cpu.linear import FP8, INTEGERS, MAX_GROUP
from paceline.kernels.ops import Coding, QuantizedRows, Rows

_KINDS = {"int4": (INTEGERS, 4), "int8": (INTEGERS, 8), "fp8": (FP8, 8)}
_GROUP_COST = 16  # of its scales, in inputs


@dataclass(frozen=True)
class Grouping:
    coding: int
    bits: int
    input_bits: int
    size: int
    sources: torch.Tensor  # for each of our groups, the checkpoint's
    order: torch.Tensor | None  # the input for each place, or -1 for none

    @property
    def steps(self) -> int:
        return self.size * self.bits // 32


def grouping_of(parts: Sequence[Rows]) -> Grouping | None:
    """None if the parts must be held as plain weights: they are, or they have no form in common."""
    codings = [part.coding for part in parts if isinstance(part, QuantizedRows)]
    if len(codings) < len(parts) or not all(_is_same(it, codings[0]) for it in codings):
        return None
    (coding, bits), groups = _KINDS[codings[0].kind], codings[0].groups
    counts = groups.bincount()
    if coding == FP8:
        size = math.gcd(MAX_GROUP, *counts.tolist())
        return Grouping(coding, bits, 8, size, groups[::size], None) if size % 4 == 0 else None

    def split(size: int) -> torch.Tensor:
        return (counts + size - 1) // size

    # With act-order, or in a rank's share of the inputs, a group may have to be padded.
    size = min((MAX_GROUP, 64, 32, 16), key=lambda it: int(split(it).sum()) * (it + _GROUP_COST))
    padding, ordered = size * split(size) - counts, groups.sort(stable=True)
    order = torch.full([len(groups) + int(padding.sum())], -1)
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ordered.values]] = (
        ordered.indices
    )
    is_plain = order.equal(torch.arange(len(groups)))
    sources = torch.repeat_interleave(split(size))
    return Grouping(coding, bits, codings[0].input_bits, size, sources, None if is_plain else order)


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
        if grouping.coding != FP8:
            heads = (heads + 0x80) & ~0xFF | zeros[:, grouping.sources]
        lanes = values if grouping.input_bits == 8 else values.short()
        words, *others = (
            lanes.reshape(-1).view(torch.int32).view(*heads.shape, grouping.steps, -1).unbind(-1)
        )
        for term, other in enumerate(others, 1):
            words = words | other << term * grouping.bits
        return torch.cat([words, heads[..., None]], dim=-1).flatten(1)


def _is_same(one: Coding, other: Coding) -> bool:
    is_alike = (one.kind, one.input_bits) == (other.kind, other.input_bits)
    return is_alike and one.groups.equal(other.groups)
