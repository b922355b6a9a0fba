"""A SIMD register of float32 lanes as a numba type, and running numba kernels on PyTorch's threads.

numba's auto-vectorizer does not keep a tile of sums in registers. Addresses are plain integers.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

from ...model.private_api import torch_library

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
LANES = 16 if HAS_AVX512 else 8
FLOAT = 4  # Sizes and strides are in bytes.
VECTOR = LANES * FLOAT

# `numba.njit` would also compile a wrapper for calls from Python, which costs time and memory.
inlined = register_jitable(error_model="numpy", forceinline=True)

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


vector, _address, _number = _VectorType("elbowroom_vector"), types.int64, types.float32


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """Make a numba function of one to three arguments, whose code `emit(builder, *arguments)` writes."""
    typed = signature, lambda _context, builder, _signature, arguments: emit(builder, *arguments)
    by_count = lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed
    return intrinsic(by_count[len(signature.args) - 1])


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(result, [a.type for a in arguments]), name
    )
    return builder.call(function, arguments, **options)


def _load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _splat(builder: Any, value: Any) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, value, _I32(0)), blank, ir.Constant(_INTS, None))


def _load_bfloat16(builder: Any, address: Any) -> Any:
    bits = builder.zext(_load(builder, address, ir.VectorType(_I16, LANES)), _INTS)
    return builder.bitcast(builder.shl(bits, _INTS([16] * LANES)), _FLOATS)


def _store_bfloat16(builder: Any, address: Any, value: Any) -> None:
    _store(builder, address, builder.trunc(builder.lshr(builder.bitcast(value, _I32), _I32(16)), _I16))


def _power_of_2(builder: Any, exponents: Any) -> Any:
    biased = builder.add(builder.fptosi(exponents, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)


def _within(builder: Any, low: Any, high: Any, values: Any) -> Any:
    lanes = _INTS(list(range(LANES)))
    low, high = (_splat(builder, builder.trunc(bound, _I32)) for bound in (low, high))
    is_inside = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high))
    return builder.select(is_inside, values, _FLOATS([-float("inf")] * LANES))


def _prefetch(builder: Any, address: Any) -> None:
    for_reading, into_l2, data = _I32(0), _I32(2), _I32(1)
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, data)


def _fetch_add(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, _I64.as_pointer()), _I64(1), "monotonic")


_OF_LANES = f"v{LANES}f32"
splat = _operation(vector(_number), _splat)
load = _operation(vector(_address), lambda builder, at: _load(builder, at, _FLOATS))
load_bfloat16 = _operation(vector(_address), _load_bfloat16)
load_one = _operation(_number(_address), lambda builder, at: _load(builder, at, _F32))
load_int = _operation(types.int64(_address), lambda builder, at: _load(builder, at, _I64))
store = _operation(types.void(_address, vector), _store)
store_one = _operation(types.void(_address, _number), _store)
store_bfloat16 = _operation(types.void(_address, _number), _store_bfloat16)  # It cuts, so the value must be exact.
prefetch = _operation(types.void(_address), _prefetch)  # Any address is safe.
fetch_add = _operation(types.int64(_address), _fetch_add)  # It adds 1 atomically, and returns the earlier value.
add = _operation(vector(vector, vector), lambda builder, a, b: builder.fadd(a, b))
mul = _operation(vector(vector, vector), lambda builder, a, b: builder.fmul(a, b))
div = _operation(vector(vector, vector), lambda builder, a, b: builder.fdiv(a, b))
fma = _operation(vector(vector, vector, vector), lambda b, *abc: _call(b, f"llvm.fmuladd.{_OF_LANES}", _FLOATS, *abc))
at_least = _operation(vector(vector, vector), lambda b, x, low: b.select(b.fcmp_ordered("<", x, low), low, x))
at_most = _operation(vector(vector, vector), lambda b, x, high: b.select(b.fcmp_ordered(">", x, high), high, x))
rounded = _operation(vector(vector), lambda builder, x: _call(builder, f"llvm.rint.{_OF_LANES}", _FLOATS, x))
power_of_2 = _operation(vector(vector), _power_of_2)
within = _operation(vector(types.int64, types.int64, vector), _within)  # Lanes outside low:high become -inf.
sum_of = _operation(
    _number(vector), lambda b, x: _call(b, f"llvm.vector.reduce.fadd.{_OF_LANES}", _F32, _F32(0), x, fastmath=("fast",))
)
max_of = _operation(
    _number(vector), lambda b, x: _call(b, f"llvm.vector.reduce.fmax.{_OF_LANES}", _F32, x, fastmath=("nnan",))
)


@inlined
def exp(x: Any) -> Any:
    """Return exp(x) to float32's precision, for x clamped to between -80 and 80."""
    x = at_most(at_least(x, splat(-80.0)), splat(80.0))
    whole = rounded(mul(x, splat(1.4426950408889634)))
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), x))  # These two sum to -log(2).
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return mul(series, power_of_2(whole))


@cache
def launcher(kernel: Callable[..., None]) -> Callable[[int, Any], None]:
    """Compile `kernel(first, end, arguments)`, and return a function that runs it once on each of some threads.

    Those are PyTorch's threads, as a second pool would compete with them while they spin. It releases the GIL.
    """
    signature = "void(int64, int64, CPointer(int64))"
    try:
        compiled = numba.cfunc(signature, error_model="numpy", cache=True)(kernel)
    except (RuntimeError, OSError):  # The cache folder is not writable.
        compiled = numba.cfunc(signature, error_model="numpy")(kernel)
    # This is in PyTorch's stable C interface, torch/csrc/stable/c/shim.h.
    parallel_for = ctypes.CDLL(torch_library()).torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    def launch(threads: int, arguments: Any) -> None:
        if parallel_for(0, threads, 1, compiled.address, arguments):
            raise RuntimeError("PyTorch could not run a kernel on its threads.")

    return launch
