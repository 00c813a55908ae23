"""Turns inputs into 16-bit integers, a group at a time, for weights that are integers too.

That keeps 15 bits of a group's largest input, where bf16 keeps 8 of each.
"""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I32, Floats, Shorts, load, store
from paceline.kernels.cpu.record import Operand
from paceline.kernels.cpu.target import LANES
from paceline.kernels.cpu.tile import GROUP_TAIL
from paceline.kernels.cpu.vector import lane_max, lane_sum, maximum, splat

_LARGEST = 32767
_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


class Quantize(NamedTuple):
    x: Operand
    x_stride: int
    groups: int
    size: int  # of a group
    reorders: int
    order: I32  # the input for each place, or -1 for none
    y: F32
    shorts: Shorts  # the same memory
    y_stride: int


@kernel
def quantize(op: Quantize, row: int, spare: F32) -> None:
    x = op.x + row * op.x_stride
    for group in range(op.groups):
        start = row * op.y_stride + group * (op.size // 2 + GROUP_TAIL)
        shorts, tail = op.shorts + 2 * start, op.y + (start + op.size // 2)
        if op.reorders:
            for i in range(op.size):
                source = op.order[group * op.size + i]
                spare[i] = x[source] if source >= 0 else 0
            _quantize_group(shorts, tail, spare, op.size)
        else:
            _quantize_group(shorts, tail, x + group * op.size, op.size)


@kernel
def _quantize_group(y: Shorts, tail: F32, x: Floats, size: int) -> None:
    peaks, sums = splat(1e-30), splat(0)
    for i in range(0, size, LANES):
        peaks = maximum(maximum(load(x + i), splat(0) - load(x + i)), peaks)
    peak = lane_max(peaks)
    for i in range(0, size, LANES):
        whole = load(x + i) * splat(_LARGEST / peak) + splat(_ROUNDER) - splat(_ROUNDER)
        store(y + i, whole)
        sums = sums + whole
    tail[0], tail[1] = peak / _LARGEST, lane_sum(sums)
