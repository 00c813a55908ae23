"""The register tile: the one inner loop of linear layers and of both products in attention.

It multiplies up to TILE_ROWS rows by PANEL columns of a packed matrix. A step of it consumes
`pack` inputs. Each sum takes its terms in order, so it does not depend on the other rows.

The matrix need not be contiguous. It is a list of runs, each RUN offsets from `base`: the left
and the right half of the columns, and for each half the memory to prefetch meanwhile.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from paceline.kernels.cpu.compiler import (
    INT32,
    INT64,
    call,
    emit,
    kernel,
    out_of_line,
    primitive,
    tight_loop,
)
from paceline.kernels.cpu.pointer import BF16, F32, I64, BFloatType, Floats, load, prefetch, words
from paceline.kernels.cpu.target import (
    CACHE_LINE,
    FEATURES,
    HALF_PANEL,
    LANES,
    TILE_ROWS,
    TILE_VECTORS,
)
from paceline.kernels.cpu.vector import FLOATS, WORDS, Vector, broadcast, multiply_add

RUN = 4
_PAIRS, _DOT = ir.VectorType(BFloatType(), 2 * LANES), "llvm.x86.avx512bf16.dpbf16ps.512"


@kernel
def set_run(run: I64, left: int, right: int, left_ahead: int, right_ahead: int) -> None:
    run[0], run[1], run[2], run[3] = left, right, left_ahead, right_ahead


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
    builder = emit()
    half_step = HALF_PANEL * base.pack
    lines = max(1, half_step * base.size // CACHE_LINE)  # prefetches a step, for each half
    ahead_stride = builder.udiv(builder.add(tiles, INT64(half_step // lines - 1)), tiles)
    skipped = builder.mul(builder.mul(ahead_stride, INT64(lines)), builder.mul(run_steps, tile))

    def emit_tile(height: int) -> None:
        homes = [
            [sums + builder.mul(sums_stride, INT64(row)) + v * LANES for v in range(TILE_VECTORS)]
            for row in range(height)
        ]
        totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in row] for row in homes]
        pairs = list(zip(sum(homes, []), sum(totals, []), strict=True))  # noqa: RUF017
        with builder.if_then(resume):
            for home, total in pairs:
                builder.store(load(home).value, total)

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
                _accumulate(
                    totals,
                    [inputs + builder.mul(x_stride, INT64(row)) for row in range(height)],
                    [
                        half + builder.mul(step, step_stride) + offset
                        for half in halves
                        for offset in range(0, half_step, LANES * base.pack)
                    ],
                )

        for home, total in pairs:
            home.write(builder.load(total))

    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, INT64(height))):
            emit_tile(height)


def _accumulate(totals: list[list[Any]], inputs: list[Floats], weights: list[Floats]) -> None:
    """One step: every row's inputs times every vector of weights."""
    builder, in_pairs = emit(), isinstance(inputs[0], BF16)
    for term in range(1 if in_pairs else weights[0].pack):
        columns = [it.read(_PAIRS) if in_pairs else _unpack(it, term).value for it in weights]
        for row, numbers in zip(totals, inputs, strict=True):
            if in_pairs:
                number = builder.bitcast(broadcast(numbers.read(INT32)), _PAIRS)
            else:
                number = broadcast(numbers[term])
            for total, column in zip(row, columns, strict=True):
                if in_pairs:
                    result = call(_DOT, FLOATS, builder.load(total), number, column)
                else:
                    result = multiply_add(*map(Vector, (number, column, builder.load(total)))).value
                builder.store(_pin(result), total)


def _pin(vector: Any) -> Any:
    """Keep this result in program order. LLVM would load all rows' inputs first, and spill."""
    register = "w" if "neon" in FEATURES else "v"
    signature = ir.FunctionType(FLOATS, [FLOATS])
    return emit().asm(signature, "", f"={register},0,~{{memory}}", [vector], side_effect=True)


def _unpack(weight: Floats, term: int) -> Vector:
    if weight.pack == 1:
        return load(weight)
    pairs = weight.read(WORDS)
    high = (
        emit().and_(pairs, words(pairs, 0xFFFF0000))
        if term
        else emit().shl(pairs, words(pairs, 16))
    )
    return Vector(emit().bitcast(high, FLOATS))
