"""bf16 weights in about 12 bits, with no loss: one user's speed is that of reading them.

Nearly all of a panel's exponents lie among 16 neighbours. Less the lowest of those, a weight has
four bits to spare after its sign, so three steps have room for a fourth. A quad of steps with any
other exponent in it is kept whole. Sums are the same bits as from plain weights.

A panel is a word with that lowest exponent in it, a byte for each quad with its number of steps,
and from the next cache line on the quads.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from paceline.kernels.cpu.compiler import (
    INT64,
    call,
    emit,
    entry_point,
    kernel,
    out_of_line,
    primitive,
    tight_loop,
)
from paceline.kernels.cpu.pointer import F32, I8, I32, I64, INT16, Floats, as_i8
from paceline.kernels.cpu.registers import (
    Prefetcher,
    Sums,
    each_height,
    each_row,
    each_vector,
    float_product,
)
from paceline.kernels.cpu.target import CACHE_LINE, LANES, PANEL, SLIM_TILE_ROWS
from paceline.kernels.cpu.tile import count_parts
from paceline.kernels.cpu.vector import broadcast

QUAD, SLIM_QUAD = 4, 3  # steps
QUAD_INPUTS = 2 * QUAD
EXPONENTS = 256
_WINDOW, _MANTISSA = 16, 7
_KEPT, _SPARE = 0x87FF, 0x7800
_SHORTS = ir.VectorType(INT16, 2 * LANES)


@entry_point
def slim_panels(y: I32, starts: I64, x: I32, panels: int, quads: int, spare: I32) -> None:
    """Each goes to `y + starts[panel]`, and sets the next start. `spare` is EXPONENTS + quads."""
    votes, ranges = spare, spare + EXPONENTS
    for panel in range(panels):
        source, head = x + panel * quads * QUAD * PANEL, y + starts[panel]
        for base in range(EXPONENTS):
            votes[base] = 0
        for quad in range(quads):
            ranges[quad] = _exponent_range(source + quad * QUAD * PANEL)
            least, most = _fitting_bases(ranges[quad])
            for base in range(least, most + 1):
                votes[base] += 1
        best = 0
        for base in range(EXPONENTS):
            best = base if votes[base] > votes[best] else best
        head[0], sizes, at = best, sizes_of(head), _head_words(quads)
        for quad in range(quads):
            least, most = _fitting_bases(ranges[quad])
            sizes[quad] = SLIM_QUAD if least <= best <= most else QUAD
            _write_quad(head + at, source + quad * QUAD * PANEL, sizes[quad], best)
            at += sizes[quad] * PANEL
        starts[panel + 1] = starts[panel] + at


@kernel
def _fitting_bases(exponents: int) -> tuple[int, int]:
    return max(0, exponents // EXPONENTS + 1 - _WINDOW), exponents % EXPONENTS


@kernel
def _head_words(quads: int) -> int:
    return count_parts(4 + quads, CACHE_LINE) * CACHE_LINE // 4


@kernel
def sizes_of(panel: I32) -> I8:
    return as_i8(panel + 1)


@kernel
def first_quad(panel: I32, quads: int) -> I32:
    return panel + _head_words(quads)


@kernel
def count_steps(sizes: I8, quads: int) -> int:
    steps = 0
    for quad in range(quads):
        steps += sizes[quad]
    return steps


@primitive
@out_of_line
def multiply_slim(
    sums: F32,
    resume: bool,
    x: Floats,
    x_stride: int,
    rows: int,
    quads: int,
    steps: int,
    weights: I32,
    sizes: I8,
    base: int,
    plain: I32,
    keeps: bool,
    tiles: int,
) -> None:
    """As the first of `tiles` calls of `multiply`, over contiguous quads that take up `steps`.

    If it `keeps` them, it leaves the weights in `plain` for the others. It may have no rows.
    """
    builder, product = emit(), float_product(x, 2, lambda pairs: pairs)
    ahead, offset = Prefetcher(weights, steps, INT64(0), tiles), _offset(base)
    plain_stride = builder.select(keeps, INT64(PANEL), INT64(0))

    def emit_height(height: int) -> None:
        own, place = Sums(sums, INT64(PANEL), height), cgutils.alloca_once_value(builder, INT64(0))

        def add(step: Any, columns: list[Any]) -> None:
            for copy, pairs in zip(
                each_vector(plain + builder.mul(step, plain_stride)), columns, strict=True
            ):
                copy.write(pairs)
            own.step(each_row(x + builder.mul(step, INT64(2)), x_stride, height), columns, product)

        own.load(resume)
        with tight_loop(quads) as quad:
            at, first, size = builder.load(place), builder.mul(quad, INT64(QUAD)), sizes[quad]
            builder.store(builder.add(at, size), place)
            vectors = each_vector(weights + builder.mul(at, INT64(PANEL)))
            is_slim = builder.icmp_signed("==", size, INT64(SLIM_QUAD))
            with builder.if_else(is_slim, likely=True) as (slim, whole):
                with slim:
                    for step in range(QUAD):
                        if step < SLIM_QUAD:
                            ahead.fetch(builder.add(at, INT64(step)))
                        columns = [builder.add(_decode(it, step), offset) for it in vectors]
                        add(builder.add(first, INT64(step)), columns)
                with whole, tight_loop(INT64(QUAD)) as turn:
                    ahead.fetch(builder.add(at, turn))
                    start = builder.mul(turn, INT64(PANEL))
                    add(builder.add(first, turn), [(it + start).read(_SHORTS) for it in vectors])
        own.store()

    for height in each_height(rows, SLIM_TILE_ROWS, 0):
        emit_height(height)


def _decode(quad: I32, step: int) -> Any:
    builder = emit()
    if step < SLIM_QUAD:
        return _masked((quad + step * PANEL).read(_SHORTS), _KEPT)
    low, middle, high = ((quad + it * PANEL).read(_SHORTS) for it in range(SLIM_QUAD))
    low = _masked(builder.lshr(low, _SHORTS(11)), 0x000F)
    middle = _masked(builder.lshr(middle, _SHORTS(7)), 0x00F0)
    high = _masked(builder.ashr(builder.add(high, high), _SHORTS(4)), 0x8700)
    return builder.or_(builder.or_(low, middle), high)


@primitive
def _write_quad(y: I32, x: I32, size: int, base: int) -> None:
    builder, offset = emit(), _offset(base)
    for source, destination in zip(each_vector(x), each_vector(y), strict=True):
        steps = [(source + step * PANEL).read(_SHORTS) for step in range(QUAD)]
        with builder.if_else(builder.icmp_signed("==", size, INT64(QUAD))) as (whole, slim):
            with whole:
                for step, pairs in enumerate(steps):
                    (destination + step * PANEL).write(pairs)
            with slim:
                *hosts, last = (builder.sub(it, offset) for it in steps)
                sign = builder.lshr(_masked(last, 0x8000), _SHORTS(1))
                parts = [builder.shl(last, _SHORTS(it)) for it in (11, 7, 3)]
                parts[-1] = builder.or_(parts[-1], sign)
                for step, (host, part) in enumerate(zip(hosts, parts, strict=True)):
                    (destination + step * PANEL).write(builder.or_(host, _masked(part, _SPARE)))


@primitive
def _exponent_range(quad: I32) -> int:
    """The highest times EXPONENTS, plus the lowest."""
    builder, whole = emit(), ir.VectorType(INT16, QUAD_INPUTS * PANEL)
    magnitudes = builder.and_(quad.read(whole), whole(0x7FFF))
    highest, lowest = (
        builder.lshr(
            call(f"llvm.vector.reduce.{it}.v{whole.count}i16", INT16, magnitudes), INT16(_MANTISSA)
        )
        for it in ("umax", "umin")
    )
    return builder.zext(builder.add(builder.mul(highest, INT16(EXPONENTS)), lowest), INT64)


def _offset(base: Any) -> Any:
    """That exponent in its place, in both halves of every word."""
    word = emit().trunc(emit().mul(base, INT64(0x10001 << _MANTISSA)), I32.element)
    return emit().bitcast(broadcast(word), _SHORTS)


def _masked(shorts: Any, mask: int) -> Any:
    return emit().and_(shorts, _SHORTS(mask))
