"""Kernels that treat each row by itself."""

import math
from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I32, Floats, load, store, store_first
from paceline.kernels.cpu.record import Operand
from paceline.kernels.cpu.target import CACHE_LINE, LANES
from paceline.kernels.cpu.vector import lane_sum, multiply_add, splat

ROWS_PER_TASK = 8


class RmsNorm(NamedTuple):
    x: F32
    x_stride: int
    width: int
    weight: F32
    epsilon: float
    y: Operand
    y_stride: int


class LayerNorm(NamedTuple):
    """In place, and to `y`."""

    x: F32
    x_stride: int
    width: int
    weight: F32
    bias: F32
    epsilon: float
    y: Operand
    y_stride: int


class CopyRuns(NamedTuple):
    """Runs of a row that lie one `step` apart, to `y` or else to `narrowed`."""

    runs: int
    length: int
    x: F32
    x_stride: int
    x_step: int
    narrows: int
    y: F32
    narrowed: Operand
    y_stride: int
    y_step: int


class NormInPlace(NamedTuple):
    x: F32
    stride: int
    width: int
    weight: F32
    epsilon: float


class Gather(NamedTuple):
    rows: I32
    x: F32
    y: F32
    stride: int


class Sum(NamedTuple):
    parts: F32  # [ranks][rows][stride]
    ranks: int
    rank_stride: int
    adds: int  # to what `y` holds
    y: F32
    stride: int


@kernel
def rms_norm(op: RmsNorm, row: int) -> None:
    normalize(op.y + row * op.y_stride, op.x + row * op.x_stride, op.width, op.weight, op.epsilon)
    if op.width % 2:
        op.y[row * op.y_stride + op.width] = 0


@kernel
def layer_norm(op: LayerNorm, row: int) -> None:
    x, y, sums = op.x + row * op.x_stride, op.y + row * op.y_stride, splat(0)
    store(x + op.width, sums)
    for i in range(0, op.width, LANES):
        sums = sums + load(x + i)
    mean = splat(lane_sum(sums) / op.width)
    for i in range(0, op.width, LANES):
        store_first(x + i, load(x + i) - mean, op.width - i)
    normalize(x, x, op.width, op.weight, op.epsilon)
    for i in range(0, op.width, LANES):
        normed = load(x + i) + load(op.bias + i)
        store(x + i, normed)
        store(y + i, normed)


@kernel
def norm_in_place(op: NormInPlace, row: int) -> None:
    x = op.x + row * op.stride
    normalize(x, x, op.width, op.weight, op.epsilon)


@kernel
def copy_runs(op: CopyRuns, row: int) -> None:
    for run in range(op.runs):
        x, start = op.x + (row * op.x_stride + run * op.x_step), row * op.y_stride + run * op.y_step
        for i in range(0, op.length, LANES):
            if op.narrows:
                store_first(op.narrowed + (start + i), load(x + i), op.length - i)
            else:
                store_first(op.y + (start + i), load(x + i), op.length - i)


@kernel
def normalize(y: Floats, x: F32, width: int, weight: F32, epsilon: float) -> None:
    squares, whole = splat(0), width - width % LANES
    for i in range(0, whole, LANES):
        squares = multiply_add(load(x + i), load(x + i), squares)
    total = lane_sum(squares)
    for i in range(whole, width):
        total += x[i] * x[i]
    scale = splat(1 / math.sqrt(total / width + epsilon))
    for i in range(0, width, LANES):
        store_first(y + i, load(x + i) * scale * load(weight + i), width - i)


@kernel
def gather(op: Gather, row: int) -> None:
    x, y = op.x + op.rows[row] * op.stride, op.y + row * op.stride
    for i in range(0, op.stride, LANES):
        store(y + i, load(x + i))


@kernel
def sum_parts(op: Sum, row: int) -> None:
    """Every rank adds in the same order, and so gets the same bits."""
    parts, y = op.parts + row * op.stride, op.y + row * op.stride
    for i in range(0, op.stride - CACHE_LINE // 4, LANES):
        total = load(parts + i)
        for rank in range(1, op.ranks):
            total = total + load(parts + (rank * op.rank_stride + i))
        store(y + i, total + load(y + i) if op.adds else total)
