"""An output head that computes in float32, whatever its weight's dtype and the autocast block around it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...errors import InputError
from . import onednn

# This many of the head's weights are held in float32 at a time. A CPU's block stays in its cache.
_CPU_BLOCK_WEIGHTS, _GPU_BLOCK_WEIGHTS = 2**20, 2**22


def float32_forward(head: nn.Module, copy: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Return a forward for `head` that gives float32 logits, or raise an `InputError` if it is no plain layer.

    A `copy` of its weight is read in that one's place.
    """
    if type(head) is not nn.Linear:
        raise InputError("`cast_lm_head_to_fp32` needs an output head that is neither adapted nor quantized.")

    def forward(hidden: Tensor) -> Tensor:
        weight = head.weight if copy is None else copy
        logits = _Float32Product.apply(hidden.flatten(0, -2), weight)  # type: ignore[no-untyped-call]
        result: Tensor = (logits if head.bias is None else logits + head.bias.float()).unflatten(0, hidden.shape[:-1])
        return result

    return forward


def exact_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a plain copy of a weight, a block at a time. It is in `dtype` if that loses nothing."""
    copy = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for block in _blocks(weight):
        copy[block] = values = weight[block].clone()
        if dtype != weight.dtype and not torch.equal(copy[block].to(weight.dtype), values):
            del copy
            return exact_copy(weight, weight.dtype)
    return copy


def _blocks(weight: Tensor) -> Iterator[slice]:
    rows = max((_CPU_BLOCK_WEIGHTS if weight.is_cpu else _GPU_BLOCK_WEIGHTS) // weight.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(weight), rows))


class _Float32Product(torch.autograd.Function):
    """Equals `rows.float() @ weight.float().T`, and never holds a float32 copy of the whole weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        rows, logits = rows.float(), rows.new_empty(len(rows), len(weight), dtype=torch.float32)
        with torch.autocast(rows.device.type, enabled=False):
            for block in _blocks(weight):
                values = weight[block].float()
                logits[:, block] = (
                    onednn.product(rows, values) if len(rows) and onednn.suits(values) else rows @ values.T
                )
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows = torch.zeros_like(rows, dtype=torch.float32)
        for_weight = rows.new_empty(weight.shape, dtype=weight.dtype) if ctx.needs_input_grad[1] else None
        with torch.autocast(rows.device.type, enabled=False):  # A frozen head's backward runs inside autocast.
            for block in _blocks(weight):
                for_rows.addmm_(grad[:, block], weight[block].float())
                if for_weight is not None:
                    for_weight[block] = grad[:, block].T @ rows.float()
        return for_rows.to(rows.dtype), for_weight
