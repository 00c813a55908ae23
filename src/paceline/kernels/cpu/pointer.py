"""Typed pointers. Whatever a float's width in memory, kernels see it as fp32."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from llvmlite import ir

from paceline.kernels.cpu.compiler import FLOAT, INT32, INT64, Value, call, emit, primitive
from paceline.kernels.cpu.target import BF16_DOT, FEATURES, LANES
from paceline.kernels.cpu.vector import WORDS, Vector, broadcast, like

BYTE, INT16 = ir.IntType(8), ir.IntType(16)


class BFloatType(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


def words(value: Any, number: int) -> Any:
    """The 32-bit `number`, in the shape of `value`."""
    shape = like(value, INT32)
    return shape([number] * shape.count if isinstance(shape, ir.VectorType) else number)


class Pointer(Value):
    llvm_type = BYTE.as_pointer()
    element: ClassVar[ir.Type]
    size: ClassVar[int]

    def __add__(self, elements: int) -> Self:
        count = INT64(elements) if isinstance(elements, int) else elements
        return type(self)(emit().gep(self.value, [emit().mul(count, INT64(self.size))]))

    def to(self, pointee: ir.Type) -> Any:
        return emit().bitcast(self.value, pointee.as_pointer())

    def read(self, pointee: ir.Type) -> Any:
        return emit().load(self.to(pointee), align=self.size)

    def write(self, value: Any) -> None:
        emit().store(value, self.to(value.type), align=self.size)


class Ints(Pointer):
    def __getitem__(self, index: int) -> int:
        return emit().sext((self + index).read(self.element), INT64)

    def __setitem__(self, index: int, number: int) -> None:
        (self + index).write(emit().trunc(number, self.element))


class I8(Ints):
    element, size = BYTE, 1


class I32(Ints):
    element, size = INT32, 4


class I64(Ints):
    element, size = INT64, 8


class Floats(Pointer):
    # How many neighbouring terms of a dot product lie side by side in a packed matrix.
    pack: ClassVar[int] = 1

    def __getitem__(self, index: int) -> float:
        return self.widen((self + index).read(self.element))

    def __setitem__(self, index: int, number: float) -> None:
        (self + index).write(self.narrow(number))

    def widen(self, stored: Any) -> Any:
        return stored

    def narrow(self, number: Any) -> Any:
        return number


class F32(Floats):
    element, size = FLOAT, 4


class BF16(Floats):
    element, size, pack = INT16, 2, 2

    def widen(self, stored: Any) -> Any:
        bits = emit().shl(emit().zext(stored, like(stored, INT32)), words(stored, 16))
        return emit().bitcast(bits, like(stored, FLOAT))

    def narrow(self, number: Any) -> Any:
        builder, shape = emit(), like(number, INT16)
        if BF16_DOT:
            return builder.bitcast(builder.fptrunc(number, like(number, BFloatType())), shape)
        bits = builder.bitcast(number, like(number, INT32))
        odd = builder.and_(builder.lshr(bits, words(bits, 16)), words(bits, 1))
        nearest_even = builder.add(bits, builder.add(odd, words(bits, 0x7FFF)))
        return builder.trunc(builder.lshr(nearest_even, words(bits, 16)), shape)


class F16(Floats):
    element, size = INT16, 2
    _NATIVE = bool(FEATURES & {"f16c", "neon"})
    _REBIAS = 2.0**112  # between fp16's exponent and fp32's

    def widen(self, stored: Any) -> Any:
        builder, shape = emit(), like(stored, FLOAT)
        if self._NATIVE:
            return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), shape)
        bits = builder.shl(builder.sext(stored, like(stored, INT32)), words(stored, 13))
        small = builder.bitcast(builder.and_(bits, words(bits, 0x8FFFE000)), shape)
        return builder.fmul(small, shape(self._REBIAS))

    def narrow(self, number: Any) -> Any:
        builder, shape = emit(), like(number, INT16)
        # Saturating keeps one outlier from turning a whole sequence into NaN.
        for comparison, limit in ((">", number.type(65504.0)), ("<", number.type(-65504.0))):
            number = builder.select(builder.fcmp_ordered(comparison, number, limit), limit, number)
        if self._NATIVE:
            return builder.bitcast(builder.fptrunc(number, like(number, ir.HalfType())), shape)
        small = builder.fmul(number, number.type(1 / self._REBIAS))
        bits = builder.add(builder.bitcast(small, like(number, INT32)), words(number, 0x1000))
        sign = builder.and_(builder.lshr(bits, words(bits, 16)), words(bits, 0x8000))
        return builder.trunc(builder.or_(builder.lshr(bits, words(bits, 13)), sign), shape)


class Wholes(Floats):
    """Whole numbers, which are only written as floats."""

    def narrow(self, number: Any) -> Any:
        return emit().trunc(emit().fptosi(number, like(number, INT32)), like(number, self.element))


class Shorts(Wholes):
    element, size = INT16, 2


class Bytes(Wholes):
    element, size = BYTE, 1


def operand_of(stored: type[Floats]) -> type[Floats]:
    """The type that activations take to be multiplied with `stored` weights, keys or values."""
    return BF16 if stored is BF16 and BF16_DOT else F32


@primitive
def load(source: Floats) -> Vector:
    return Vector(source.widen(source.read(ir.VectorType(source.element, LANES))))


@primitive
def store(destination: Floats, x: Vector) -> None:
    destination.write(destination.narrow(x.value))


@primitive
def store_two(destination: Floats, first: Vector, second: Vector, row_stride: int) -> None:
    """As neighbouring terms of a packed matrix, whose steps are `row_stride` columns."""
    if destination.pack == 1:
        store(destination, first)
        store(destination + row_stride, second)
    else:
        turns = [lane + side for lane in range(LANES) for side in (0, LANES)]
        order = ir.VectorType(INT32, 2 * LANES)(turns)
        store(destination, Vector(emit().shuffle_vector(first.value, second.value, order)))


@primitive
def load_fp8(source: I32, byte: int) -> Vector:
    """One byte of each word, as an E4M3 float."""
    builder, pairs = emit(), source.read(WORDS)
    shift = broadcast(builder.trunc(builder.sub(INT64(24), builder.mul(byte, INT64(8))), INT32))
    spread = builder.ashr(builder.shl(pairs, shift), words(pairs, 4))
    small = builder.bitcast(builder.and_(spread, words(pairs, 0x87F00000)), like(pairs, FLOAT))
    return Vector(builder.fmul(small, small.type(2.0**120)))  # between the exponents' biases


@primitive
def store_first(destination: Floats, x: Vector, count: int) -> None:
    """Store no more than `count` lanes."""
    builder, narrowed = emit(), destination.narrow(x.value)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), True) as (whole, part):
        with whole:
            destination.write(narrowed)
        with part:
            limit = broadcast(builder.trunc(count, INT32))
            lanes = builder.icmp_signed("<", WORDS(list(range(LANES))), limit)
            name = f"llvm.masked.store.v{LANES}{destination.element.intrinsic_name}.p0"
            call(name, ir.VoidType(), narrowed, destination.to(narrowed.type), INT32(1), lanes)


@primitive
def pack_of(pointer: Floats) -> int:
    return INT64(pointer.pack)


@primitive
def as_i8(pointer: Pointer) -> I8:
    return I8(pointer.value)


@primitive
def as_i32(pointer: Pointer) -> I32:
    return I32(pointer.value)


@primitive
def as_f32(pointer: Pointer) -> F32:
    return F32(pointer.value)


@primitive
def distance(start: Pointer, end: Pointer) -> int:
    """In elements of `start`."""
    first, second = (emit().ptrtoint(it.value, INT64) for it in (start, end))
    return emit().sdiv(emit().sub(second, first), INT64(start.size))


@primitive
def prefetch(address: Pointer) -> None:
    """Start bringing a line into the second-level cache. Any address is safe."""
    call("llvm.prefetch.p0", ir.VoidType(), address.value, INT32(0), INT32(2), INT32(1))
