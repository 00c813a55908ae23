"""The two kinds of function that kernels are made of.

A `kernel` is ordinary Numba. A `primitive` is called from a kernel, but its body runs at compile
time and emits LLVM instructions in place: its `int`s and `float`s are LLVM values, and its
`Value`s wrap them. Its annotations are its Numba signature.
"""

import functools
import inspect
import operator
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import NativeValue, lower_builtin, models, register_model, typeof_impl, unbox

from paceline.host import cache_folder
from paceline.kernels.cpu.target import SOURCE_DIGEST

INT32, INT64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_SCALARS = {"int": types.int64, "float": types.float32, "bool": types.boolean, "None": types.none}
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_CACHE_BYTES = 32 << 20  # for the kernels of one dtype, several times over
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


class Value:
    """A value that kernels can hold. Its operator methods become the kernels' operators."""

    llvm_type: ir.Type

    def __init__(self, value: Any) -> None:
        self.value = value

    def __init_subclass__(cls) -> None:
        _VALUES[cls.__name__] = cls
        for name in ("add", "sub", "mul", "truediv", "getitem", "setitem"):
            if method := vars(cls).get(f"__{name}__"):
                _register(getattr(operator, name), method, cls)


_VALUES: dict[str, type[Value]] = {}


class ValueType(types.Type):
    def __init__(self, kind: type[Value]) -> None:
        self.kind = kind
        super().__init__(kind.__name__)


@register_model(ValueType)
class _ValueModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: ValueType) -> None:
        super().__init__(manager, value_type, value_type.kind.llvm_type)


@typeof_impl.register(Value)
def _type_of(value: Value, context: Any) -> ValueType:
    return ValueType(type(value))


@unbox(ValueType)
def _unbox_address(value_type: ValueType, python_object: Any, context: Any) -> NativeValue:
    """Python passes only pointers into kernels."""
    number = context.pyapi.object_getattr_string(python_object, "value")
    address = context.pyapi.long_as_voidptr(number)
    context.pyapi.decref(number)
    return NativeValue(address)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """As `kernel`, for one with a single caller: Numba compiles all callees again at each level."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and keep the result on disk."""
    # Numba would not notice a change in the files that the function calls into.
    folder = cache_folder() / "kernels" / SOURCE_DIGEST
    numba.config.CACHE_DIR = str(folder)
    return cast(Function, numba.njit(cache=_has_room(folder), **_OPTIONS)(function))


def _has_room(folder: Path) -> bool:
    """If not, Numba would fail, or use another folder with no digest in its name."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _CACHE_BYTES


def primitive[Function: Callable[..., Any]](function: Function) -> Function:
    _register(function, function, None)
    return function


def out_of_line[Function: Callable[..., Any]](body: Function) -> Function:
    """Emit a primitive that returns nothing as a function of its own, which is never inlined."""

    @functools.wraps(body)
    def emit_call(*arguments: Any) -> None:
        caller = emit()
        values = [it.value if isinstance(it, Value) else it for it in arguments]
        name = ".".join(
            [body.__name__, *(type(it).__name__ for it in arguments if isinstance(it, Value))]
        )
        if name not in caller.module.globals:
            shape = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            function = ir.Function(caller.module, shape, name)
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            _builder.set(ir.IRBuilder(function.append_basic_block()))
            pairs = zip(arguments, function.args, strict=True)
            body(*(type(it)(own) if isinstance(it, Value) else own for it, own in pairs))
            emit().ret_void()
            _builder.set(caller)
        caller.call(caller.module.globals[name], values)

    return cast(Function, emit_call)


def emit() -> ir.IRBuilder:
    """The place where the running primitive's instructions go."""
    return _builder.get()


def call(name: str, result: ir.Type, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C library function."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit().call(
        cgutils.get_or_insert_function(emit().module, function_type, name), arguments
    )


@contextmanager
def tight_loop(count: Any) -> Iterator[Any]:
    """Emit a loop of at least one turn. LLVM may not unroll it, which would spill registers."""
    builder = emit()
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INT64)
    index.add_incoming(INT64(0), before)
    yield index
    following = builder.add(index, INT64(1))
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("!=", following, count), body, after)
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(builder.module, [hint], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)  # LLVM's loop metadata starts with itself
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def _register(key: Callable[..., Any], body: Callable[..., Any], owner: type[Value] | None) -> None:
    def name_of(annotation: Any) -> str:
        return getattr(annotation, "__name__", str(annotation))

    declared = inspect.signature(body)
    wanted = [name_of(parameter.annotation) for parameter in declared.parameters.values()]
    result = name_of(declared.return_annotation)
    if owner:
        wanted[0] = owner.__name__

    def accepted(name: str, given: types.Type) -> types.Type | None:
        if name in _SCALARS:
            return _SCALARS[name] if isinstance(given, types.Number | types.Boolean) else None
        fits = isinstance(given, ValueType) and issubclass(given.kind, _VALUES[name])
        return given if fits else None

    class Typer(AbstractTemplate):
        def generic(self, given: tuple[types.Type, ...], keywords: Any) -> Any:
            arguments = list(map(accepted, wanted, given, strict=False))
            if len(given) != len(wanted) or None in arguments:
                return None
            if result == "Self":
                return signature(arguments[0], *arguments)
            return signature(_SCALARS.get(result) or ValueType(_VALUES[result]), *arguments)

    Typer.key = staticmethod(key)
    infer_global(key, types.Function(Typer))
    _BODIES.setdefault(key, []).append((owner or Value, body))
    if len(_BODIES[key]) == 1:
        patterns = [ValueType if owner else types.Any] if wanted else []
        lower_builtin(key, *patterns, *[types.Any] * len(wanted[1:]))(_lowering(key))


# Several classes may define one operator.
_BODIES: dict[Callable[..., Any], list[tuple[type[Value], Callable[..., Any]]]] = {}


def _lowering(key: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: ir.IRBuilder, called: Any, values: list[Any]) -> Any:
        arguments = [
            given.kind(value) if isinstance(given, ValueType) else value
            for given, value in zip(called.args, values, strict=True)
        ]
        body = next(
            body
            for owner, body in _BODIES[key]
            if owner is Value or isinstance(arguments[0], owner)
        )
        _builder.set(builder)
        result = body(*arguments)
        if result is None:
            return context.get_dummy_value()
        return result.value if isinstance(result, Value) else result

    return lower
