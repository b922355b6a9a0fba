"""The functions on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import operators
from .layout import WIDE_DTYPES, check_dtype, check_matrix, checked_block, settle_layout
from .private_api import is_forward_ad_active


def quantize_fp8(weight: Tensor, block_size: Sequence[int] = (128, 128)) -> tuple[Tensor, Tensor]:
    """A matrix, or a stack of them, as `(weight_fp8, scale_inv)`: e4m3 codes, and a float32 scale for each block.

    In each block, `scale_inv = weight.abs().max() / 448` and `weight_fp8 = (weight / scale_inv).to(float8_e4m3fn)`.
    """
    check_matrix("weight", weight, WIDE_DTYPES)
    data, grid = operators.quantize(weight.detach(), checked_block(block_size))
    return data.view(torch.float8_e4m3fn), grid


def dequantize_fp8(
    W: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.bfloat16, *, block_size: Sequence[int] | None = None
) -> Tensor:
    """`(W.float() * scale).to(dtype)`, where `scale` is the scale of each weight's block.

    With no `block_size`, a dimension has one scale for all of it, or blocks of 128 if that gives its count of
    scales, or else blocks of a power of two that divides it. Pass `block_size` whenever you know it.
    """
    grid, block = settle_layout(W, scale_inv, block_size)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    weight: Tensor = operators.dequantize(W.detach(), W.dtype, grid.detach(), block, dtype)
    return weight


def fp8_linear(
    x: Tensor,
    W: Tensor,
    scale_inv: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] | None = None,
    quantize_input: bool = False,
) -> Tensor:
    """`F.linear(x, dequantize_fp8(W, scale_inv, x.dtype), bias)`, differentiable in `x` and `bias`.

    `quantize_input` rounds `x` to FP8 too, with a scale for each 128 of a row, for a GPU's FP8 tensor cores.
    The gradient passes straight through that rounding.
    """
    return product(x, W, scale_inv, bias, block_size, transpose=True, quantize_input=quantize_input)


def product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int] | None,
    *,
    transpose: bool,
    quantize_input: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` if `transpose`, or else `x @ weight + bias`."""
    grid, block = settle_layout(codes, scales, block_size)
    if codes.ndim != 2:
        raise ValueError(f"`W` must be one matrix, and has the shape {list(codes.shape)}.")
    outputs, inputs = codes.shape if transpose else (codes.shape[1], codes.shape[0])
    _check_operand("x", x, codes, x.shape[-1:] == (inputs,))
    if bias is not None:
        _check_operand("bias", bias, codes, bias.shape == (outputs,))
    if codes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"`W` of {list(codes.shape)} requires a gradient, but FP8 weights are frozen. To train a layer itself, as "
            "peft's `modules_to_save` does, leave it wide with `skip`."
        )

    if is_forward_ad_active():  # The operator has no rule for tangents, and would drop them.
        if quantize_input:
            raise NotImplementedError("Forward-mode AD cannot pass through an FP8 layer with `quantize_input`.")
        weight = operators.dequantize(codes, codes.dtype, grid, block, (x := autocast(x)).dtype)
        return torch.nn.functional.linear(
            x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype)
        )

    rows = autocast(x).flatten(0, -2) if x.ndim > 1 else autocast(x)[None]
    out = operators.eager_matmul(rows, codes, codes.dtype, grid, block, transpose, bias, quantize_input)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)


def autocast(x: Tensor) -> Tensor:
    """`x` as a linear layer would take it."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _check_operand(name: str, tensor: Tensor, codes: Tensor, fits: bool) -> None:
    check_dtype(name, tensor.dtype, WIDE_DTYPES)
    if not fits:
        raise ValueError(f"`{name}` has the shape {list(tensor.shape)}, which does not fit `W`'s {list(codes.shape)}.")
    if tensor.device != codes.device:
        raise ValueError(f"`{name}` is on {tensor.device}, and `W` is on {codes.device}.")
