"""Arranges a quantized weight's inputs in groups of one size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.kernels.ops import Coding, QuantizedRows, Rows

MAX_GROUP = 128  # inputs
_GROUP_COST = 16  # of its scales, in inputs


@dataclass(frozen=True)
class Grouping:
    kind: str
    input_bits: int
    size: int
    sources: torch.Tensor  # for each of our groups, the checkpoint's
    order: torch.Tensor | None  # the input for each place, or -1 for none

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def steps(self) -> int:
        """Words of codes in a group."""
        return self.size * self.bits // 32


def grouping_of(parts: Sequence[Rows]) -> Grouping | None:
    """None if the parts must be held as plain weights: they are, or they have no form in common."""
    codings = [part.coding for part in parts if isinstance(part, QuantizedRows)]
    if len(codings) < len(parts) or not all(_is_same(it, codings[0]) for it in codings):
        return None
    kind, groups, input_bits = codings[0]
    counts = groups.bincount()
    if kind == "fp8":
        size = math.gcd(MAX_GROUP, *counts.tolist())
        return Grouping(kind, 8, size, groups[::size], None) if size % 4 == 0 else None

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
    return Grouping(kind, input_bits, size, sources, None if is_plain else order)


def _is_same(one: Coding, other: Coding) -> bool:
    is_alike = (one.kind, one.input_bits) == (other.kind, other.input_bits)
    return is_alike and one.groups.equal(other.groups)
