"""What a value head is for. Tensors are (rows, tokens). Whatever lies outside `mask` is ignored, even NaN."""

import torch
from torch import Tensor


@torch.no_grad()
def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """GAE's advantages, and the returns that values should learn. `values[:, t]` is that of the state before token t.

    Masked tokens are stepped over, wherever they are, and get 0. An episode ends with its row.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"`gamma` and `lam` must be from 0 to 1, not {gamma} and {lam}.")
    mask, rewards, values = _masked(mask, rewards=rewards, values=values)
    advantages = torch.zeros_like(rewards + values)
    next_value = running = advantages.new_zeros(mask.shape[:-1])
    for step in reversed(range(mask.shape[-1])):
        surprise = rewards[..., step] + gamma * next_value - values[..., step]
        running = torch.where(mask[..., step], surprise + gamma * lam * running, running)
        next_value = torch.where(mask[..., step], values[..., step], next_value)
        advantages[..., step] = running
    advantages = advantages.where(mask, 0)
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor | None = None, *, shift_mean: bool = True) -> Tensor:
    """To a mean of 0 and a sample variance of 1, over all tokens. With `shift_mean=False` the mean stays."""
    mask, values = _masked(torch.ones_like(values) if mask is None else mask, values=values)
    mean = _mean(values, mask)
    centred = (values - mean).where(mask, 0)
    centred = (centred - _mean(centred, mask)).where(mask, 0)  # or the mean's rounding would be scaled up
    whitened = centred * torch.rsqrt(centred.square().sum() / (mask.sum() - 1).clamp(min=1) + 1e-8)
    return whitened if shift_mean else (whitened + mean).where(mask, 0)


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, *, clip_range: float = 0.2
) -> Tensor:
    """The mean of half the larger squared error: that of `values`, or of those held within `clip_range` of the old."""
    _check_range(clip_range)
    mask, values, old, returns = _masked(mask, values=values, old_values=old_values.detach(), returns=returns.detach())
    clipped = values.clamp(old - clip_range, old + clip_range)
    return _mean(torch.maximum((values - returns).square(), (clipped - returns).square()), mask) / 2


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, *, clip_range: float = 0.2
) -> Tensor:
    """The mean of `-min(ratio * A, clip(ratio) * A)`, where `ratio = exp(logprobs - old_logprobs)`."""
    _check_range(clip_range)
    mask, new, old, advantages = _masked(
        mask, logprobs=logprobs, old_logprobs=old_logprobs.detach(), advantages=advantages.detach()
    )
    ratio = (new - old).clamp(max=80).exp()  # an infinite one would give NaN even where it is clipped
    return -_mean(torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages), mask)


def _masked(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """The mask, and each tensor in at least float32 with 0 outside it."""
    for name, tensor in tensors.items():
        if tensor.shape != mask.shape:
            raise ValueError(f"`{name}` has the shape {list(tensor.shape)}, and `mask` has {list(mask.shape)}.")
    mask = mask.bool()
    return [
        mask,
        *(each.to(torch.promote_types(each.dtype, torch.float32)).where(mask, 0) for each in tensors.values()),
    ]


def _mean(masked: Tensor, mask: Tensor) -> Tensor:
    return masked.sum() / mask.sum().clamp(min=1)


def _check_range(clip_range: float) -> None:
    if not clip_range >= 0:
        raise ValueError(f"`clip_range` must be 0 or more, not {clip_range}.")
