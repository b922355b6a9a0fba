"""Plain PyTorch, for any device. It works through a weight a panel of rows at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import E4M3_MAX, Block, float_scales, grid_shape, pieces

INPUT_BLOCK = (1, 128)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_PANEL = 2**19  # weights


def quantize(weight: Tensor, block: Block, codes: Tensor, grid: Tensor) -> None:
    for rows in _panels(weight, multiple=block[0]):
        panel = weight[rows].float()
        blocks = slice(rows.start // block[0], pieces(rows.stop, block[0]))
        grid[blocks] = scales_of(panel.abs(), block)
        codes[rows] = (panel / _spread(grid, block, rows, weight.shape[1])).clamp_(-E4M3_MAX, E4M3_MAX)


def scales_of(magnitudes: Tensor, block: Block) -> Tensor:
    """Each block's largest magnitude becomes the largest code. A block of zeros gets the scale 1."""
    rows, columns = grid_shape(magnitudes.shape, block)
    padding = (0, columns * block[1] - magnitudes.shape[1], 0, rows * block[0] - magnitudes.shape[0])
    padded = F.pad(magnitudes, padding) if any(padding) else magnitudes
    largest = padded.reshape(rows, block[0], columns, block[1]).amax((1, 3))
    # By a tensor, as CUDA turns division by a number into multiplication, which rounds differently.
    scales = (largest / largest.new_full((), E4M3_MAX)).clamp_(min=torch.finfo(torch.float32).tiny)
    return scales.masked_fill_(largest == 0, 1.0)


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    for rows in _panels(codes):
        out[rows] = _widened(codes, grid, block, rows)


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = wide.new_zeros(len(x), codes.shape[0 if transpose else 1])
    for rows in _panels(codes):
        panel = _widened(codes, grid, block, rows).to(wide.dtype)
        if transpose:
            out[:, rows] = wide @ panel.T
        else:
            out.addmm_(wide[:, rows], panel)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    return matmul(rounded_input(x), codes, grid, bias, block, True).to(x.dtype)


def rounded_input(x: Tensor) -> Tensor:
    """float32."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    grid = x.new_empty(grid_shape(x.shape, INPUT_BLOCK), dtype=torch.float32)
    quantize(x, INPUT_BLOCK, codes, grid)
    return _widened(codes, grid, INPUT_BLOCK, slice(0, len(x)))


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activate(_widen(gate), activation).mul_(up).to(gate.dtype)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    wide_gate, for_activation = _widen(gate), _widen(grad) * up
    if activation == "silu":
        for_gate = torch.ops.aten.silu_backward(for_activation, wide_gate)
    else:
        for_gate = torch.ops.aten.gelu_backward(for_activation, wide_gate, approximate=_approximation(activation))
    return for_gate.to(gate.dtype), _activate(wide_gate, activation).mul_(grad).to(up.dtype)


def _activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=_approximation(activation))


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _panels(matrix: Tensor, multiple: int = 1) -> Iterator[slice]:
    step = max(_PANEL // (matrix.shape[1] * multiple), 1) * multiple
    return (slice(start, min(start + step, len(matrix))) for start in range(0, len(matrix), step))


def _widened(codes: Tensor, grid: Tensor, block: Block, rows: slice) -> Tensor:
    return codes[rows].float().mul_(_spread(grid, block, rows, codes.shape[1]))


def _spread(grid: Tensor, block: Block, rows: slice, columns: int) -> Tensor:
    """[rows, columns]: each weight's scale."""
    by_row = float_scales(grid[torch.arange(rows.start, rows.stop, device=grid.device) // block[0]])
    return by_row[:, :, None].expand(-1, -1, block[1]).flatten(1)[:, :columns]
