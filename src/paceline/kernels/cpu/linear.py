"""Linear layers over weights packed as [panel][step][PANEL columns][pack].

Quantized weights have the same order, with a word of codes for a pack and a step more for each
group. Integers go through the tile as they are. FP8 is first expanded, a group at a time.
"""

from typing import NamedTuple

from paceline.kernels.cpu.adapters import Adapt, add_deltas
from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import (
    F32,
    I64,
    Floats,
    Nibbles,
    Octets,
    load,
    load_fp8,
    pack_of,
    prefetch,
    store,
    store_two,
)
from paceline.kernels.cpu.record import Operand, Stored, read
from paceline.kernels.cpu.target import HALF_PANEL, LANES, PANEL, TILE_ROWS
from paceline.kernels.cpu.tile import (
    GROUP_TAIL,
    RUN,
    count_parts,
    even_share,
    multiply,
    multiply_groups,
    set_panel_run,
    set_run,
)
from paceline.kernels.cpu.vector import Vector, gelu, gelu_tanh, quick_gelu, silu, soft_cap

MAX_GROUP = 128  # inputs
ROWS_PER_TASK = 192  # their inputs stay in the second-level cache from one panel to the next
_CHUNK_STEPS = 512  # as do this many steps of a panel, from one tile to the next
# Two tiles wait on memory, and are a tenth faster if they take turns in the first-level cache.
_TWO_TILE_CHUNK_STEPS = 64

PLAIN, INT4, INT8, FP8 = range(4)
WRITE, ADD, CAP, ACTIVATE, GATE = range(5)
SILU, GELU_TANH, GELU, QUICK_GELU = range(4)


class Linear(NamedTuple):
    """A gated panel is HALF_PANEL columns of the gate, then the same columns of the other."""

    x: Operand
    x_stride: int
    weights: Stored
    steps: int  # of a panel or, if it has groups, of a group's codes
    coding: int
    groups: int
    nibbles: Nibbles  # these three are the weights again
    octets: Octets
    scales: F32
    shorts: F32  # the inputs, for weights that are integers
    shorts_stride: int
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
    rows, pack = last - first, pack_of(op.weights)
    tiles, inputs = count_parts(rows, TILE_ROWS), op.x + panel // op.head_panels * op.head_inputs
    if op.coding == PLAIN:
        units, most = op.steps, _TWO_TILE_CHUNK_STEPS if tiles == 2 else _CHUNK_STEPS
    else:
        units, most = op.groups, 1 if op.coding == FP8 else _CHUNK_STEPS // op.steps
    chunks = count_parts(units, most)
    for chunk in range(chunks):
        begin, end = even_share(units, chunks, chunk)
        word = (panel * op.groups + begin) * (op.steps + 1) * PANEL
        if op.coding == PLAIN:
            set_panel_run(run, (panel * op.steps + begin) * PANEL * pack, end - begin, pack)
        elif op.coding == FP8:
            _expand(expanded, op.octets + word, op.scales + (word + op.steps * PANEL), op.steps)
            set_run(run, 0, HALF_PANEL * pack_of(expanded), 0, 0)
        for tile in range(tiles):
            top, bottom = even_share(rows, tiles, tile)
            own, height, x = sums + top * PANEL, bottom - top, inputs + (first + top) * op.x_stride
            shorts = op.shorts + (first + top) * op.shorts_stride
            if op.coding == PLAIN:
                multiply(
                    own, PANEL, chunk > 0,
                    x + begin * pack, op.x_stride, height, end - begin,
                    op.weights, run, end - begin, PANEL * pack, tile, tiles,
                )  # fmt: skip
            elif op.coding == FP8:
                steps = 4 * op.steps // pack_of(expanded)
                multiply(
                    own, PANEL, chunk > 0,
                    x + begin * 4 * op.steps, op.x_stride, height, steps,
                    expanded, run, steps, PANEL * pack_of(expanded), tile, tiles,
                )  # fmt: skip
            elif op.coding == INT4:
                multiply_groups(
                    own, chunk > 0,
                    shorts + begin * (4 * op.steps + GROUP_TAIL), op.shorts_stride, height,
                    end - begin, op.steps, op.nibbles + word, tile, tiles,
                )  # fmt: skip
            else:
                multiply_groups(
                    own, chunk > 0,
                    shorts + begin * (2 * op.steps + GROUP_TAIL), op.shorts_stride, height,
                    end - begin, op.steps, op.octets + word, tile, tiles,
                )  # fmt: skip
            if chunk == chunks - 1:
                if op.adapted_rows[0]:
                    adaptation = read(Adapt, op.adaptation, op.weights)
                    add_deltas(adaptation, first + top, first + bottom, panel, own, run + RUN)
                _finish(op, own, first + top, first + bottom, panel)


@kernel
def _expand(y: Floats, codes: Octets, scales: F32, steps: int) -> None:
    for step in range(steps):
        for i in range(0, PANEL, LANES):
            words, scale = codes + (step * PANEL + i), load(scales + i)
            prefetch(words + (steps + 1) * PANEL)
            for byte in range(0, 4, 2):
                first, second = load_fp8(words, byte) * scale, load_fp8(words, byte + 1) * scale
                store_two(y + ((4 * step + byte) * PANEL + i * pack_of(y)), first, second, PANEL)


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
