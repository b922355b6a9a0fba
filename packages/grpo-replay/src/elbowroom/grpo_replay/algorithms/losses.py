"""The policy losses. Tensors are [completions, tokens] unless noted, padded on the right."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import GRPOConfig
from ..config.settings import LossSettings

_LARGEST_REPLAY_RATIO = 2.0
_VESPO_LOG_RATIOS = math.log(1e-8), 20.0


class PolicyLoss(NamedTuple):
    """The result of `policy_loss`. All but the loss are detached, [completions, tokens], and zero outside the mask.

    Attributes:
        loss: The scalar to call `backward` on.
        kl: Each token's KL estimate.
        clipped_low: True where the lower clip took the gradient away.
        clipped_high: True where the upper clip acted.
    """

    loss: Tensor
    kl: Tensor
    clipped_low: Tensor
    clipped_high: Tensor


def kl_divergence(logps: Tensor, ref_logps: Tensor) -> Tensor:
    """Estimate KL(policy, reference) at each token as `exp(d) - d - 1`, where `d = ref_logps - logps`.

    This is the k3 estimator of Schulman's "Approximating KL Divergence" (2020), which GRPO uses.

    Args:
        logps: The policy's log-probabilities of the sampled tokens, in any shape.
        ref_logps: The reference model's, in the same shape.

    Returns:
        A tensor of that shape, which is never negative.
    """
    difference = ref_logps - logps
    return torch.expm1(difference) - difference


def policy_loss(
    logps: Tensor,
    old_logps: Tensor,
    advantages: Tensor,
    mask: Tensor,
    config: GRPOConfig | LossSettings,
    *,
    ref_logps: Tensor | None = None,
    step_completions: int | None = None,
    step_tokens: int | None = None,
    replayed: Tensor | None = None,
    weights: Tensor | None = None,
    sampling_logps: Tensor | None = None,
    entropy_mask: Tensor | None = None,
) -> PolicyLoss:
    """Compute the policy loss that `config.loss_type` names, plus `config.beta` times the KL penalty.

    - "grpo": PPO's clipped ratio, averaged over each completion first (DeepSeekMath, arXiv:2402.03300).
    - "dapo" and "bnpo": the same, averaged over all tokens of the step (DAPO, arXiv:2503.14476).
    - "dr_grpo": the same, divided by a constant length (Dr. GRPO, arXiv:2503.20783).
    - "cispo": REINFORCE with a clipped importance weight (MiniMax-M1, arXiv:2506.13585).
    - "sapo": a sigmoid gate in place of the clip (SAPO, arXiv:2511.20347).
    - "luspo": the clipped ratio, summed over each completion (LUSPO, arXiv:2602.05261).
    - "vespo": REINFORCE with a smooth weight for each completion (VESPO, arXiv:2602.10693).

    `importance_sampling_level="sequence"` takes one ratio for each completion (GSPO, arXiv:2507.18071).

    Args:
        logps: The policy's log-probability of each sampled token, [completions, tokens], padded on the right.
        old_logps: The same from the policy that sampled.
        advantages: [completions].
        mask: [completions, tokens], true for the tokens that count. Values outside it are ignored, even NaN.
        config: The options of the loss.
        ref_logps: The reference model's log-probabilities, [completions, tokens]. They are needed if `beta` is not 0.
        step_completions: For a micro-batch, the number of completions in the whole step, including masked ones.
        step_tokens: For a micro-batch, the number of unmasked tokens in the whole step. With both counts, the
            micro-batches' losses add up to the step's loss, however the step was split.
        replayed: [completions], true for those from a replay buffer. Their ratio is capped at 2 where the loss
            does not bound it.
        weights: Importance weights, [completions, tokens]. They multiply the objective, and not the KL penalty.
        sampling_logps: What `config.off_policy_mask_threshold` compares `logps` with, if that is not `old_logps`.
        entropy_mask: [completions, tokens], true for the tokens whose objective counts. It is needed if
            `config.top_entropy_quantile` is below 1, as that quantile is one of a whole step.

    Returns:
        A named tuple of the scalar `loss` and each token's `kl`, `clipped_low` and `clipped_high`.

    Raises:
        ValueError: The shapes do not match, or `ref_logps` or `entropy_mask` is needed and missing.
    """
    _check_shapes(logps, advantages, old_logps=old_logps, mask=mask, ref_logps=ref_logps, weights=weights)
    _check_shapes(logps, advantages, sampling_logps=sampling_logps, entropy_mask=entropy_mask)
    if config.top_entropy_quantile < 1 and entropy_mask is None:
        raise ValueError("`top_entropy_quantile` is below 1, so the loss needs `entropy_mask`.")
    mask = mask.bool()
    logps = logps.masked_fill(~mask, 0.0)
    token_log_ratio = logps - old_logps.masked_fill(~mask, 0.0)
    lengths = mask.sum(1, keepdim=True)
    log_ratio = token_log_ratio
    if config.importance_sampling_level == "sequence":
        log_ratio = token_log_ratio.sum(1, keepdim=True) / lengths.clamp(min=1)

    objective, divisor = _LOSSES[config.loss_type]
    if config.loss_type == "vespo":  # Its own weight takes the place of the importance weights.
        weights = vespo_weights(token_log_ratio, advantages, mask, weights, config) * (
            mask if weights is None else weights > 0
        )
    if replayed is not None:
        token_log_ratio = _cut_off(token_log_ratio, replayed)
        if objective is _clipped_ratio and config.delta is None:
            log_ratio = _cut_off(log_ratio, replayed & (advantages < 0))
    gain, clipped_low, clipped_high = objective(log_ratio.exp(), advantages[:, None], logps, config)
    token_losses, kl = -gain if weights is None else -gain * weights.where(mask, 0.0), torch.zeros_like(logps)
    if config.off_policy_mask_threshold is not None:
        fall = ((old_logps if sampling_logps is None else sampling_logps) - logps.detach()).where(mask, 0.0)
        is_close = fall.sum(1, keepdim=True) / lengths.clamp(min=1) <= config.off_policy_mask_threshold
        token_losses = token_losses * (is_close | (advantages[:, None] >= 0))
    if entropy_mask is not None:
        token_losses = token_losses * entropy_mask
    if config.beta:
        if ref_logps is None:
            raise ValueError(f"`beta` is {config.beta}, so the loss needs `ref_logps`.")
        kl = kl_divergence(logps, ref_logps.masked_fill(~mask, 0.0))
        if config.use_bias_correction_kl:
            kl = kl * token_log_ratio.exp()
        token_losses = token_losses + config.beta * kl

    counts = _Counts(
        lengths=lengths.clamp(min=1),
        completions=len(logps) if step_completions is None else step_completions,
        tokens=lengths.sum().clamp(min=1) if step_tokens is None else max(step_tokens, 1),
        max_length=config.max_completion_length or logps.shape[1],
    )
    loss = (token_losses * mask / divisor(counts)).sum()
    return PolicyLoss(loss, kl.detach(), clipped_low & mask, clipped_high & mask)


def importance_weights(
    logps: Tensor, sampling_logps: Tensor, advantages: Tensor, mask: Tensor, config: LossSettings
) -> Tensor:
    """Compute the bounded ratio of a policy to the one that sampled, for each token or for its whole completion.

    A masked token has the weight 0. "probability_mask" masks by the change in probability, as DPPO does. It also keeps
    the weight at 1 or more where the advantage is positive. If an update has made a
    good token unlikely, older samples hold no failure to show it, and its ratio would take away the only pull back.
    """
    level, bounding = config.vllm_importance_sampling_mode.split("_")
    log_ratio = (logps - sampling_logps).where(mask, 0.0)
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(mask) if level == "sequence" else log_ratio).exp()
    high = config.vllm_importance_sampling_clip_max or torch.finfo(ratio.dtype).max
    bounded = ratio.clamp(config.vllm_importance_sampling_clip_min, high)
    if level == "probability":
        change = (logps.exp() - sampling_logps.exp()) * advantages.sign()[:, None]
        bounded = bounded.clamp(min=1).where(advantages[:, None] > 0, bounded)
        return bounded.where(change <= config.max_probability_change, 0.0)
    return bounded if bounding == "truncate" else ratio.where(ratio == bounded, 0.0)


@torch.no_grad()
def vespo_weights(
    log_ratio: Tensor, advantages: Tensor, mask: Tensor, weights: Tensor | None, config: GRPOConfig | LossSettings
) -> Tensor:
    """Compute `w**k * exp(decay * (1 - w))`, [completions, 1], where `w` is a completion's whole probability ratio.

    Importance `weights` are a part of that ratio. A token whose weight is 0 is left out of it.
    """
    least, most = _VESPO_LOG_RATIOS
    log_ratio = log_ratio.clamp(-most, most)
    if weights is not None:
        log_ratio, mask = log_ratio + weights.log().clamp(least, most), mask & (weights > 0)
    log_w, is_negative = log_ratio.where(mask, 0.0).sum(1, keepdim=True).clamp(least, most), advantages[:, None] < 0
    k = torch.where(is_negative, config.vespo_k_neg, config.vespo_k_pos)
    decay = torch.where(is_negative, config.vespo_lambda_neg, config.vespo_lambda_pos).clamp(min=1e-4)
    return (k * log_w - decay * log_w.expm1()).exp().nan_to_num(0.0, 0.0, 0.0)


def _cut_off(log_ratio: Tensor, rows: Tensor) -> Tensor:
    """Cap the ratio in the given rows. The gradient still passes through a capped value."""
    excess = (log_ratio.detach() - math.log(_LARGEST_REPLAY_RATIO)).clamp(min=0)
    return log_ratio - excess * rows[:, None]


def _check_shapes(logps: Tensor, advantages: Tensor, **alike: Tensor | None) -> None:
    if logps.dim() != 2 or advantages.shape != logps.shape[:1]:
        raise ValueError(
            "`logps` must be [completions, tokens] and `advantages` [completions], "
            f"not {list(logps.shape)} and {list(advantages.shape)}."
        )
    for name, tensor in alike.items():
        if tensor is not None and tensor.shape != logps.shape:
            raise ValueError(f"`{name}` is {list(tensor.shape)}, and `logps` is {list(logps.shape)}.")


# An objective gives what each token gains, and where its lower and upper clips act.
_Gain = tuple[Tensor, Tensor, Tensor]
_Options = GRPOConfig | LossSettings
_Objective = Callable[[Tensor, Tensor, Tensor, _Options], _Gain]


def _clipped_ratio(ratio: Tensor, advantages: Tensor, logps: Tensor, config: _Options) -> _Gain:
    low = 1 - config.epsilon
    high = 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
    bounded = ratio if config.delta is None else ratio.clamp(max=config.delta)
    gain = torch.minimum(bounded * advantages, ratio.clamp(low, high) * advantages)
    return gain, (bounded < low) & (advantages < 0), (bounded > high) & (advantages > 0)


def _clipped_weight(ratio: Tensor, advantages: Tensor, logps: Tensor, config: _Options) -> _Gain:
    high = 5.0 if config.epsilon_high is None else config.epsilon_high
    clipped = (ratio > high) & (advantages > 0)
    return ratio.detach().clamp(max=high) * advantages * logps, torch.zeros_like(clipped), clipped


def _soft_gate(ratio: Tensor, advantages: Tensor, logps: Tensor, config: _Options) -> _Gain:
    sharpness = torch.where(advantages > 0, config.sapo_temperature_pos, config.sapo_temperature_neg)
    never = torch.zeros_like(ratio, dtype=torch.bool)
    return 4 / sharpness * torch.sigmoid(sharpness * (ratio - 1)) * advantages, never, never


def _reinforce(ratio: Tensor, advantages: Tensor, logps: Tensor, config: _Options) -> _Gain:
    never = torch.zeros_like(ratio, dtype=torch.bool)
    return advantages * logps, never, never


class _Counts(NamedTuple):
    lengths: Tensor  # [completions, 1]
    completions: int
    tokens: Tensor | int
    max_length: int


# Each loss is an objective, and what divides a token's share of it.
_LOSSES: dict[str, tuple[_Objective, Callable[[_Counts], Tensor | int]]] = {
    "grpo": (_clipped_ratio, lambda n: n.lengths * n.completions),
    "bnpo": (_clipped_ratio, lambda n: n.tokens),
    "dr_grpo": (_clipped_ratio, lambda n: n.max_length * n.completions),
    "dapo": (_clipped_ratio, lambda n: n.tokens),
    "cispo": (_clipped_weight, lambda n: n.tokens),
    "sapo": (_soft_gate, lambda n: n.lengths * n.completions),
    "luspo": (_clipped_ratio, lambda n: n.completions),
    "vespo": (_reinforce, lambda n: n.tokens),
}
