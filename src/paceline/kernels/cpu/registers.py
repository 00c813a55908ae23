"""What every form of the tile is emitted from: its sums, one step, and its prefetches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from paceline.kernels.cpu.compiler import INT32, INT64, call, emit
from paceline.kernels.cpu.pointer import BF16, F32, BFloatType, Floats, Pointer, prefetch, words
from paceline.kernels.cpu.target import (
    CACHE_LINE,
    FEATURES,
    LANES,
    PANEL,
    TILE_VECTORS,
)
from paceline.kernels.cpu.vector import FLOATS, WORDS, Vector, broadcast, multiply_add

_PAIRS, _DOT = ir.VectorType(BFloatType(), 2 * LANES), "llvm.x86.avx512bf16.dpbf16ps.512"


class Product(NamedTuple):
    """How a vector of weights meets a row's inputs, which are taken a word at a time."""

    terms: int  # words
    unpack: Callable[[Any, int], Any]  # the weights for one of those
    add: Callable[[Any, Any, Any], Any]  # to a total: that word in every lane, times its weights


def each_height(rows: Any, most: int, least: int = 1) -> Iterator[int]:
    for height in range(least, most + 1):
        with emit().if_then(emit().icmp_signed("==", rows, INT64(height))):
            yield height


def each_row(first: Any, stride: Any, height: int) -> list[Any]:
    return [first + emit().mul(stride, INT64(row)) for row in range(height)]


def each_vector(first: Any) -> list[Any]:
    """Of a panel's width in words."""
    return [first + vector * LANES for vector in range(TILE_VECTORS)]


class Sums:
    """A tile's sums: their places in memory, and registers that begin as zeros."""

    def __init__(self, sums: F32, stride: Any, height: int) -> None:
        self.homes: list[list[F32]] = list(map(each_vector, each_row(sums, stride, height)))
        self.totals = [
            [cgutils.alloca_once_value(emit(), FLOATS(None)) for _ in row] for row in self.homes
        ]

    def load(self, condition: Any) -> None:
        with emit().if_then(condition):
            for home, total in self._each():
                emit().store(home.read(FLOATS), total)

    def store(self) -> None:
        for home, total in self._each():
            home.write(emit().load(total))

    def step(self, inputs: Sequence[Pointer], weights: Sequence[Any], product: Product) -> None:
        """Add every row's inputs times every vector of weights."""
        builder = emit()
        for term in range(product.terms):
            columns = [product.unpack(it, term) for it in weights]
            for row, numbers in zip(self.totals, inputs, strict=True):
                word = (numbers + term * 4 // numbers.size).read(INT32)
                number = builder.bitcast(broadcast(word), columns[0].type)
                for total, column in zip(row, columns, strict=True):
                    builder.store(_pin(product.add(builder.load(total), number, column)), total)

    def _each(self) -> Iterator[tuple[F32, Any]]:
        for homes, totals in zip(self.homes, self.totals, strict=True):
            yield from zip(homes, totals, strict=True)


class Prefetcher:
    """For contiguous steps, which `tiles` calls read in turn: each fetches a share of the next."""

    _LINES = max(1, 4 * PANEL // CACHE_LINE)  # a step
    _NEAR_STEPS = 32  # a single tile streams its weights, a tenth faster if it looks no further

    def __init__(self, weights: Pointer, steps: Any, tile: Any, tiles: Any) -> None:
        builder = emit()
        self._stride = builder.udiv(builder.add(tiles, INT64(PANEL // self._LINES - 1)), tiles)
        share = builder.mul(builder.mul(steps, INT64(self._LINES)), self._stride)
        is_single = builder.icmp_signed("==", tiles, INT64(1))
        skipped = builder.select(is_single, INT64(self._NEAR_STEPS), steps)
        self._start = weights + builder.mul(skipped, INT64(PANEL)) + builder.mul(share, tile)

    def fetch(self, step: Any) -> None:
        for line in range(self._LINES):
            turn = emit().add(emit().mul(step, INT64(self._LINES)), INT64(line))
            prefetch(self._start + emit().mul(turn, self._stride))


def float_product(x: Floats, pack: int, read: Callable[[Any], Any]) -> Product:
    """`read` gives a vector of weights: fp32s or, at a `pack` of 2, words of two bf16s."""
    if isinstance(x, BF16):
        return Product(1, lambda it, term: emit().bitcast(read(it), _PAIRS), _add_bf16_pairs)
    if pack == 1:
        return Product(1, lambda it, term: read(it), add_floats)
    return Product(2, lambda it, term: half_of(read(it), term), add_floats)


def half_of(pairs: Any, term: int) -> Any:
    """One bf16 of each word, as fp32."""
    builder, bits = emit(), emit().bitcast(pairs, WORDS)
    high = (
        builder.and_(bits, words(bits, 0xFFFF0000)) if term else builder.shl(bits, words(bits, 16))
    )
    return builder.bitcast(high, FLOATS)


def add_floats(total: Any, number: Any, column: Any) -> Any:
    return multiply_add(*map(Vector, (number, column, total))).value


def _add_bf16_pairs(total: Any, number: Any, column: Any) -> Any:
    return call(_DOT, FLOATS, total, number, column)


def _pin(vector: Any) -> Any:
    """Keep this result in program order. LLVM would load all rows' inputs first, and spill."""
    register = "w" if "neon" in FEATURES else "v"
    signature = ir.FunctionType(FLOATS, [FLOATS])
    return emit().asm(signature, "", f"={register},0,~{{memory}}", [vector], side_effect=True)
