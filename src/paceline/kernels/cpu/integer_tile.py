"""The tile for weights of 4 or 8 bits, which meet inputs of 16 or 8 bits a group at a time.

In each row of inputs, a group is followed by its scale and its sum. In the matrix, a step is a word
of codes for each column, and a group is followed by one more step, whose words are each a column's
fp32 scale with its zero in the lowest byte.

A word of codes is cut into lanes as wide as an input. The lowest bits of each lane are for the
first word of inputs, and so on.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from paceline.kernels.cpu.compiler import (
    INT32,
    INT64,
    call,
    emit,
    out_of_line,
    primitive,
    tight_loop,
)
from paceline.kernels.cpu.pointer import BYTE, F32, I32, INT16, load, words
from paceline.kernels.cpu.registers import (
    Prefetcher,
    Product,
    Sums,
    add_floats,
    each_height,
    each_row,
    each_vector,
)
from paceline.kernels.cpu.target import FEATURES, INTEGER_TILE_ROWS, LANES, PANEL
from paceline.kernels.cpu.vector import FLOATS, WORDS, Vector, broadcast, multiply_add

GROUP_TAIL = 2  # words after a group of inputs
_SHORTS, _BYTES = ir.VectorType(INT16, 2 * LANES), ir.VectorType(BYTE, 4 * LANES)
_HAS_VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in FEATURES
_PAIR_SUMS = (
    ["llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512"]
    if "avx512bw" in FEATURES
    else ["llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw"]
    if LANES == 8
    else None
)


@primitive
@out_of_line
def multiply_groups(
    sums: F32,
    resume: bool,
    x: F32,
    x_stride: int,
    input_bits: int,
    rows: int,
    groups: int,
    steps: int,
    weights: I32,
    bits: int,
    tile: int,
    tiles: int,
) -> None:
    """As `multiply`, over contiguous groups of `steps`. A group's own sums are exact."""
    builder = emit()
    group_steps = builder.add(steps, INT64(1))
    ahead = Prefetcher(weights, builder.mul(groups, group_steps), tile, tiles)

    def columns_at(step: Any) -> list[I32]:
        ahead.fetch(step)
        return each_vector(weights + builder.mul(step, INT64(PANEL)))

    def emit_form(product: Product, to_words: Callable[[Any], Any], height: int) -> None:
        group_inputs = builder.mul(steps, INT64(product.terms))
        with builder.if_then(builder.not_(resume)):
            Sums(sums, INT64(PANEL), height).store()
        with tight_loop(groups) as group:
            own, first = Sums(sums, INT64(PANEL), height), builder.mul(group, group_steps)
            start = x + builder.mul(group, builder.add(group_inputs, INT64(GROUP_TAIL)))
            inputs = each_row(start, x_stride, height)
            with tight_loop(steps) as step:
                numbers = [it + builder.mul(step, INT64(product.terms)) for it in inputs]
                own.step(numbers, columns_at(builder.add(first, step)), product)
            tails = [it + group_inputs for it in inputs]
            _fold(own, to_words, tails, columns_at(builder.add(first, steps)))

    for form in itertools.product((4, 8), (8, 16)):
        given = (
            builder.icmp_signed("==", a, INT64(b))
            for a, b in zip((bits, input_bits), form, strict=True)
        )
        with builder.if_then(builder.and_(*given)):
            for height in each_height(rows, INTEGER_TILE_ROWS):
                emit_form(*_product(*form), height)


def _product(bits: int, input_bits: int) -> tuple[Product, Callable[[Any], Any]]:
    """And what turns a group's total, whose bits are integers, into one of 32 bits a column."""
    lanes = _BYTES if input_bits == 8 else _SHORTS
    # Such sums fit 16 bits for a whole group of 64, since no two inputs add up to more than 128.
    stays_short = (bits, input_bits) == (4, 8) and not _HAS_VNNI

    def unpack(weights: I32, term: int) -> Any:
        shifted = emit().lshr(weights.read(_SHORTS), _SHORTS(bits * term))
        return emit().and_(emit().bitcast(shifted, lanes), lanes((1 << bits) - 1))

    def add(total: Any, number: Any, column: Any) -> Any:
        builder = emit()
        if input_bits == 8 and _HAS_VNNI:
            operands = (builder.bitcast(it, WORDS) for it in (total, column, number))
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            return builder.bitcast(call(name, WORDS, *operands), FLOATS)
        sums = _pair_sums(column, number)  # with VNNI, LLVM fuses this and the addition
        sums = sums if stays_short else _to_words(sums)
        return builder.bitcast(builder.add(builder.bitcast(total, sums.type), sums), FLOATS)

    def to_words(total: Any) -> Any:
        return _to_words(emit().bitcast(total, _SHORTS if stays_short else WORDS))

    return Product(input_bits // bits, unpack, add), to_words


def _to_words(sums: Any) -> Any:
    return sums if sums.type == WORDS else _pair_sums(sums, _SHORTS(1))


def _pair_sums(left: Any, right: Any) -> Any:
    """Neighbouring products added up, at twice the width. Bytes on the left have no sign."""
    builder, is_bytes = emit(), left.type == _BYTES
    result = _SHORTS if is_bytes else WORDS
    if _PAIR_SUMS:
        return call(_PAIR_SUMS[is_bytes], result, left, right)
    wide = ir.VectorType(result.element, 2 * result.count)
    each = builder.mul(
        (builder.zext if is_bytes else builder.sext)(left, wide), builder.sext(right, wide)
    )
    halves = (
        ir.VectorType(INT32, result.count)(list(range(side, wide.count, 2))) for side in (0, 1)
    )
    return builder.add(*(builder.shuffle_vector(each, each, it) for it in halves))


def _fold(sums: Sums, to_words: Callable[[Any], Any], tails: list[F32], heads: list[I32]) -> None:
    """Add a group's sums, without its zeros and times both scales."""
    builder = emit()
    for v, head in enumerate(heads):
        bits = head.read(WORDS)
        zero = builder.sitofp(builder.neg(builder.and_(bits, words(bits, 0xFF))), FLOATS)
        scale = Vector(builder.bitcast(builder.and_(bits, words(bits, 0xFFFFFF00)), FLOATS))
        for home, total, tail in zip(sums.homes, sums.totals, tails, strict=True):
            exact = builder.sitofp(to_words(builder.load(total[v])), FLOATS)
            centred = Vector(add_floats(exact, zero, broadcast(tail[1])))
            factor = scale * Vector(broadcast(tail[0]))
            home[v].write(multiply_add(centred, factor, load(home[v])).value)
