"""The register tile: the one inner loop of linear layers and of both products in attention.

It multiplies up to TILE_ROWS rows by PANEL columns of a packed matrix. A step of it consumes
`pack` inputs. Each sum takes its terms in order, so it does not depend on the other rows.

The matrix need not be contiguous. It is a list of runs, each RUN offsets from `base`: the left
and the right half of the columns, and for each half the memory to prefetch meanwhile.

Weights that are small integers meet inputs of 16 bits, a group of inputs at a time. In each row
of inputs, a group is followed by its scale and its sum. In the matrix it is followed by one more
step, whose words are each a column's fp32 scale with its zero in the lowest byte.
"""

from collections.abc import Iterator, Sequence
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
from paceline.kernels.cpu.pointer import (
    BF16,
    F32,
    I64,
    INT16,
    BFloatType,
    Codes,
    Floats,
    Pointer,
    load,
    prefetch,
    words,
)
from paceline.kernels.cpu.target import (
    CACHE_LINE,
    FEATURES,
    HALF_PANEL,
    LANES,
    PANEL,
    TILE_ROWS,
    TILE_VECTORS,
)
from paceline.kernels.cpu.vector import FLOATS, WORDS, Vector, broadcast, multiply_add

RUN = 4
GROUP_TAIL = 2  # words after a group of inputs
_SHORTS = ir.VectorType(INT16, 2 * LANES)
_PAIRS, _DOT = ir.VectorType(BFloatType(), 2 * LANES), "llvm.x86.avx512bf16.dpbf16ps.512"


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
    builder = emit()
    half_step = HALF_PANEL * base.pack
    lines = max(1, half_step * base.size // CACHE_LINE)  # prefetches a step, for each half
    ahead_stride = builder.udiv(builder.add(tiles, INT64(half_step // lines - 1)), tiles)
    skipped = builder.mul(builder.mul(ahead_stride, INT64(lines)), builder.mul(run_steps, tile))

    for height in _each_height(rows):
        homes, totals = _sums(sums, sums_stride, height)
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


@primitive
@out_of_line
def multiply_groups(
    sums: F32,
    resume: bool,
    x: F32,
    x_stride: int,
    rows: int,
    groups: int,
    steps: int,
    weights: Codes,
    tile: int,
    tiles: int,
) -> None:
    """As `multiply`, over contiguous groups of `steps`. A group's own sums are exact."""
    builder, pairs = emit(), weights.pack // 2
    lines = max(1, PANEL * weights.size // CACHE_LINE)
    ahead_stride = builder.udiv(builder.add(tiles, INT64(PANEL // lines - 1)), tiles)
    group_steps, group_inputs = builder.add(steps, INT64(1)), builder.mul(steps, INT64(pairs))
    all_steps = builder.mul(groups, group_steps)
    share = builder.mul(builder.mul(all_steps, INT64(lines)), builder.mul(ahead_stride, tile))
    ahead = weights + builder.mul(all_steps, INT64(PANEL)) + share

    def columns_at(step: Any) -> list[Pointer]:
        for line in range(lines):
            turn = builder.add(builder.mul(step, INT64(lines)), INT64(line))
            prefetch(ahead + builder.mul(turn, ahead_stride))
        return [weights + builder.mul(step, INT64(PANEL)) + v * LANES for v in range(TILE_VECTORS)]

    for height in _each_height(rows):
        homes, _ = _sums(sums, INT64(PANEL), height)
        with builder.if_then(builder.not_(resume)):
            for home in sum(homes, []):  # noqa: RUF017
                home.write(FLOATS(None))
        with tight_loop(groups) as group:
            (_, totals), first = _sums(sums, INT64(PANEL), height), builder.mul(group, group_steps)
            start = x + builder.mul(group, builder.add(group_inputs, INT64(GROUP_TAIL)))
            inputs = [start + builder.mul(x_stride, INT64(row)) for row in range(height)]
            with tight_loop(steps) as step:
                own = [it + builder.mul(step, INT64(pairs)) for it in inputs]
                _accumulate(totals, own, columns_at(builder.add(first, step)))
            tails = [it + group_inputs for it in inputs]
            _fold(homes, totals, tails, columns_at(builder.add(first, steps)))


def _each_height(rows: Any) -> Iterator[int]:
    for height in range(1, TILE_ROWS + 1):
        with emit().if_then(emit().icmp_signed("==", rows, INT64(height))):
            yield height


def _sums(sums: F32, stride: Any, height: int) -> tuple[list[list[F32]], list[list[Any]]]:
    """Their places in memory, and registers of zeros."""
    builder = emit()
    homes = [
        [sums + builder.mul(stride, INT64(row)) + v * LANES for v in range(TILE_VECTORS)]
        for row in range(height)
    ]
    return homes, [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in row] for row in homes]


def _accumulate(totals: list[list[Any]], inputs: Sequence[Floats], weights: Sequence[Any]) -> None:
    """One step: every row's inputs times every vector of weights."""
    builder, pack = emit(), weights[0].pack
    if isinstance(weights[0], Codes):
        terms, unpack, add_product = pack // 2, _unpack_codes, _add_short_pairs
    elif isinstance(inputs[0], BF16):
        terms, unpack, add_product = 1, lambda weight, term: weight.read(_PAIRS), _add_bf16_pairs
    else:
        terms, unpack, add_product = pack, _unpack_floats, _add_floats
    for term in range(terms):
        columns = [unpack(it, term) for it in weights]
        for row, numbers in zip(totals, inputs, strict=True):
            number = builder.bitcast(broadcast((numbers + term).read(INT32)), columns[0].type)
            for total, column in zip(row, columns, strict=True):
                builder.store(_pin(add_product(builder.load(total), number, column)), total)


def _add_floats(total: Any, number: Any, column: Any) -> Any:
    return multiply_add(*map(Vector, (number, column, total))).value


def _add_bf16_pairs(total: Any, number: Any, column: Any) -> Any:
    return call(_DOT, FLOATS, total, number, column)


def _add_short_pairs(total: Any, number: Any, column: Any) -> Any:
    """The total's bits are integers. Where the processor has VNNI, LLVM fuses the two steps."""
    builder = emit()
    if LANES == 16 and "avx512bw" in FEATURES:
        sums = call("llvm.x86.avx512.pmaddw.d.512", WORDS, number, column)
    elif LANES == 8:
        sums = call("llvm.x86.avx2.pmadd.wd", WORDS, number, column)
    else:
        wide = ir.VectorType(INT32, 2 * LANES)
        each = builder.mul(builder.sext(number, wide), builder.sext(column, wide))
        halves = (WORDS(list(range(side, 2 * LANES, 2))) for side in (0, 1))
        sums = builder.add(*(builder.shuffle_vector(each, each, it) for it in halves))
    return builder.bitcast(builder.add(builder.bitcast(total, WORDS), sums), FLOATS)


def _fold(
    homes: list[list[F32]], totals: list[list[Any]], tails: list[F32], heads: list[Pointer]
) -> None:
    """Add a group's sums, without its zeros and times both scales."""
    builder = emit()
    for v, head in enumerate(heads):
        bits = head.read(WORDS)
        zero = builder.sitofp(builder.neg(builder.and_(bits, words(bits, 0xFF))), FLOATS)
        scale = Vector(builder.bitcast(builder.and_(bits, words(bits, 0xFFFFFF00)), FLOATS))
        for home, total, tail in zip(homes, totals, tails, strict=True):
            exact = builder.sitofp(builder.bitcast(builder.load(total[v]), WORDS), FLOATS)
            centred = Vector(_add_floats(exact, zero, broadcast(tail[1])))
            factor = scale * Vector(broadcast(tail[0]))
            home[v].write(multiply_add(centred, factor, load(home[v])).value)


def _pin(vector: Any) -> Any:
    """Keep this result in program order. LLVM would load all rows' inputs first, and spill."""
    register = "w" if "neon" in FEATURES else "v"
    signature = ir.FunctionType(FLOATS, [FLOATS])
    return emit().asm(signature, "", f"={register},0,~{{memory}}", [vector], side_effect=True)


def _unpack_codes(weight: Any, term: int) -> Any:
    bits = 32 // weight.pack
    shifted = emit().lshr(weight.read(_SHORTS), _SHORTS(bits * term))
    return emit().and_(shifted, _SHORTS((1 << bits) - 1))


def _unpack_floats(weight: Any, term: int) -> Any:
    if weight.pack == 1:
        return load(weight).value
    pairs = weight.read(WORDS)
    high = (
        emit().and_(pairs, words(pairs, 0xFFFF0000))
        if term
        else emit().shl(pairs, words(pairs, 16))
    )
    return emit().bitcast(high, FLOATS)
