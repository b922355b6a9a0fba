"""float32 matrix products through oneDNN, which ships in PyTorch and beats its default on x86 CPUs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..private_api import onednn_linear

# oneDNN repacks its right operand at every call. Up to this many rows it pays to make that the input, not the
# weight: SmolLM2-135M's layers on two Zen 4 cores took 42 ms at 16 rows, against 56 ms, and 67 ms in MKL.
_FEW_ROWS = 64
# Below this many weights, oneDNN's set-up for each call costs more than it saves.
_SMALLEST_WEIGHT = 2**16
_IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits(weight: Tensor) -> bool:
    """Tell whether `product` can multiply by this weight, and is faster than PyTorch's default."""
    return (
        (type(weight) in (nn.Parameter, Tensor) or hasattr(weight, "is_streamed"))
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST_WEIGHT
        and weight.is_contiguous()
        and _IS_X86
        and onednn_linear() is not None
    )


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """Compute `rows @ weight.T` for a weight that `suits`. Without gradients, the result may be a transposed view."""
    result: Tensor
    if torch.is_grad_enabled():
        result = _Product.apply(rows, weight)  # type: ignore[no-untyped-call]
    elif len(rows) <= _FEW_ROWS:
        result = _multiply(weight, rows.contiguous()).t()
    else:
        result = _multiply(rows.contiguous(), weight)
    return result


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    result: Tensor = onednn_linear()(left, right, None, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    """`rows @ weight.T` with gradients. It saves the rows only if the weight trains."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _multiply(rows.contiguous(), weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return _multiply(grad.contiguous(), weight.t()) if for_rows else None, grad.t() @ rows if for_weight else None
