"""Turns inputs into integers, a group at a time, for weights that are integers too.

16 bits keep 15 of a group's largest input, where bf16 keeps 8 of each. At 8 bits the sum of two
neighbours is held to 128 as well, so that their products with any weights add up within 16 bits.
"""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.integer_tile import GROUP_TAIL
from paceline.kernels.cpu.pointer import F32, I32, Bytes, Floats, Shorts, Wholes, load, store
from paceline.kernels.cpu.record import Operand
from paceline.kernels.cpu.target import LANES
from paceline.kernels.cpu.vector import (
    lane_max,
    lane_sum,
    magnitude,
    maximum,
    splat,
    swap_neighbours,
)

_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction


class Quantize(NamedTuple):
    x: Operand
    x_stride: int
    groups: int
    size: int  # of a group
    bits: int
    reorders: int
    order: I32  # the input for each place, or -1 for none
    y: F32
    shorts: Shorts  # these two are the same memory
    bytes: Bytes
    y_stride: int


@kernel
def quantize(op: Quantize, row: int, spare: F32) -> None:
    x, words = op.x + row * op.x_stride, op.size * op.bits // 32
    for group in range(op.groups):
        start = row * op.y_stride + group * (words + GROUP_TAIL)
        if op.reorders:
            for i in range(op.size):
                source = op.order[group * op.size + i]
                spare[i] = x[source] if source >= 0 else 0
        else:
            for i in range(0, op.size, LANES):
                store(spare + i, load(x + (group * op.size + i)))
        if op.bits == 8:
            _quantize_group(op.bytes + 4 * start, op.y + (start + words), spare, op.size, 127)
        else:
            _quantize_group(op.shorts + 2 * start, op.y + (start + words), spare, op.size, 32767)


@kernel
def _quantize_group(y: Wholes, tail: F32, x: Floats, size: int, largest: int) -> None:
    peaks, sums = splat(1e-30), splat(0)
    for i in range(0, size, LANES):
        numbers = load(x + i)
        peaks = maximum(magnitude(numbers), peaks)
        if largest < 128:
            peaks = maximum(magnitude(numbers + swap_neighbours(numbers)), peaks)
    peak = lane_max(peaks)
    for i in range(0, size, LANES):
        whole = load(x + i) * splat(largest / peak) + splat(_ROUNDER) - splat(_ROUNDER)
        store(y + i, whole)
        sums = sums + whole
    tail[0], tail[1] = peak / largest, lane_sum(sums)
