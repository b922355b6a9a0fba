"""The statistics of an evaluation: means with their intervals, pass@k, and paired differences."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..rollout.collector import GenerationBatch

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A mean over prompts, with its 95% interval. The bounds are None if every prompt has the same value."""

    mean: float
    low: float | None
    high: float | None
    prompts: int


class Scores:
    """Each metric's value for each prompt. A completion passes if `pass_reward` gives it at least `solved_reward`.

    Attributes:
        by_prompt: The values by the metric's name. NaN stands for a prompt that has none.
    """

    def __init__(self, pass_reward: str, solved_reward: float) -> None:
        self.pass_reward, self._solved_reward = pass_reward, solved_reward
        self.by_prompt: dict[str, list[float]] = defaultdict(list)

    def add(self, batch: GenerationBatch) -> None:
        for index, group in enumerate(batch.groups):
            count = len(group.completions)
            by_function = {
                name: [score for score in scores[index * count : (index + 1) * count] if score is not None]
                for name, scores in batch.rewards.by_function.items()
            }
            values, judged = {"reward": _mean(group.rewards)}, by_function[self.pass_reward]
            passed = sum(score >= self._solved_reward for score in judged)
            for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
                values[f"pass@{k}"] = pass_at_k(count, passed, k) if judged else math.nan
            values |= {f"rewards/{name}": _mean(scores) for name, scores in by_function.items()}
            values["length"] = fmean(completion.length for completion in group.completions)
            values["cut_off"] = fmean(completion.truncated for completion in group.completions)
            for name, value in values.items():
                self.by_prompt[name].append(value)

    def estimates(self, baseline: "Scores | None" = None) -> dict[str, Estimate]:
        """Return each metric's mean, or with a `baseline` on the same prompts the mean of the differences."""
        columns = {name: np.array(values) for name, values in self.by_prompt.items()}
        if baseline is not None:
            columns = {name: values - np.array(baseline.by_prompt[name]) for name, values in columns.items()}
        return {name: estimate(known) for name, values in columns.items() if len(known := values[~np.isnan(values)])}


def pass_at_k(count: int, passed: int, k: int) -> float:
    """Return the chance that k completions, drawn from these, include one that passed (arXiv:2107.03374)."""
    return 1 - math.comb(count - passed, k) / math.comb(count, k)


def estimate(values: np.ndarray) -> Estimate:
    """Bootstrap the mean's interval. It resamples prompts, as the completions of one prompt are not independent."""
    if values.min() == values.max():
        return Estimate(float(values[0]), None, None, len(values))
    rng = np.random.default_rng(0)
    low, high = np.quantile([rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high), len(values))


def _mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan
