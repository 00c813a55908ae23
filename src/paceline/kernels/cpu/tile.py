"""The register tile: the one inner loop of linear layers and of both products in attention.

It multiplies up to TILE_ROWS rows by PANEL columns of a packed matrix. A step of it consumes
`pack` inputs. Each sum takes its terms in order, so it does not depend on the other rows.

The matrix need not be contiguous. It is a list of runs, each RUN offsets from `base`: the left
and the right half of the columns, and for each half the memory to prefetch meanwhile.
"""

from typing import Any

from numba.core import cgutils

from paceline.kernels.cpu.compiler import INT64, emit, kernel, out_of_line, primitive, tight_loop
from paceline.kernels.cpu.pointer import F32, I64, Floats, load, prefetch
from paceline.kernels.cpu.registers import Sums, each_height, each_row, float_product
from paceline.kernels.cpu.target import CACHE_LINE, HALF_PANEL, LANES, PANEL, TILE_ROWS
from paceline.kernels.cpu.vector import WORDS

RUN = 4


@kernel
def set_run(run: I64, left: int, right: int, left_ahead: int, right_ahead: int) -> None:
    run[0], run[1], run[2], run[3] = left, right, left_ahead, right_ahead


@kernel
def set_panel_run(run: I64, start: int, steps: int, pack: int) -> None:
    """For contiguous steps. What follows them in memory is usually what this thread needs next."""
    size = steps * PANEL * pack
    set_run(run, start, start + HALF_PANEL * pack, start + size, start + size + size // 2)


@kernel
def even_share(total: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` ranges that differ in length by at most one."""
    return total * index // parts, total * (index + 1) // parts


@kernel
def count_parts(total: int, most: int) -> int:
    return (total + most - 1) // most


@primitive
@out_of_line  # so that it has every register to itself
def multiply(
    sums: F32,
    sums_stride: int,
    resume: bool,
    x: Floats,
    x_stride: int,
    rows: int,
    steps: int,
    base: Floats,
    runs: I64,
    run_steps: int,
    step_stride: int,
    tile: int,
    tiles: int,
) -> None:
    """Compute `sums[:rows, :PANEL]`, on top of what they hold if `resume`.

    `tiles` calls read the same runs in turn, and each prefetches its share of what is ahead.
    """
    builder, product = emit(), float_product(x, base.pack, _read)
    half_step = HALF_PANEL * base.pack
    lines = max(1, half_step * base.size // CACHE_LINE)  # prefetches a step, for each half
    ahead_stride = builder.udiv(builder.add(tiles, INT64(half_step // lines - 1)), tiles)
    skipped = builder.mul(builder.mul(ahead_stride, INT64(lines)), builder.mul(run_steps, tile))

    for height in each_height(rows, TILE_ROWS):
        own = Sums(sums, sums_stride, height)
        own.load(resume)
        with cgutils.for_range_slice(builder, INT64(0), steps, run_steps) as (done, index):
            run = runs + builder.mul(index, INT64(RUN))
            left = builder.sub(steps, done)
            length = builder.select(builder.icmp_signed("<", left, run_steps), left, run_steps)
            halves, aheads = (
                [base + run[0], base + run[1]],
                [base + skipped + run[i] for i in (2, 3)],
            )
            with tight_loop(length) as step:
                for line in range(lines):
                    turn = builder.add(builder.mul(step, INT64(lines)), INT64(line))
                    for ahead in aheads:
                        prefetch(ahead + builder.mul(turn, ahead_stride))
                inputs = x + builder.mul(builder.add(done, step), INT64(base.pack))
                weights = [
                    half + builder.mul(step, step_stride) + offset
                    for half in halves
                    for offset in range(0, half_step, LANES * base.pack)
                ]
                own.step(each_row(inputs, x_stride, height), weights, product)
        own.store()


def _read(weights: Floats) -> Any:
    return load(weights).value if weights.pack == 1 else weights.read(WORDS)
