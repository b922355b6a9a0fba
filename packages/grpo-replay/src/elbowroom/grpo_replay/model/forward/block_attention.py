"""Attention over a packed row. It computes only the blocks that are seen, and saves what flash attention saves."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention import Scoring, suits_triton
from .blocks import Block
from .sdpa_attention import sdpa_attention, suits_sdpa
from .tiled_attention import TiledAttention


class BlockAttention:
    """The `Attention` of one row whose queries see `blocks`. All layers of a forward pass share it."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = list(blocks)
        self._tiled = TiledAttention(self._blocks)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        is_triton = suits_triton(query.device, query.dtype, key.shape[3], value.shape[3]) and not scoring.dropout
        if query.is_cuda and not is_triton and query.itemsize <= 4 and suits_sdpa(self._blocks, scoring):
            return sdpa_attention(self._blocks, query, key, value, scoring)
        backend = self._triton if is_triton else self._tiled
        by_token = (tensor.squeeze(0).transpose(0, 1).contiguous() for tensor in (query, key, value))
        with torch.autocast(query.device.type, enabled=False):
            output: Tensor = _Attend.apply(*by_token, scoring.sinks, scoring, backend)  # type: ignore[no-untyped-call]
        return output[None]

    @cached_property
    def _triton(self) -> Any:
        from .triton_attention import TritonAttention

        return TritonAttention(self._blocks)


class _Attend(torch.autograd.Function):
    """Attention on tensors of [tokens, heads, width]. A backend's forward also gives each log-sum-exp, [tokens, heads].

    A sink is one more key, whose value is zero. So it only raises the log-sum-exp, and the backends need not know it.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, backend: Any
    ) -> Tensor:
        # Backward draws the same dropout again from this seed.
        ctx.seed = int(torch.randint(2**62, (), device="cpu")) if scoring.dropout else 0
        output, log_sum = backend.forward(query, key, value, scoring, ctx.seed)
        if sinks is not None:
            without_sinks, log_sum = log_sum, torch.logaddexp(log_sum, sinks.to(log_sum.dtype))
            output *= (without_sinks - log_sum).exp_()[..., None]
        result: Tensor = output.to(value.dtype)
        ctx.save_for_backward(query, key, value, result, log_sum, sinks)
        ctx.scoring, ctx.backend = scoring, backend
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, output, log_sum, sinks = ctx.saved_tensors
        saved = (tensor.contiguous() for tensor in (grad, query, key, value, output, log_sum))
        with torch.autocast(query.device.type, enabled=False):
            grads, for_sinks = ctx.backend.backward(*saved, ctx.scoring, ctx.seed), None
            if ctx.needs_input_grad[3]:
                mean = (grad.to(log_sum.dtype) * output).sum(-1)
                for_sinks = -((sinks - log_sum).exp() * mean).sum(0).to(sinks.dtype)
        return *(part.to(value.dtype) for part in grads), for_sinks, None, None
