"""Looks tokens up in a table that is packed as a linear layer, so tied weights are held once."""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.linear import CHUNK_STEPS, INTEGERS, PLAIN, Linear
from paceline.kernels.cpu.pointer import (
    F32,
    I32,
    I64,
    Floats,
    as_i8,
    as_i32,
    distance,
    load,
    pack_of,
    store,
)
from paceline.kernels.cpu.slim import QUAD, count_steps, first_quad, multiply_slim, sizes_of
from paceline.kernels.cpu.target import LANES, PANEL
from paceline.kernels.cpu.vector import float_of_bits, splat

_NO_PREFETCH = 1 << 20  # as a number of tiles, among which it would be shared


class Embed(NamedTuple):
    tokens: I32
    table: I64  # a `Linear`
    first: int  # the table's first token; other ranks hold those outside it
    held: int
    width: int
    scale: float
    given: F32  # rows like those of `y`, for the tokens below 0
    y: F32
    y_stride: int


@kernel
def embed(op: Embed, table: Linear, row: int, expanded: Floats) -> None:
    token, y = op.tokens[row] - op.first, op.y + row * op.y_stride
    is_given = token < 0 and op.first == 0  # one rank adds it
    for i in range(0, op.y_stride, LANES):
        store(y + i, load(op.given + (~token * op.y_stride + i)) if is_given else splat(0))
    if not 0 <= token < op.held:
        return
    panel, column = token // PANEL, token % PANEL
    if table.coding == PLAIN:
        start = panel * table.units * table.unit_inputs * PANEL
        _copy_column(y, table.weights + start, column, op.width)
    elif table.coding == INTEGERS:
        _decode_column(y, table, panel, column, op.width)
    else:
        head = table.words + table.starts[panel]
        words = first_quad(head, table.units)
        plain = table.weights + distance(table.weights, expanded)
        for quad in range(0, table.units, CHUNK_STEPS // QUAD):
            quads, sizes = min(CHUNK_STEPS // QUAD, table.units - quad), sizes_of(head) + quad
            steps = count_steps(sizes, quads)
            multiply_slim(
                y,
                False,
                table.x,
                0,
                0,
                quads,
                steps,
                words,
                sizes,
                head[0],
                as_i32(plain),
                True,
                _NO_PREFETCH,
            )
            _copy_column(y + quad * table.unit_inputs, plain, column, quads * table.unit_inputs)
            words = words + steps * PANEL
    for i in range(0, op.width, LANES):
        store(y + i, load(y + i) * splat(op.scale))


@kernel
def _copy_column(y: F32, panel: Floats, column: int, inputs: int) -> None:
    pack = pack_of(panel)
    for i in range(inputs):
        y[i] = panel[(i // pack * PANEL + column) * pack + i % pack]


@kernel
def _decode_column(y: F32, table: Linear, panel: int, column: int, inputs: int) -> None:
    """Of 8 bits, for inputs of 8 bits in their own order."""
    steps, size = table.unit_steps, table.unit_inputs
    for group in range(table.units):
        codes = table.words + ((panel * table.units + group) * (steps + 1) * PANEL + column)
        head = codes[steps * PANEL]
        scale, zero = float_of_bits(head & ~0xFF), head & 0xFF
        for i in range(min(size, inputs - group * size)):
            y[group * size + i] = ((as_i8(codes + i // 4 * PANEL)[i % 4] & 0xFF) - zero) * scale
