"""Linear layers over weights packed as [panel][step][PANEL columns][pack]."""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I64, load, pack_of, store
from paceline.kernels.cpu.record import Operand, Stored
from paceline.kernels.cpu.target import HALF_PANEL, LANES, PANEL, TILE_ROWS
from paceline.kernels.cpu.tile import count_parts, even_share, multiply, set_run
from paceline.kernels.cpu.vector import Vector, gelu, gelu_tanh, quick_gelu, silu, soft_cap

ROWS_PER_TASK = 192  # their inputs stay in the second-level cache from one panel to the next
_CHUNK_STEPS = 512  # as do this many steps of a panel, from one tile to the next
# Two tiles wait on memory, and are a tenth faster if they take turns in the first-level cache.
_TWO_TILE_CHUNK_STEPS = 64

WRITE, ADD, CAP, ACTIVATE, GATE = range(5)
SILU, GELU_TANH, GELU, QUICK_GELU = range(4)


class Linear(NamedTuple):
    """A gated panel is HALF_PANEL columns of the gate, then the same columns of the other."""

    x: Operand
    x_stride: int
    weights: Stored
    steps: int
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
    op: Linear, first: int, last: int, panel: int, skipped: int, sums: F32, run: I64
) -> None:
    """The weights are `skipped` elements after the operation's own."""
    rows, pack = last - first, pack_of(op.weights)
    tiles, inputs = count_parts(rows, TILE_ROWS), op.x + panel // op.head_panels * op.head_inputs
    chunks = count_parts(op.steps, _TWO_TILE_CHUNK_STEPS if tiles == 2 else _CHUNK_STEPS)
    for chunk in range(chunks):
        begin, end = even_share(op.steps, chunks, chunk)
        steps = end - begin
        start, size = skipped + (panel * op.steps + begin) * PANEL * pack, steps * PANEL * pack
        # What follows in memory is usually what this thread needs next.
        set_run(run, start, start + HALF_PANEL * pack, start + size, start + size + size // 2)
        for tile in range(tiles):
            top, bottom = even_share(rows, tiles, tile)
            x = inputs + ((first + top) * op.x_stride + begin * pack)
            multiply(
                sums + top * PANEL, PANEL, chunk > 0,
                x, op.x_stride, bottom - top, steps,
                op.weights, run, steps, PANEL * pack, tile, tiles,
            )  # fmt: skip
            if chunk == chunks - 1:
                _finish(op, sums + top * PANEL, first + top, first + bottom, panel)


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
