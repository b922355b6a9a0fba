"""The public functions on tensors: quantize, dequantize and multiply."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import operators
from .layout import COMPUTE_DTYPES, check_dtype, check_matrix, validate_block, validate_layout
from .private_api import is_forward_ad_active


def quantize_fp8(weight: Tensor, block_size: Sequence[int] = (128, 128)) -> tuple[Tensor, Tensor]:
    """Quantize a matrix, or a stack of matrices, to FP8 e4m3 with one scale per block.

    In each block, `scale_inv = weight.abs().max() / 448` and `weight_fp8 = (weight / scale_inv).to(float8_e4m3fn)`.
    A block of zeros gets the scale 1.

    Args:
        weight: A float tensor of shape [rows, columns] or [stack, rows, columns].
        block_size: The (rows, columns) that share a scale. The last block of a dimension may be shorter.

    Returns:
        `(weight_fp8, scale_inv)`. `weight_fp8` is float8_e4m3fn and has the shape of `weight`. `scale_inv` is float32,
        of shape [..., ceil(rows / block_size[0]), ceil(columns / block_size[1])].

    Raises:
        TypeError: If `weight` is not a float16, bfloat16, float32 or float64 tensor.
        ValueError: If `weight` is not 2-D or 3-D or has non-finite values, or `block_size` is invalid.
    """
    check_matrix("weight", weight, COMPUTE_DTYPES)
    data, grid = operators.quantize(weight.detach(), validate_block(block_size))
    return data.view(torch.float8_e4m3fn), grid


def dequantize_fp8(
    W: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.bfloat16, *, block_size: Sequence[int] | None = None
) -> Tensor:
    """Dequantize an FP8 weight: `(W.float() * scale).to(dtype)`, where each value uses the scale of its block.

    Args:
        W: An e4m3 or e5m2 tensor of shape [rows, columns] or [stack, rows, columns], with any strides.
        scale_inv: One scale for the tensor, or one per matrix, row or block. Scales are floats, or e8m0 exponents
            stored as `float8_e8m0fnu` or `uint8`.
        dtype: The dtype of the result.
        block_size: The (rows, columns) that share a scale. Pass it whenever you know it. Otherwise each dimension
            uses the first of these that matches its number of scales: a single block, blocks of 128, or blocks of
            a power of two that divides it.

    Returns:
        A tensor with the shape of `W`.

    Raises:
        TypeError: If a dtype is not supported.
        ValueError: If `scale_inv` is missing, is on another device, or does not fit `W` and `block_size`.
    """
    grid, block = validate_layout(W, scale_inv, block_size)
    check_dtype("dtype", dtype, COMPUTE_DTYPES)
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
    """Apply a linear layer with an FP8 weight: `F.linear(x, dequantize_fp8(W, scale_inv, x.dtype), bias)`.

    The result is differentiable in `x` and `bias`. Backward saves only `W` and its scales, never a dequantized copy.

    Args:
        x: The input, of shape [..., in_features].
        W: A frozen e4m3 or e5m2 weight of shape [out_features, in_features].
        scale_inv: The weight's scales, as in `dequantize_fp8`.
        bias: An optional bias of shape [out_features].
        block_size: The weight's block size, as in `dequantize_fp8`.
        quantize_input: Whether to round `x` to e4m3 too, with one scale per 128 values of a row, so that a GPU can
            use its FP8 tensor cores. The rounding has a straight-through gradient.

    Returns:
        A tensor of shape [..., out_features], in the dtype of `x` or in the autocast dtype.

    Raises:
        TypeError: If a dtype is not supported.
        ValueError: If shapes or devices do not match, or `W` requires a gradient.
        NotImplementedError: If `quantize_input` is used with forward-mode AD.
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
    """Validate the operands, and compute `x @ weight.T + bias` if `transpose`, else `x @ weight + bias`."""
    grid, block = validate_layout(codes, scales, block_size)
    if codes.ndim != 2:
        raise ValueError(f"`W` must be one matrix, but has the shape {list(codes.shape)}.")
    outputs, inputs = codes.shape if transpose else (codes.shape[1], codes.shape[0])
    _check_operand("x", x, codes, x.shape[-1:] == (inputs,))
    if bias is not None:
        _check_operand("bias", bias, codes, bias.shape == (outputs,))
    if codes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"`W` of {list(codes.shape)} requires a gradient, but FP8 weights are frozen. To train a layer itself, as "
            "peft's `modules_to_save` does, exclude it from quantization with `skip`."
        )

    x = autocast(x)
    if is_forward_ad_active():  # The operator has no forward-mode rule, and would drop the tangents.
        if quantize_input:
            raise NotImplementedError("Forward-mode AD cannot pass through an FP8 layer with `quantize_input`.")
        weight = operators.dequantize(codes, codes.dtype, grid, block, x.dtype)
        return F.linear(x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype))

    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out = operators.eager_matmul(rows, codes, codes.dtype, grid, block, transpose, bias, quantize_input)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)


def autocast(x: Tensor) -> Tensor:
    """Cast `x` as autocast would cast the input of a linear layer."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _check_operand(name: str, tensor: Tensor, codes: Tensor, fits: bool) -> None:
    check_dtype(name, tensor.dtype, COMPUTE_DTYPES)
    if not fits:
        raise ValueError(f"`{name}` has the shape {list(tensor.shape)}, which does not fit `W`'s {list(codes.shape)}.")
    if tensor.device != codes.device:
        raise ValueError(f"`{name}` is on {tensor.device}, but `W` is on {codes.device}.")
