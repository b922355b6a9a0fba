"""One frozen linear layer with at most one adapter: its forward and its gradients, written out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import operators
from ..layout import Block


class Tensors(NamedTuple):
    weight: Tensor
    grid: Tensor | None  # None for a wide weight
    bias: Tensor | None
    down: Tensor | None = None  # A
    up: Tensor | None = None  # B
    up_bias: Tensor | None = None


class Settings(NamedTuple):
    block: Block | None
    quantize_input: bool = False
    scaling: float = 1.0
    dropout: float = 0.0


class Kept(NamedTuple):
    """What backward needs besides the input and the parameters."""

    low_rank: Tensor | None  # [rows, rank]
    mask: Tensor | None  # of dropout


class Projection(NamedTuple):
    tensors: Tensors
    settings: Settings

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        """`x` is [rows, inputs]."""
        _, _, bias, down, up, up_bias = self.tensors
        out = self._base(x, bias, transpose=True)
        if down is None or up is None:
            return out, Kept(None, None)
        dtype, (_, _, scaling, dropout) = _adapter_dtype(x), self.settings
        dropped, mask = torch.native_dropout(x.to(dtype), dropout, True) if dropout else (x.to(dtype), None)
        low_rank = F.linear(dropped, down.to(dtype))
        out = out.to(dtype).addmm_(low_rank, up.to(dtype).T, alpha=scaling)
        if up_bias is not None:
            out.add_(up_bias, alpha=scaling)
        return out.to(x.dtype), Kept(low_rank, mask)

    def backward(
        self, grad: Tensor, x: Tensor | None, kept: Kept, for_x: bool, wanted: Sequence[bool]
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """The gradient of `x`, and those of the `wanted` tensors. `x` is needed only for A's."""
        _, _, bias, down, up, up_bias = self.tensors
        _, _, for_bias, for_down, for_up, for_up_bias = wanted
        dtype, (_, _, scaling, dropout) = _adapter_dtype(grad), self.settings
        x_grad = self._base(grad, None, transpose=False) if for_x else None
        grads: dict[str, Tensor] = {}
        if bias is not None and for_bias:
            grads["bias"] = grad.sum(0, dtype=bias.dtype)
        if up_bias is not None and for_up_bias:
            grads["up_bias"] = grad.sum(0, dtype=up_bias.dtype).mul_(scaling)

        if down is not None and up is not None and kept.low_rank is not None:
            adapter_grad = grad.to(dtype)
            # Dropout's own scale is applied here, where the tensor is small.
            low_rank_grad = (adapter_grad @ up.to(dtype)).mul_(scaling / (1 - dropout))
            if for_up:
                grads["up"] = (adapter_grad.T @ kept.low_rank).to(up.dtype).mul_(scaling)
            if for_down:
                assert x is not None
                grads["down"] = (low_rank_grad.T @ (x if kept.mask is None else x * kept.mask).to(dtype)).to(down.dtype)
            if x_grad is not None and kept.mask is None:
                x_grad = x_grad.to(dtype).addmm_(low_rank_grad, down.to(dtype))
            elif x_grad is not None and kept.mask is not None:
                x_grad = x_grad.to(dtype).addcmul_(low_rank_grad @ down.to(dtype), kept.mask)
        return x_grad, [grads.get(name) for name in Tensors._fields]

    def _base(self, x: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
        weight, grid = self.tensors[:2]
        if grid is None:
            weight = weight.to(x.dtype)  # differs only under autocast
            return F.linear(x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype))
        fp8_input = transpose and self.settings.quantize_input
        return operators.eager_matmul(x, weight, weight.dtype, grid, self.settings.block, transpose, bias, fp8_input)


def _adapter_dtype(x: Tensor) -> torch.dtype:
    """The input's, as under autocast. Many CPUs have no instructions for a narrow one."""
    return torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
