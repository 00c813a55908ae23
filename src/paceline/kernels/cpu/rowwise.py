"""Kernels that treat each row by itself."""

import math
from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I32, Floats, load, pack_of, store, store_first
from paceline.kernels.cpu.record import Operand, Stored
from paceline.kernels.cpu.target import LANES, PANEL
from paceline.kernels.cpu.vector import lane_sum, multiply_add, splat

ROWS_PER_TASK = 8


class Embed(NamedTuple):
    tokens: I32
    table: Stored  # packed as a linear layer, so that tied weights are held once
    steps: int
    y: F32
    y_stride: int


class RmsNorm(NamedTuple):
    x: F32
    x_stride: int
    width: int
    weight: F32
    epsilon: float
    y: Operand
    y_stride: int


class Gather(NamedTuple):
    rows: I32
    x: F32
    y: F32
    stride: int


@kernel
def embed(op: Embed, row: int) -> None:
    token, pack, y = op.tokens[row], pack_of(op.table), op.y + row * op.y_stride
    column = op.table + (token // PANEL * op.steps * PANEL + token % PANEL) * pack
    for i in range(0, op.y_stride, LANES):
        store(y + i, splat(0))
    for step in range(op.steps):
        for term in range(pack):
            y[step * pack + term] = column[step * PANEL * pack + term]


@kernel
def rms_norm(op: RmsNorm, row: int) -> None:
    normalize(op.y + row * op.y_stride, op.x + row * op.x_stride, op.width, op.weight, op.epsilon)
    if op.width % 2:
        op.y[row * op.y_stride + op.width] = 0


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
