"""The advantage estimator and the losses of PPO, as pure functions.

Entries outside the mask are ignored, even if they are NaN. Results are in at least float32.
"""

import torch
from torch import Tensor


@torch.no_grad()
def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """Compute advantages and returns by generalized advantage estimation (GAE).

    See Schulman et al. (2015), "High-Dimensional Continuous Control Using Generalized Advantage Estimation". Every row
    is one episode. Masked tokens are skipped wherever they are, so tool output may lie in the middle of a row.

    Args:
        rewards: The reward for every token, of shape (batch, tokens).
        values: Shape (batch, tokens). `values[:, t]` is the value of the state before token t.
        mask: Shape (batch, tokens). It is nonzero for the tokens that the policy chose.
        gamma: The discount factor, from 0 to 1.
        lam: GAE's lambda, from 0 (one-step TD errors) to 1 (Monte Carlo returns).

    Returns:
        The advantages, and the returns that are the value head's targets. Both have shape (batch, tokens), are 0
        outside the mask, and have no gradient.

    Raises:
        ValueError: If the shapes differ, or `gamma` or `lam` is out of range.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"`gamma` and `lam` must be from 0 to 1, not {gamma} and {lam}.")
    mask, rewards, values = _masked(mask, rewards=rewards, values=values)
    advantages = torch.zeros_like(rewards + values)
    next_value = running = advantages.new_zeros(mask.shape[:-1])
    for step in reversed(range(mask.shape[-1])):
        td_error = rewards[..., step] + gamma * next_value - values[..., step]
        running = torch.where(mask[..., step], td_error + gamma * lam * running, running)
        next_value = torch.where(mask[..., step], values[..., step], next_value)
        advantages[..., step] = running
    advantages = advantages.where(mask, 0)
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor | None = None, *, shift_mean: bool = True) -> Tensor:
    """Normalize values, usually advantages, to a mean of 0 and a sample variance of 1 over all unmasked tokens.

    Args:
        values: A tensor of any shape, usually (batch, tokens).
        mask: Has the shape of `values`, and is nonzero for the entries that count. None counts them all.
        shift_mean: If False, the original mean is kept and only the variance is normalized.

    Returns:
        A tensor with the shape of `values`, which is 0 outside the mask.

    Raises:
        ValueError: If the shapes differ.
    """
    mask, values = _masked(torch.ones_like(values) if mask is None else mask, values=values)
    mean = _mean(values, mask)
    centered = (values - mean).where(mask, 0)
    # Centering twice removes the rounding error of the mean, which the next line would scale up.
    centered = (centered - _mean(centered, mask)).where(mask, 0)
    whitened = centered * torch.rsqrt(centered.square().sum() / (mask.sum() - 1).clamp(min=1) + 1e-8)
    return whitened if shift_mean else (whitened + mean).where(mask, 0)


def clipped_value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, *, clip_range: float = 0.2
) -> Tensor:
    """Compute PPO's clipped value loss, `max((values - returns)^2, (clipped_values - returns)^2) / 2`.

    PPO is from Schulman et al. (2017), "Proximal Policy Optimization Algorithms". Value clipping comes from its
    reference code, and is described by Engstrom et al. (2020), "Implementation Matters in Deep Policy Gradients".

    Args:
        values: The current value estimates, of shape (batch, tokens). Only these get a gradient.
        old_values: The estimates at rollout time, of shape (batch, tokens).
        returns: The targets from `generalized_advantages`, of shape (batch, tokens).
        mask: Shape (batch, tokens). It is nonzero for the tokens that count.
        clip_range: How far the clipped values may be from `old_values`.

    Returns:
        The mean loss over the unmasked tokens, as a scalar. It is 0 if there are none.

    Raises:
        ValueError: If the shapes differ, or `clip_range` is negative.
    """
    _check_range(clip_range)
    mask, values, old, returns = _masked(mask, values=values, old_values=old_values.detach(), returns=returns.detach())
    clipped = values.clamp(old - clip_range, old + clip_range)
    return _mean(torch.maximum((values - returns).square(), (clipped - returns).square()), mask) / 2


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, *, clip_range: float = 0.2
) -> Tensor:
    """Compute PPO's clipped policy loss, `-min(ratio * advantages, clip(ratio) * advantages)`.

    The ratio is `exp(logprobs - old_logprobs)`. This is the negated surrogate objective of Schulman et al. (2017),
    "Proximal Policy Optimization Algorithms".

    Args:
        logprobs: The current policy's log-probabilities, of shape (batch, tokens). Only these get a gradient.
        old_logprobs: The log-probabilities at rollout time, of shape (batch, tokens).
        advantages: The advantages, of shape (batch, tokens).
        mask: Shape (batch, tokens). It is nonzero for the tokens that count.
        clip_range: The ratio is clipped to within this distance of 1.

    Returns:
        The mean loss over the unmasked tokens, as a scalar. It is 0 if there are none.

    Raises:
        ValueError: If the shapes differ, or `clip_range` is negative.
    """
    _check_range(clip_range)
    mask, new, old, advantages = _masked(
        mask, logprobs=logprobs, old_logprobs=old_logprobs.detach(), advantages=advantages.detach()
    )
    ratio = (new - old).clamp(max=80).exp()  # An infinite ratio would give NaN even where it is clipped.
    return -_mean(torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages), mask)


def _masked(mask: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Check the shapes, and return the boolean mask followed by the tensors, in at least float32 and 0 outside it."""
    for name, tensor in tensors.items():
        if tensor.shape != mask.shape:
            raise ValueError(f"`{name}` has the shape {list(tensor.shape)}, and `mask` has {list(mask.shape)}.")
    mask = mask.bool()
    promoted = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors.values())
    return [mask, *(tensor.where(mask, 0) for tensor in promoted)]


def _mean(masked: Tensor, mask: Tensor) -> Tensor:
    return masked.sum() / mask.sum().clamp(min=1)


def _check_range(clip_range: float) -> None:
    if not clip_range >= 0:
        raise ValueError(f"`clip_range` must be 0 or more, not {clip_range}.")
