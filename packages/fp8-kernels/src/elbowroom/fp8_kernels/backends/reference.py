"""The plain PyTorch back end, for any device. It converts a weight one panel (a range of rows) at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import E4M3_MAX, Block, ceil_div, float_scales, grid_shape

INPUT_BLOCK = (1, 128)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
PANEL_SIZE = 2**19  # This many weights are converted at a time.


def quantize(weight: Tensor, block: Block, codes: Tensor, grid: Tensor) -> None:
    """Quantize `weight` into the contiguous `codes` and `grid`. A non-finite block gets a non-finite scale."""
    for rows in _panels(weight, multiple=block[0]):
        panel = weight[rows].float()
        blocks = slice(rows.start // block[0], ceil_div(rows.stop, block[0]))
        grid[blocks] = block_scales(panel.abs(), block)
        codes[rows] = (panel / _expand_scales(grid, block, rows, weight.shape[1])).clamp_(-E4M3_MAX, E4M3_MAX)


def block_scales(magnitudes: Tensor, block: Block) -> Tensor:
    """Compute scales that map each block's largest magnitude to 448. A block of zeros gets the scale 1."""
    rows, columns = grid_shape(magnitudes.shape, block)
    padding = (0, columns * block[1] - magnitudes.shape[1], 0, rows * block[0] - magnitudes.shape[0])
    padded = F.pad(magnitudes, padding) if any(padding) else magnitudes
    largest = padded.reshape(rows, block[0], columns, block[1]).amax((1, 3))
    # Divide by a tensor. CUDA turns division by a scalar into multiplication, which rounds differently.
    scales = (largest / largest.new_full((), E4M3_MAX)).clamp_(min=torch.finfo(torch.float32).tiny)
    return scales.masked_fill_(largest == 0, 1.0)


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    """Dequantize a weight into the contiguous `out`."""
    for rows in _panels(codes):
        out[rows] = _dequantize_rows(codes, grid, block, rows)


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    """Compute `x @ weight.T + bias` if `transpose`, else `x @ weight + bias`. The result is contiguous."""
    inputs = _upcast(x)
    out = inputs.new_zeros(len(x), codes.shape[0 if transpose else 1])
    for rows in _panels(codes):
        panel = _dequantize_rows(codes, grid, block, rows).to(inputs.dtype)
        if transpose:
            out[:, rows] = inputs @ panel.T
        else:
            out.addmm_(inputs[:, rows], panel)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    """Compute `x @ weight.T + bias`, after rounding `x` to FP8 in blocks of `INPUT_BLOCK`."""
    return matmul(rounded_input(x), codes, grid, bias, block, True).to(x.dtype)


def rounded_input(x: Tensor) -> Tensor:
    """Round `x` to FP8 in blocks of `INPUT_BLOCK`, and return the rounded values in float32."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    grid = x.new_empty(grid_shape(x.shape, INPUT_BLOCK), dtype=torch.float32)
    quantize(x, INPUT_BLOCK, codes, grid)
    return _dequantize_rows(codes, grid, INPUT_BLOCK, slice(0, len(x)))


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Compute `activation(gate) * up` for contiguous tensors of the same shape."""
    return _activate(_upcast(gate), activation).mul_(up).to(gate.dtype)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gated` with respect to `gate` and `up`."""
    upcast_gate, activation_grad = _upcast(gate), _upcast(grad) * up
    if activation == "silu":
        gate_grad = torch.ops.aten.silu_backward(activation_grad, upcast_gate)
    else:
        gate_grad = torch.ops.aten.gelu_backward(activation_grad, upcast_gate, approximate=_approximation(activation))
    return gate_grad.to(gate.dtype), _activate(upcast_gate, activation).mul_(grad).to(up.dtype)


def _activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=_approximation(activation))


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _panels(matrix: Tensor, multiple: int = 1) -> Iterator[slice]:
    """Split the rows of a matrix into slices of about `PANEL_SIZE` values, each a multiple of `multiple` rows."""
    step = max(PANEL_SIZE // (matrix.shape[1] * multiple), 1) * multiple
    return (slice(start, min(start + step, len(matrix))) for start in range(0, len(matrix), step))


def _dequantize_rows(codes: Tensor, grid: Tensor, block: Block, rows: slice) -> Tensor:
    return codes[rows].float().mul_(_expand_scales(grid, block, rows, codes.shape[1]))


def _expand_scales(grid: Tensor, block: Block, rows: slice, columns: int) -> Tensor:
    """Return the scale of every weight in these rows, with the shape [rows, columns]."""
    by_row = float_scales(grid[torch.arange(rows.start, rows.stop, device=grid.device) // block[0]])
    return by_row[:, :, None].expand(-1, -1, block[1]).flatten(1)[:, :columns]
