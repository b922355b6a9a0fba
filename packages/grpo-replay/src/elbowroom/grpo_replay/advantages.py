"""From rewards to advantages."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .config import AGGREGATIONS, REWARD_SCALINGS
from .settling import scaling_name

Rewards = Tensor | Sequence[float | None] | Sequence[Sequence[float | None]]

_STD_FLOOR = 1e-4  # TRL's, added to every deviation that divides
_ROUNDING = 1e-12  # 0.1 + 0.2 and 0.3 are one reward


def compute_advantages(
    rewards: Rewards,
    num_generations: int,
    *,
    reward_weights: Sequence[float] | None = None,
    scale_rewards: str | bool = "group",
    multi_objective_aggregation: str = "sum_then_normalize",
) -> Tensor:
    """Each completion's reward, less its group's mean, over the deviation that `scale_rewards` names.

    `rewards` is [completions] or [completions, reward functions], with each group's completions together.
    None, or NaN in a tensor, is a reward that was not given. A completion with none at all is left out of its
    group, and has advantage 0. A group of equal rewards has advantages of exactly 0.

    Returns float32 [completions].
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
    """float64 [completions, reward functions], with NaN for None."""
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
    """[completions]: the weighted sum of the rewards that were given, and NaN where none was."""
    if weights is not None:
        if len(weights) != table.shape[1]:
            raise ValueError(f"{len(weights)} `reward_weights` were given for {table.shape[1]} reward functions.")
        table = table * table.new_tensor(weights)
    return table.nansum(1).masked_fill(table.isnan().all(1), math.nan)


def _centered(values: Tensor) -> Tensor:
    """Less the mean along dimension 1. Zero for NaN, and for what differs from the mean by rounding alone."""
    mean = values.nanmean(1, keepdim=True)
    centered = values - mean
    return torch.where(centered.abs() > _ROUNDING * mean.abs(), centered, 0.0)


def _std(values: Tensor) -> Tensor:
    given = (~values.isnan()).sum(1, keepdim=True)
    return (_centered(values).square().sum(1, keepdim=True) / (given - 1).clamp(min=1)).sqrt()
