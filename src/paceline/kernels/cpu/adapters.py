"""Low-rank adapters. Each row has its own, and neighbours with the same one share a tile."""

from typing import NamedTuple

from paceline.kernels.cpu.compiler import kernel
from paceline.kernels.cpu.pointer import F32, I32, I64, load, pack_of, store
from paceline.kernels.cpu.record import Operand, Stored
from paceline.kernels.cpu.target import LANES, PANEL
from paceline.kernels.cpu.tile import count_parts, multiply, set_panel_run

DELTA = 3  # its rank, and where its two matrices are. An adapter that has none here has rank 0


class Adapt(NamedTuple):
    slots: I32  # each row's
    deltas: I64  # by slot
    origin: Stored  # from which their places count
    x: Operand
    x_stride: int
    steps: int
    low: Operand  # each row's inputs in its adapter's few dimensions
    low_stride: int


@kernel
def narrow(op: Adapt, first: int, last: int, sums: F32, run: I64) -> None:
    """Fill `low`, for no more rows than a tile has."""
    pack, top = pack_of(op.origin), first
    while top < last:
        bottom, delta = _end_of_run(op.slots, top, last), op.deltas + op.slots[top] * DELTA
        for panel in range(count_parts(delta[0], PANEL)):
            set_panel_run(run, delta[1] + panel * op.steps * PANEL * pack, op.steps, pack)
            multiply(
                sums, PANEL, False,
                op.x + top * op.x_stride, op.x_stride, bottom - top, op.steps,
                op.origin, run, op.steps, PANEL * pack, 0, 1,
            )  # fmt: skip
            for row in range(top, bottom):
                low = op.low + (row * op.low_stride + panel * PANEL)
                for i in range(0, PANEL, LANES):
                    store(low + i, load(sums + ((row - top) * PANEL + i)))
        top = bottom


@kernel
def add_deltas(op: Adapt, first: int, last: int, panel: int, sums: F32, run: I64) -> None:
    """To one tile's sums."""
    pack, top = pack_of(op.origin), first
    while top < last:
        bottom, delta = _end_of_run(op.slots, top, last), op.deltas + op.slots[top] * DELTA
        steps = count_parts(delta[0], pack)
        if steps > 0:
            set_panel_run(run, delta[2] + panel * steps * PANEL * pack, steps, pack)
            multiply(
                sums + (top - first) * PANEL, PANEL, True,
                op.low + top * op.low_stride, op.low_stride, bottom - top, steps,
                op.origin, run, steps, PANEL * pack, 0, 1,
            )  # fmt: skip
        top = bottom


@kernel
def _end_of_run(slots: I32, first: int, last: int) -> int:
    for row in range(first + 1, last):
        if slots[row] != slots[first]:
            return row
    return last
