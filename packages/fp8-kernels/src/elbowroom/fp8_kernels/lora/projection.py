"""The forward and the explicit backward of one frozen linear layer with at most one LoRA adapter."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import operators
from ..layout import Block


class Tensors(NamedTuple):
    """A projection's tensors. `grid` is None for an unquantized weight. `down` and `up` are LoRA's A and B."""

    weight: Tensor
    grid: Tensor | None
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    up_bias: Tensor | None = None


class Settings(NamedTuple):
    """A projection's options. `block` is None for an unquantized weight."""

    block: Block | None
    quantize_input: bool = False
    scaling: float = 1.0
    dropout: float = 0.0


class Saved(NamedTuple):
    """The intermediates that backward needs: the [rows, rank] output of A, and the dropout mask."""

    low_rank: Tensor | None
    mask: Tensor | None


class Projection(NamedTuple):
    """A frozen linear layer with at most one LoRA adapter."""

    tensors: Tensors
    settings: Settings

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        """Return the output for an `x` of shape [rows, inputs], and the tensors to save for backward."""
        _, _, bias, down, up, up_bias = self.tensors
        out = self._base(x, bias, transpose=True)
        if down is None or up is None:
            return out, Saved(None, None)
        dtype, (_, _, scaling, dropout) = _adapter_dtype(x), self.settings
        dropped, mask = torch.native_dropout(x.to(dtype), dropout, True) if dropout else (x.to(dtype), None)
        low_rank = F.linear(dropped, down.to(dtype))
        out = out.to(dtype).addmm_(low_rank, up.to(dtype).T, alpha=scaling)
        if up_bias is not None:
            out.add_(up_bias, alpha=scaling)
        return out.to(x.dtype), Saved(low_rank, mask)

    def backward(
        self, grad: Tensor, x: Tensor | None, saved: Saved, needs_x_grad: bool, needs_grad: Tensors
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Return the gradient of `x`, and a list with the gradient or None for each field of `Tensors`.

        `needs_grad` holds a boolean in place of each tensor. `x` is only needed for the gradient of A.
        """
        _, _, bias, down, up, up_bias = self.tensors
        low_rank, mask = saved
        dtype, (_, _, scaling, dropout) = _adapter_dtype(grad), self.settings
        x_grad = self._base(grad, None, transpose=False) if needs_x_grad else None
        grads: dict[str, Tensor] = {}
        if bias is not None and needs_grad.bias:
            grads["bias"] = grad.sum(0, dtype=bias.dtype)
        if up_bias is not None and needs_grad.up_bias:
            grads["up_bias"] = grad.sum(0, dtype=up_bias.dtype).mul_(scaling)

        if down is not None and up is not None and low_rank is not None:
            adapter_grad = grad.to(dtype)
            # Dropout's scale is applied here, where the tensor is small.
            low_rank_grad = (adapter_grad @ up.to(dtype)).mul_(scaling / (1 - dropout))
            if needs_grad.up:
                grads["up"] = (adapter_grad.T @ low_rank).to(up.dtype).mul_(scaling)
            if needs_grad.down:
                assert x is not None
                grads["down"] = (low_rank_grad.T @ (x if mask is None else x * mask).to(dtype)).to(down.dtype)
            if x_grad is not None:
                x_grad = x_grad.to(dtype)
                if mask is None:
                    x_grad.addmm_(low_rank_grad, down.to(dtype))
                else:
                    x_grad.addcmul_(low_rank_grad @ down.to(dtype), mask)
        return x_grad, [grads.get(name) for name in Tensors._fields]

    def _base(self, x: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
        """Multiply by the frozen weight: `x @ weight.T + bias` if `transpose`, else `x @ weight + bias`."""
        weight, grid = self.tensors[:2]
        if grid is None:
            weight = weight.to(x.dtype)  # The dtypes differ only under autocast.
            return F.linear(x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype))
        fp8_input = transpose and self.settings.quantize_input
        return operators.eager_matmul(x, weight, weight.dtype, grid, self.settings.block, transpose, bias, fp8_input)


def _adapter_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of LoRA's products: the input's, but at least float32 on a CPU, where 16 bits are slow."""
    return torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
