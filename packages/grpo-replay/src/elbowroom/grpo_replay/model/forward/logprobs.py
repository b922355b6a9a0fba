"""Log-probabilities and entropy from hidden states, a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]

# A chunk has this many logits. On a CPU, 16 MiB stay under the size from which glibc maps and faults in fresh
# pages for each tensor. A GPU needs several hundred rows to fill its matrix units.
_CPU_CHUNK_LOGITS = 4 * 2**20
_GPU_CHUNK_LOGITS = 64 * 2**20
_FEWEST_CHUNK_TOKENS = 64  # With fewer, the time goes to reading the head's weight.


def chunked_logprobs(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    chunk_size: int | None = None,
    entropy_grad: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute log-probabilities and entropy without ever holding the logits of all tokens. It equals:

        logps = (head(hidden).float() / temperature).log_softmax(-1)
        logps.gather(-1, targets[..., None])[..., 0], -(logps.exp() * logps).sum(-1)

    Args:
        hidden: The last hidden states, [..., width].
        head: Maps [tokens, width] to logits of [tokens, vocabulary], as a model's `lm_head` does.
        targets: The token ids to score, [...].
        temperature: Divides the logits.
        chunk_size: The tokens whose logits are held at once, in forward and in backward. If None, it is chosen
            from the device and the vocabulary's size.
        entropy_grad: Whether the entropy has a gradient.

    Returns:
        Each target's log-probability and each position's entropy, both float32 and of shape [...].

    Raises:
        ValueError: The shapes do not match, or `temperature` or `chunk_size` is not positive.
    """
    if hidden.shape[:-1] != targets.shape or not targets.numel():
        raise ValueError(f"`hidden` {list(hidden.shape)} does not match `targets` {list(targets.shape)}.")
    if temperature <= 0 or (chunk_size is not None and chunk_size < 1):
        raise ValueError(f"`temperature` ({temperature}) and `chunk_size` ({chunk_size}) must be positive.")
    rows, flat_targets = hidden.flatten(0, -2), targets.reshape(-1, 1)
    if chunk_size is None:
        chunk_size = chunk_tokens(getattr(head, "out_features", None), hidden.is_cpu)

    # A plain callable may hide trainable weights, so only a module counts as frozen.
    frozen = isinstance(head, nn.Module) and not any(p.requires_grad for p in head.parameters())
    pieces = []
    for chunk in zip(rows.split(chunk_size), flat_targets.split(chunk_size), strict=True):
        if not torch.is_grad_enabled():
            pieces.append(score_chunk(*chunk, head, temperature, False))
        elif frozen and not entropy_grad:
            pieces.append(_FrozenHeadScores.apply(*chunk, head, temperature))  # type: ignore[no-untyped-call]
        else:
            pieces.append(checkpoint(score_chunk, *chunk, head, temperature, entropy_grad, use_reentrant=False))
    logps, entropy = (torch.cat(column).view(targets.shape) for column in zip(*pieces, strict=True))
    return logps, entropy


def chunk_tokens(vocabulary: int | None, is_cpu: bool) -> int:
    """Return the default number of tokens whose logits are held at once."""
    logits = _CPU_CHUNK_LOGITS if is_cpu else _GPU_CHUNK_LOGITS
    return max(logits // vocabulary, _FEWEST_CHUNK_TOKENS) if vocabulary else _FEWEST_CHUNK_TOKENS


def scaled_log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Return float32 log-probabilities after temperature. Rollout and training both take every ratio from these."""
    if temperature != 1:
        logits = logits.float() / temperature
    return logits.log_softmax(-1, dtype=torch.float32)


def probs_of(logps: Tensor) -> Tensor:
    """Return `logps.exp()` for whole rows. On a CPU, a softmax gives that five times as fast."""
    return logps.softmax(-1) if logps.is_cpu else logps.exp()


def entropy_of(probs: Tensor, logps: Tensor) -> Tensor:
    # `nansum` is for a token whose logit is -inf, which gives 0 * -inf.
    return -(probs * logps).nansum(-1)


def score_chunk(hidden: Tensor, targets: Tensor, head: Head, temperature: float, entropy_grad: bool) -> Any:
    """Return one chunk's log-probabilities of `targets`, and its entropy, each of [tokens]."""
    logps = scaled_log_softmax(head(hidden), temperature)
    if not entropy_grad:  # In place, the product needs no third tensor of [tokens, vocabulary].
        return logps.gather(1, targets)[:, 0], -probs_of(logps.detach()).mul_(logps.detach()).nansum(-1)
    spread = logps.clamp(min=torch.finfo(logps.dtype).min)
    return logps.gather(1, targets)[:, 0], entropy_of(spread.exp(), spread)


class _FrozenHeadScores(torch.autograd.Function):
    """`score_chunk` for a frozen head, with two products with the head instead of three.

    A token's log-probability depends on its own hidden state alone. So its gradient, [tokens, width], is taken while
    the logits are at hand, and backward only scales it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head, temperature: float) -> Any:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            logits = head(hidden)
        edge, dtype = get_gradient_edge(logits), logits.dtype
        logps = scaled_log_softmax(logits, temperature)
        del logits  # Only two tensors of [tokens, vocabulary] are held at a time.
        probs, chosen = probs_of(logps), logps.gather(1, targets)
        entropy = -logps.mul_(probs).nansum(-1)
        del logps
        probs.scatter_(1, targets, chosen.expm1())  # This is probs - one_hot, minus the gradient in scaled logits.
        (gradient,) = torch.autograd.grad([edge], hidden, [probs.to(dtype)])
        ctx.save_for_backward(gradient)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen[:, 0], entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logps: Tensor, _: Tensor) -> Any:
        (gradient,) = ctx.saved_tensors
        return (gradient * (grad_logps / -ctx.temperature)[:, None]).to(gradient.dtype), None, None, None
