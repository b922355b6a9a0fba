"""The `torch.ops.elbowroom_fp8` operators, which autograd and `torch.compile` see. Callers validate the inputs.

A weight's `data` may be FP8 or its raw bytes, because `opcheck` cannot compare FP8 tensors. `fp8` is its real dtype.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from .backends import backend_for
from .layout import Block, grid_shape
from .private_api import is_in_torch_dispatch_mode

_library = torch.library.Library("elbowroom_fp8", "DEF")
_WEIGHT = "Tensor data, ScalarType fp8, Tensor grid, SymInt[] block"


def _operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers a function as an operator, which runs with autocast off.

    This avoids `torch.library.custom_op`, which imports the compiler on its first call and has more overhead per call.
    """

    def register(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def without_autocast(first: Tensor, *others: Any) -> Any:
            device = first.device.type
            if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
                return function(first, *others)
            with torch.autocast(device, enabled=False):
                return function(first, *others)

        name = _library.define(function.__name__.lstrip("_") + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, without_autocast, "CompositeExplicitAutograd")
        torch.library.register_fake(f"elbowroom_fp8::{name}", fake, lib=_library)
        return getattr(torch.ops.elbowroom_fp8, name).default

    return register


def _empty_quantized(weight: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    data = weight.new_empty(weight.shape, dtype=torch.uint8)
    return data, weight.new_empty(grid_shape(weight.shape, block), dtype=torch.float32)


@_operator("(Tensor weight, SymInt[] block) -> (Tensor, Tensor)", _empty_quantized)
def quantize(weight: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Quantize a matrix or a stack. Return its e4m3 codes as uint8, and its float32 scales."""
    data, grid = _empty_quantized(weight, block)
    for matrix, codes, scales in _matrices(weight, data.view(torch.float8_e4m3fn), grid):
        backend_for(weight.device).quantize(matrix, _clip_block(matrix, block), codes, scales)
    if not grid.isfinite().all():
        raise ValueError("`weight` has values that are NaN, infinite or beyond float32, so it cannot be quantized.")
    return data, grid


def _empty_dequantized(data: Tensor, fp8: Any, grid: Any, block: Any, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


@_operator(f"({_WEIGHT}, ScalarType dtype) -> Tensor", _empty_dequantized)
def dequantize(data: Tensor, fp8: torch.dtype, grid: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Dequantize a matrix or a stack to `dtype`."""
    out = _empty_dequantized(data, fp8, grid, block, dtype)
    for matrix, scales, values in _matrices(data.view(fp8), grid, out):
        backend_for(data.device).dequantize(matrix, scales, _clip_block(matrix, block), values)
    return out


def _empty_product(x: Tensor, data: Tensor, fp8: Any, grid: Any, block: Any, transpose: bool, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], data.shape[0 if transpose else 1])


def _matmul(
    x: Tensor,
    data: Tensor,
    fp8: torch.dtype,
    grid: Tensor,
    block: Sequence[int],
    transpose: bool,
    bias: Tensor | None,
    fp8_input: bool,
) -> Tensor:
    """Compute `x @ weight.T + bias` if `transpose`, else `x @ weight + bias`, on the device's back end."""
    if not x.numel() or not data.numel():
        out = _empty_product(x, data, fp8, grid, block, transpose).zero_()
        return out if bias is None else out.add_(bias)
    backend, operands = backend_for(x.device), (x, data.view(fp8), grid, bias, _clip_block(data, block))
    return cast(Tensor, backend.fp8_matmul(*operands) if fp8_input else backend.matmul(*operands, transpose))


matmul = _operator(f"(Tensor x, {_WEIGHT}, bool transpose, Tensor? bias, bool fp8_input) -> Tensor", _empty_product)(
    _matmul
)


def eager_matmul(x: Tensor, data: Tensor, *others: Any) -> Tensor:
    """Call `matmul`, bypassing the dispatcher if nothing records or traces the call.

    The dispatcher doubles the time of a small product.
    """
    is_traced = torch.compiler.is_compiling() or torch.is_grad_enabled() or is_in_torch_dispatch_mode()
    is_plain = type(x) is Tensor and type(data) in (Tensor, nn.Parameter) and (x.is_cpu or x.is_cuda)
    direct = not is_traced and is_plain and not torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    direct = direct and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    out: Tensor = (_matmul if direct else matmul)(x, data, *others)
    return out


def _save_weight(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, data, ctx.fp8, grid, ctx.block, ctx.transpose, bias, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(data, grid)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, grid = ctx.saved_tensors
    weight = data, ctx.fp8, grid, ctx.block
    x_grad = matmul(grad, *weight, not ctx.transpose, None, False) if ctx.needs_input_grad[0] else None
    bias_grad = grad.sum(0, dtype=ctx.bias_dtype) if ctx.bias_dtype and ctx.needs_input_grad[6] else None
    return x_grad, None, None, None, None, None, bias_grad, None


torch.library.register_autograd(matmul, _matmul_backward, setup_context=_save_weight, lib=_library)


def _matrices(first: Tensor, *others: Tensor) -> Iterable[Sequence[Tensor]]:
    """Iterate over the matching matrices of several stacks. A 2-D tensor counts as a stack of one."""
    if not first.numel():
        return ()
    return zip(first, *others, strict=True) if first.ndim == 3 else [(first, *others)]


def _clip_block(matrix: Tensor, block: Sequence[int]) -> Block:
    """Shrink a block so that it is no larger than the matrix."""
    return min(block[0], matrix.shape[0]), min(block[1], matrix.shape[1])
