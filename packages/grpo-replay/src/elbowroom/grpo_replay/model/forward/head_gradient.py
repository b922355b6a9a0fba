"""Log-probabilities through a trainable head on a CPU, with only one gradient of the head's size at a time.

Plain autograd makes such a gradient for each chunk, and holds their sum until a tied embedding's is ready too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .head import OutputHead
from .linear import is_bare_linear
from .logprobs import chunk_tokens, score_chunk


def has_plain_trainable_weight(head: OutputHead) -> bool:
    """Tell whether `trainable_head_logprobs` can take this head. Ask before any fast forward is put on it."""
    layer = head.projection
    if not is_bare_linear(layer) or layer.bias is not None:
        return False
    is_ordinary = type(layer.weight) is nn.Parameter or hasattr(layer.weight, "is_streamed")
    return is_ordinary and layer.weight.is_cpu and layer.weight.requires_grad and layer.weight.itemsize >= 4


def trainable_head_logprobs(
    rows: Tensor, head: OutputHead, targets: Tensor, *, temperature: float, entropy_grad: bool
) -> tuple[Tensor, Tensor]:
    """Equal `chunked_logprobs` for rows of [tokens, width]. Backward adds to the head's `grad` before it goes on."""

    def score(inputs: Tensor) -> Any:
        return _Scores.apply(inputs, head.projection.weight, targets[:, None], head, temperature, entropy_grad)  # type: ignore[no-untyped-call]

    logps, entropy = _BackwardApart.apply(rows, score) if rows.requires_grad else score(rows)  # type: ignore[no-untyped-call]
    return logps, entropy if entropy_grad else entropy.detach()


class _Scores(torch.autograd.Function):
    """Scores a chunk at a time. Backward computes each chunk's logits again, and sums into one gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, targets: Tensor, head: OutputHead, *options: Any) -> Any:
        ctx.save_for_backward(rows, weight, targets)
        ctx.head, ctx.options, ctx.size = head, options, chunk_tokens(head.out_features, is_cpu=True)
        chunks = zip(rows.split(ctx.size), targets.split(ctx.size), strict=True)
        return tuple(map(torch.cat, zip(*(score_chunk(*chunk, head, *options) for chunk in chunks), strict=True)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logps: Tensor, grad_entropy: Tensor) -> Any:
        rows, weight, targets = ctx.saved_tensors
        # Zeros are in the RSS at once, so a memory budget sees them before the next allocation.
        for_rows, for_weight = torch.empty_like(rows), torch.zeros_like(weight)
        for start in range(0, len(rows), ctx.size):
            chunk = slice(start, start + ctx.size)
            projected = ctx.head.projection(rows[chunk]).requires_grad_()  # This is [tokens, vocabulary].
            with torch.enable_grad():
                logps, entropy = score_chunk(projected, targets[chunk], ctx.head.finish, *ctx.options)
                total = (logps * grad_logps[chunk]).sum() + (entropy * grad_entropy[chunk]).sum()
            (gradient,) = torch.autograd.grad(total, projected)
            del projected
            for_rows[chunk] = gradient @ weight
            for_weight.addmm_(gradient.t(), rows[chunk])
        return for_rows, for_weight, None, None, None, None


class _BackwardApart(torch.autograd.Function):
    """Runs `function` in a graph of its own, so that its weights' gradients are accumulated when its backward ends."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, function: Any) -> Any:
        with torch.enable_grad():
            ctx.rows = rows.detach().requires_grad_()
            ctx.outputs = function(ctx.rows)
        return tuple(output.detach() for output in ctx.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        rows, outputs = vars(ctx).pop("rows"), vars(ctx).pop("outputs")
        torch.autograd.backward(outputs, grads)
        return rows.grad, None
