"""A SIMD vector of 16 float32 lanes as a numba type. LLVM splits it into the registers that the CPU has.

numba's auto-vectorizer neither keeps a tile in registers nor converts from float16. Addresses are plain integers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_FLOAT = ir.FloatType()
_INT16, _INT32, _INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(_FLOAT, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(_INT16, LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


lanes = _LanesType("elbowroom_lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _codegen(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """Return the (signature, codegen) pair of a numba intrinsic that calls `emit(builder, *arguments)`."""
    return signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def _broadcast(builder: Any, value: Any) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, value, _INT32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INT32, LANES), None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Copy one float to all lanes."""
    return _codegen(lanes(types.float32), _broadcast)


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _codegen(lanes(types.int64), lambda builder, at: builder.load(_pointer(builder, at, _FLOATS), align=4))


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, vector: Any) -> None:
        builder.store(vector, _pointer(builder, at, _FLOATS), align=4)

    return _codegen(types.void(types.int64, lanes), emit)


@intrinsic
def load_one(_: Any, address: Any) -> Any:
    return _codegen(types.float32(types.int64), lambda builder, at: builder.load(_pointer(builder, at, _FLOAT)))


@intrinsic
def store_one(_: Any, address: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, number: Any) -> None:
        builder.store(number, _pointer(builder, at, _FLOAT))

    return _codegen(types.void(types.int64, types.float32), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Hint that the address will be read soon. Any address is safe."""

    def emit(builder: Any, at: Any) -> None:
        for_reading, keep, data = (_INT32(flag) for flag in (0, 3, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), _pointer(builder, at, ir.IntType(8)), for_reading, keep, data)

    return _codegen(types.void(types.int64), emit)


@intrinsic
def fetch_add(_: Any, address: Any) -> Any:
    """Atomically add 1 to an int64 counter, and return its previous value."""

    def emit(builder: Any, at: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, at, _INT64), _INT64(1), "monotonic")

    return _codegen(types.int64(types.int64), emit)


@intrinsic
def mul(_: Any, left: Any, right: Any) -> Any:
    return _codegen(lanes(lanes, lanes), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute `left * right + addend` in every lane."""
    name = f"llvm.fmuladd.v{LANES}f32"
    return _codegen(lanes(lanes, lanes, lanes), lambda builder, a, b, c: _call(builder, name, _FLOATS, a, b, c))


@intrinsic
def reduce_sum(_: Any, value: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, _FLOAT, _FLOAT(0), vector, fastmath=("reassoc",))

    return _codegen(types.float32(lanes), emit)


@intrinsic
def decode(_: Any, address: Any, is_e4m3: Any) -> Any:
    """Decode 16 FP8 bytes exactly, by way of float16. e4m3 values come out divided by 256, and e5m2 unscaled."""

    def emit(builder: Any, at: Any, e4m3: Any) -> Any:
        def words(for_e4m3: int, for_e5m2: int) -> Any:
            return _broadcast(builder, builder.select(e4m3, _INT16(for_e4m3), _INT16(for_e5m2)))

        codes = builder.sext(builder.load(_pointer(builder, at, _BYTES), align=1), _WORDS)
        bits = builder.mul(codes, words(1 << 7, 1 << 8))
        # e4m3 now has its sign in bit 14 too. That bit must be 0, or 1 for NaN, the one code that carries into it.
        carried = builder.and_(builder.add(bits, words(1 << 7, 1 << 7)), words(1 << 14, 0))
        return builder.fpext(builder.bitcast(builder.xor(bits, carried), _HALVES), _FLOATS)

    return _codegen(lanes(types.int64, types.boolean), emit)
