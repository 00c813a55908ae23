"""Linear layers over weights packed as [panel][step][PANEL columns][pack].

Other forms have the same order. Integers go through their own tile. So does slim bf16 for the first
rows, which leaves a chunk of plain weights for the rest. FP8 is first expanded, a chunk at a time.
"""

from typing import NamedTuple

from paceline.kernels.cpu.adapters import Adapt, add_deltas
from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.integer_tile import GROUP_TAIL, multiply_groups
from paceline.kernels.cpu.pointer import (
    F32,
    I32,
    I64,
    Floats,
    as_f32,
    as_i32,
    distance,
    load,
    load_fp8,
    pack_of,
    store,
    store_two,
)
from paceline.kernels.cpu.record import Operand, Stored, read
from paceline.kernels.cpu.slim import count_steps, first_quad, multiply_slim, sizes_of
from paceline.kernels.cpu.target import (
    HALF_PANEL,
    INTEGER_TILE_ROWS,
    LANES,
    PANEL,
    SLIM_TILE_ROWS,
    TILE_ROWS,
)
from paceline.kernels.cpu.tile import RUN, count_parts, even_share, multiply, set_panel_run, set_run
from paceline.kernels.cpu.vector import Vector, gelu, gelu_tanh, quick_gelu, silu, soft_cap

ROWS_PER_TASK = 192  # their inputs stay in the second-level cache from one panel to the next
CHUNK_STEPS = 512  # as do this many steps of a panel, from one tile to the next
# Two tiles wait on memory, and are a tenth faster if they take turns in the first-level cache.
_TWO_TILE_CHUNK_STEPS = 64
_FP8_STEPS = 32

PLAIN, SLIM, INTEGERS, FP8 = range(4)
WRITE, ADD, CAP, ACTIVATE, GATE = range(5)
SILU, GELU_TANH, GELU, QUICK_GELU = range(4)


class Linear(NamedTuple):
    """A gated panel is HALF_PANEL columns of the gate, then the same columns of the other."""

    x: Operand
    x_stride: int
    weights: Stored
    words: I32  # the same memory
    coding: int
    units: int  # in a panel: its steps, quads or groups
    unit_inputs: int
    unit_steps: int  # without a group's scales
    starts: I64  # of slim panels, in words
    bits: int  # these four are for weights that are integers
    input_bits: int
    integers: F32  # the inputs
    integers_stride: int
    adapted_rows: I64  # 0 if no row has an adapter
    adaptation: I64
    head_panels: int  # after each so many panels, `x` moves on by `head_inputs`
    head_inputs: int
    bias: F32
    ending: int  # WRITE, ADD or CAP to `y`; or ACTIVATE or GATE into `activated`
    activation: int
    cap: float
    y: F32
    activated: Operand
    y_stride: int


