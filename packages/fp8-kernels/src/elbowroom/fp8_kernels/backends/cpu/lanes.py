"""Sixteen float32 lanes as a numba type. LLVM splits them into the registers that the CPU has.

numba's own vectoriser neither keeps a tile in registers nor converts from float16. Addresses are plain integers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(ir.IntType(16), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


lanes = _LanesType("elbowroom_lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _emits(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _emits(lanes(types.float32), _repeated)


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _emits(lanes(types.int64), lambda builder, at: builder.load(_at(builder, at, _FLOATS), align=4))


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, vector: Any) -> None:
        builder.store(vector, _at(builder, at, _FLOATS), align=4)

    return _emits(types.void(types.int64, lanes), emit)


@intrinsic
def load_one(_: Any, address: Any) -> Any:
    return _emits(types.float32(types.int64), lambda builder, at: builder.load(_at(builder, at, ir.FloatType())))


@intrinsic
def store_one(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, number: Any) -> None:
        builder.store(number, _at(builder, at, ir.FloatType()))

    return _emits(types.void(types.int64, types.float32), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint, which is harmless at any address."""

    def emit(builder: Any, at: Any) -> None:
        for_reading, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), _at(builder, at, ir.IntType(8)), for_reading, keep, data)

    return _emits(types.void(types.int64), emit)


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """An int64 counter's value, which goes up by one at once for all threads."""
    kind = ir.IntType(64)
    return _emits(
        types.int64(types.int64),
        lambda builder, at: builder.atomic_rmw("add", _at(builder, at, kind), kind(1), "monotonic"),
    )


@intrinsic
def times(_: Any, left: Any, right: Any) -> Any:
    return _emits(lanes(lanes, lanes), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    name = f"llvm.fmuladd.v{LANES}f32"
    return _emits(lanes(lanes, lanes, lanes), lambda builder, c, a, b: _call(builder, name, _FLOATS, a, b, c))


@intrinsic
def sum_of(_: Any, value: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, ir.FloatType(), ir.FloatType()(0), vector, fastmath=("reassoc",))

    return _emits(types.float32(lanes), emit)


@intrinsic
def decode(_: Any, address: Any, is_e4m3: Any) -> Any:
    """Sixteen FP8 bytes, through float16's bits. e5m2 comes out whole, and e4m3 divided by 256, both exactly."""

    def emit(builder: Any, at: Any, e4m3: Any) -> Any:
        def words(for_e4m3: int, for_e5m2: int) -> Any:
            return _repeated(builder, builder.select(e4m3, ir.IntType(16)(for_e4m3), ir.IntType(16)(for_e5m2)))

        codes = builder.sext(builder.load(_at(builder, at, _BYTES), align=1), _WORDS)
        bits = builder.mul(codes, words(1 << 7, 1 << 8))
        # e4m3 now has its sign in bit 14 too. That bit must be 0, or 1 for NaN, the one code that carries into it.
        carried = builder.and_(builder.add(bits, words(1 << 7, 1 << 7)), words(1 << 14, 0))
        return builder.fpext(builder.bitcast(builder.xor(bits, carried), _HALVES), _FLOATS)

    return _emits(lanes(types.int64, types.boolean), emit)
