"""Records: NamedTuples that Python lays out in memory and kernels read back, 8 bytes a field."""

import struct
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.types.containers import BaseTuple
from numba.extending import intrinsic
from numpy.typing import NDArray

from paceline.kernels.cpu.compiler import ValueType
from paceline.kernels.cpu.pointer import I64, Floats, operand_of


class Stored(Floats):
    """In a record: a pointer to the model's dtype."""


class Operand(Floats):
    """In a record: a pointer to activations that are about to be multiplied with `Stored`."""


def lay_out(record: type, **fields: float) -> NDArray[np.int64]:
    """Pointers are given as addresses, which the caller keeps alive."""
    annotations = record.__annotations__
    codes = "".join("d" if kind is float else "q" for kind in annotations.values())
    return np.frombuffer(bytearray(struct.pack(codes, *record(**fields))), np.int64)


def read[Record](record: type[Record], address: I64, stored: Floats) -> Record:
    """Load a record in a kernel. Only the type of `stored` is used."""
    raise TypeError("only kernels read records")


def _read(typing: Any, record: Any, address: Any, stored: Any) -> Any:
    pointers = {Stored: stored.kind, Operand: operand_of(stored.kind)}
    scalars = {int: types.int64, float: types.float64}
    fields = [
        scalars.get(kind) or ValueType(pointers.get(kind, kind))
        for kind in record.instance_class.__annotations__.values()
    ]
    result = BaseTuple.from_types(fields, record.instance_class)

    def lower(context: Any, builder: ir.IRBuilder, called: Any, values: list[Any]) -> Any:
        layout = context.get_value_type(result)
        return builder.load(builder.bitcast(values[1], layout.as_pointer()))

    return result(record, address, stored), lower


read = cast(Any, intrinsic(_read))  # noqa: F811