@kernel
def linear(
    op: Linear, first: int, last: int, panel: int, sums: F32, run: I64, expanded: Operand
) -> None:
    rows, pack, coding = last - first, pack_of(op.weights), op.coding
    inputs = op.x + panel // op.head_panels * op.head_inputs
    is_slim = pack == 2 and coding == SLIM  # for other types, the compiler drops all of it
    if is_slim:
        head = op.words + op.starts[panel]
        words = first_quad(head, op.units)
        tiles = count_parts(rows + TILE_ROWS - SLIM_TILE_ROWS, TILE_ROWS)  # the first is lowest
    else:
        head = words = op.words + panel * op.units * (op.unit_steps + 1) * PANEL
        tiles = count_parts(rows, INTEGER_TILE_ROWS if coding == INTEGERS else TILE_ROWS)
    most = _TWO_TILE_CHUNK_STEPS if tiles == 2 and coding != INTEGERS else CHUNK_STEPS
    chunks = count_parts(op.units, max(1, (_FP8_STEPS if coding == FP8 else most) // op.unit_steps))
    for chunk in range(chunks):
        begin, end = even_share(op.units, chunks, chunk)
        units, sizes = end - begin, sizes_of(head) + begin
        steps = count_steps(sizes, units) if is_slim else units * (op.unit_steps + 1)
        following = words + steps * PANEL
        if coding == PLAIN:
            set_panel_run(run, (panel * op.units + begin) * PANEL * pack, units, pack)
        elif is_slim:
            _set_expanded_run(run, op.weights, expanded, following, steps)
        elif coding == FP8:
            _expand_fp8(expanded, words, units, op.unit_steps)
            _set_expanded_run(run, expanded, expanded, following, steps)
        for tile in range(tiles):
            top, bottom = even_share(rows, tiles, tile)
            own, height = sums + top * PANEL, bottom - top
            x = inputs + ((first + top) * op.x_stride + begin * op.unit_inputs)
            if is_slim and tile == 0:
                multiply_slim(
                    own, chunk > 0, x, op.x_stride, height, units, steps,
                    words, sizes, head[0], as_i32(expanded), tiles > 1, tiles,
                )  # fmt: skip
            elif coding == PLAIN or is_slim:
                length = units * op.unit_steps
                multiply(
                    own, PANEL, chunk > 0, x, op.x_stride, height, length,
                    op.weights, run, length, PANEL * pack, tile - is_slim, tiles - is_slim,
                )  # fmt: skip
            elif coding == FP8:
                length = units * op.unit_inputs // pack_of(expanded)
                multiply(
                    own, PANEL, chunk > 0, x, op.x_stride, height, length,
                    expanded, run, length, PANEL * pack_of(expanded), tile, tiles,
                )  # fmt: skip
            else:
                skipped = begin * (op.unit_inputs * op.input_bits // 32 + GROUP_TAIL)
                multiply_groups(
                    own, chunk > 0, op.integers + ((first + top) * op.integers_stride + skipped),
                    op.integers_stride, op.input_bits, height, units, op.unit_steps,
                    words, op.bits, tile, tiles,
                )  # fmt: skip
            if chunk == chunks - 1:
                if op.adapted_rows[0]:
                    adaptation = read(Adapt, op.adaptation, op.weights)
                    add_deltas(adaptation, first + top, first + bottom, panel, own, run + RUN)
                _finish(op, own, first + top, first + bottom, panel)
        words = following


@kernel
def _set_expanded_run(run: I64, base: Floats, expanded: Floats, following: I32, steps: int) -> None:
    start, later = distance(base, expanded), following + steps * HALF_PANEL
    right = start + HALF_PANEL * pack_of(base)
    set_run(run, start, right, distance(base, following), distance(base, later))


@kernel
def _expand_fp8(y: Floats, words: I32, groups: int, steps: int) -> None:
    """A step is a word of four for each column, and a group is followed by a step of scales."""
    for group in range(groups):
        codes, own = words + group * (steps + 1) * PANEL, y + group * 4 * steps * PANEL
        for i in range(0, PANEL, LANES):
            scale = load(as_f32(codes + (steps * PANEL + i)))
            for step in range(steps):
                four = codes + (step * PANEL + i)
                for byte in range(0, 4, 2):
                    first, second = load_fp8(four, byte) * scale, load_fp8(four, byte + 1) * scale
                    place = (4 * step + byte) * PANEL + i * pack_of(y)
                    store_two(own + place, first, second, PANEL)


@kernel
def _finish(op: Linear, sums: F32, first: int, last: int, panel: int) -> None:
    bias = op.bias + panel * PANEL
    for row in range(first, last):
        own = sums + (row - first) * PANEL
        if op.ending == GATE:
            gated = op.activated + (row * op.y_stride + panel * HALF_PANEL)
            for i in range(0, HALF_PANEL, LANES):
                gate = load(own + i) + load(bias + i)
                up = load(own + HALF_PANEL + i) + load(bias + HALF_PANEL + i)
                store(gated + i, _activate(gate, op.activation) * up)
        elif op.ending == ACTIVATE:
            activated = op.activated + (row * op.y_stride + panel * PANEL)
            for i in range(0, PANEL, LANES):
                store(activated + i, _activate(load(own + i) + load(bias + i), op.activation))
        else:
            y = op.y + (row * op.y_stride + panel * PANEL)
            for i in range(0, PANEL, LANES):
                total = load(own + i) + load(bias + i)
                if op.ending == CAP:
                    total = soft_cap(total, op.cap)
                store(y + i, total + load(y + i) if op.ending == ADD else total)


@kernel
def _activate(x: Vector, activation: int) -> Vector:
    if activation == SILU:
        return silu(x)
    if activation == GELU_TANH:
        return gelu_tanh(x)
    return gelu(x) if activation == GELU else quick_gelu(x)
