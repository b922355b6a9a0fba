"""From rewards to advantages."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..config.grpo_config import AGGREGATIONS, REWARD_SCALINGS
from ..config.validation import scaling_name

Rewards = Tensor | Sequence[float | None] | Sequence[Sequence[float | None]]

_STD_FLOOR = 1e-4  # As in TRL, this is added to each standard deviation.
_ROUNDING = 1e-12  # So 0.1 + 0.2 and 0.3 count as the same reward.


def compute_advantages(
    rewards: Rewards,
    num_generations: int,
    *,
    reward_weights: Sequence[float] | None = None,
    scale_rewards: str | bool = "group",
    multi_objective_aggregation: str = "sum_then_normalize",
) -> Tensor:
    """Compute GRPO's advantages: each reward minus its group's mean, divided by a standard deviation.

    This follows DeepSeekMath (arXiv:2402.03300). A group of equal rewards has advantages of exactly 0.

    Args:
        rewards: [completions] or [completions, reward functions], with each group's completions next to each other.
            None, or NaN in a tensor, is a reward that was not given. A completion with no reward at all is left out
            of its group's mean, and has advantage 0.
        num_generations: The number of completions in each group.
        reward_weights: A weight for each reward function. If None, all are 1.
        scale_rewards: Divide by the standard deviation of the "group" or of the "batch", or by nothing ("none").
        multi_objective_aggregation: "sum_then_normalize" adds up the weighted rewards first. "normalize_then_sum"
            standardizes each reward within its group first, and then their sum over the batch.

    Returns:
        A float32 tensor of shape [completions].

    Raises:
        ValueError: A reward is infinite, the shapes do not fit, or an option is unknown.
    """
    scaling = scaling_name(scale_rewards)
    if scaling not in REWARD_SCALINGS:
        raise ValueError(f"`scale_rewards` must be one of {REWARD_SCALINGS}, not {scale_rewards!r}.")
    if multi_objective_aggregation not in AGGREGATIONS:
        raise ValueError(
            f"`multi_objective_aggregation` must be one of {AGGREGATIONS}, not {multi_objective_aggregation!r}."
        )
    table = reward_table(rewards)
    if num_generations < 1 or len(table) % num_generations:
        raise ValueError(f"{len(table)} rewards do not make groups of `num_generations` = {num_generations}.")

    if multi_objective_aggregation == "normalize_then_sum":
        by_group = table.view(-1, num_generations, table.shape[1])
        standardized = _centered(by_group) / (_std(by_group) + _STD_FLOOR)
        table = standardized.masked_fill(by_group.isnan(), math.nan).flatten(0, 1)
        scaling = "batch"

    totals = weighted_rewards(table, reward_weights).view(-1, num_generations)
    advantages = _centered(totals)
    if scaling != "none":
        advantages = advantages / (_std(totals if scaling == "group" else totals.view(1, -1)) + _STD_FLOOR)
    return advantages.flatten().float()


def reward_table(rewards: Rewards) -> Tensor:
    """Convert rewards to a float64 tensor of [completions, reward functions], with NaN for None."""
    if not isinstance(rewards, Tensor):
        rows = [row if isinstance(row, Sequence) else [row] for row in rewards]
        values = [[math.nan if value is None else value for value in row] for row in rows]
        rewards = torch.tensor(values, dtype=torch.float64, device="cpu")
    if rewards.dim() not in (1, 2) or not rewards.numel():
        raise ValueError(f"Rewards must be [completions] or [completions, functions], not {list(rewards.shape)}.")
    if rewards.isinf().any():
        raise ValueError("A reward is infinite.")
    return rewards.detach().double().reshape(len(rewards), -1).contiguous()


def weighted_rewards(table: Tensor, weights: Sequence[float] | None) -> Tensor:
    """Sum each completion's weighted rewards, giving [completions]. It is NaN where no reward was given."""
    if weights is not None:
        if len(weights) != table.shape[1]:
            raise ValueError(f"{len(weights)} `reward_weights` were given for {table.shape[1]} reward functions.")
        table = table * table.new_tensor(weights)
    return table.nansum(1).masked_fill(table.isnan().all(1), math.nan)


def _centered(values: Tensor) -> Tensor:
    """Subtract the mean along dimension 1. NaN becomes 0, and so does a difference that is only rounding."""
    mean = values.nanmean(1, keepdim=True)
    centered = values - mean
    return torch.where(centered.abs() > _ROUNDING * mean.abs(), centered, 0.0)


def _std(values: Tensor) -> Tensor:
    given = (~values.isnan()).sum(1, keepdim=True)
    return (_centered(values).square().sum(1, keepdim=True) / (given - 1).clamp(min=1)).sqrt()
