"""Vectors of fp32 as wide as the target's registers, and arithmetic on them.

Nothing here may be reordered by the compiler, so a result depends on its inputs alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from paceline.kernels.cpu.compiler import FLOAT, INT32, INT64, Value, call, emit, primitive
from paceline.kernels.cpu.target import LANES

FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
LOG2_E = math.log2(math.e)

# Near-minimax polynomials for 2**x on [-0.5, 0.5], exact at 0.
_EXP2_FINE = (1.0, 0.69314700, 0.24022242, 0.05550734, 0.00967151, 0.00132647)  # error 2e-7
_EXP2_COARSE = (1.0, 0.69328293, 0.24221097, 0.05500893)  # error 1e-4
# The normal distribution's tail over exp(-x**2 / 2), by Abramowitz and Stegun's 7.1.26.
_TAIL_SCALE = 0.3275911 / math.sqrt(2)
_TAIL = (0.0, 0.127414796, -0.142248368, 0.7107068705, -0.7265760135, 0.5307027145)


class Vector(Value):
    llvm_type = FLOATS

    def __add__(self, other: Vector) -> Vector:
        return Vector(emit().fadd(self.value, other.value))

    def __sub__(self, other: Vector) -> Vector:
        return Vector(emit().fsub(self.value, other.value))

    def __mul__(self, other: Vector) -> Vector:
        return Vector(emit().fmul(self.value, other.value))

    def __truediv__(self, other: Vector) -> Vector:
        return Vector(emit().fdiv(self.value, other.value))


def like(value: Any, element: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `value` is a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def broadcast(scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return emit().shuffle_vector(emit().insert_element(empty, scalar, INT32(0)), empty, WORDS(None))


def _constant(number: float) -> Vector:
    return Vector(FLOATS([number] * LANES))


@primitive
def splat(number: float) -> Vector:
    return Vector(broadcast(number))


@primitive
def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    return Vector(call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a.value, b.value, c.value))


@primitive
def maximum(a: Vector, b: Vector) -> Vector:
    """`b` where either is NaN."""
    return Vector(emit().select(emit().fcmp_ordered(">", a.value, b.value), a.value, b.value))


@primitive
def magnitude(x: Vector) -> Vector:
    return Vector(call(f"llvm.fabs.v{LANES}f32", FLOATS, x.value))


@primitive
def swap_neighbours(x: Vector) -> Vector:
    return _swap(x, 1)


@primitive
def where_at_least(x: Vector, floor: Vector, then: Vector) -> Vector:
    """`then` where `x >= floor`, and 0 elsewhere."""
    reached = emit().fcmp_ordered(">=", x.value, floor.value)
    return Vector(emit().select(reached, then.value, FLOATS(None)))


@primitive
def where_set(bits: int, then: Vector, otherwise: Vector) -> Vector:
    """Chooses each lane by one of the lowest bits."""
    lanes = emit().bitcast(
        emit().trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES)
    )
    return Vector(emit().select(lanes, then.value, otherwise.value))


@primitive
def lanes_at_least(x: Vector, floor: Vector) -> int:
    """A bit for each lane where `x >= floor`."""
    reached = emit().fcmp_ordered(">=", x.value, floor.value)
    return emit().zext(emit().bitcast(reached, ir.IntType(LANES)), INT64)


@primitive
def lowest_bit(bits: int) -> int:
    return call("llvm.cttz.i64", INT64, bits, ir.IntType(1)(1))


@primitive
def float_of_bits(bits: int) -> float:
    return emit().bitcast(emit().trunc(bits, INT32), FLOAT)


@primitive
def first_lane(x: Vector) -> float:
    return emit().extract_element(x.value, INT32(0))


def _swap(x: Vector, distance: int) -> Vector:
    partners = WORDS([lane ^ distance for lane in range(LANES)])
    return Vector(emit().shuffle_vector(x.value, x.value, partners))


def _fold(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> float:
    distance = LANES
    while distance := distance // 2:
        x = combine(x, _swap(x, distance))
    return first_lane(x)


@primitive
def lane_sum(x: Vector) -> float:
    return _fold(x, Vector.__add__)


@primitive
def lane_max(x: Vector) -> float:
    return _fold(x, maximum)


def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    result = _constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, _constant(coefficient))
    return result


def _exp2(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    x = maximum(_constant(-127), x)
    # Adding this rounds to an integer, and leaves the result's biased exponent in the low bits.
    rounder = _constant(1.5 * 2**23 + 127)
    rounded = x + rounder
    result = _polynomial(x - (rounded - rounder), coefficients)
    power = emit().shl(emit().bitcast(rounded.value, WORDS), WORDS([23] * LANES))
    return result * Vector(emit().bitcast(power, FLOATS))


@primitive
def exp2(x: Vector) -> Vector:
    """2**x for x below 127: exactly 1 at 0, and exactly 0 from -127 down."""
    return _exp2(x, _EXP2_FINE)


def coarse_exp2(x: Vector) -> Vector:
    """`exp2` for a result that is about to be rounded to bf16."""
    return _exp2(x, _EXP2_COARSE)


def _over_sigmoid(x: Vector) -> Vector:
    capped = maximum(_constant(-80), x)  # so that the exponential stays finite
    return _constant(1) + exp2(capped * _constant(-LOG2_E))


@primitive
def sigmoid(x: Vector) -> Vector:
    return _constant(1) / _over_sigmoid(x)


@primitive
def silu(x: Vector) -> Vector:
    return x / _over_sigmoid(x)


@primitive
def gelu_tanh(x: Vector) -> Vector:
    slope = 2 * math.sqrt(2 / math.pi)
    return x / _over_sigmoid(x * multiply_add(x * x, _constant(0.044715 * slope), _constant(slope)))


@primitive
def quick_gelu(x: Vector) -> Vector:
    return x / _over_sigmoid(x * _constant(1.702))


@primitive
def gelu(x: Vector) -> Vector:
    size = magnitude(x)
    t = _constant(1) / multiply_add(size, _constant(_TAIL_SCALE), _constant(1))
    tail = _polynomial(t, _TAIL) * exp2(x * x * _constant(-LOG2_E / 2))
    return maximum(_constant(0), x) - size * tail


@primitive
def soft_cap(x: Vector, cap: float) -> Vector:
    """`cap * tanh(x / cap)`"""
    caps = splat(cap)
    return (caps + caps) / _over_sigmoid(x * (_constant(2) / caps)) - caps
