"""Metrics of sampled completions. They are computed over all completions at once, so batching has no effect."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..rollout.collector import GenerationBatch
from ..types import Metrics, completions_of
from .averages import Averages

_FINISHED_LENGTH = "completions/mean_terminated_length"


class RolloutMetrics:
    """Accumulates metrics over the generation batches of one step or one evaluation."""

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._finished_lengths: list[int] = []
        self._rewards: dict[str, list[float]] = defaultdict(list)  # Each function's rewards leave out None.
        self._totals: list[float] = []
        self._has_no_advantage: list[bool] = []  # There is one entry per group.
        self._logged = Averages()  # Reward functions passed these to `log_metric`.
        self._tool_counts: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._lengths)

    def add(self, batch: GenerationBatch) -> None:
        """Add a generation batch's completions and rewards."""
        completions = completions_of(batch.groups)
        self._lengths += [c.length for c in completions]
        self._finished_lengths += [c.length for c in completions if not c.truncated]
        for name, rewards in batch.rewards.by_function.items():
            self._rewards[name] += [reward for reward in rewards if reward is not None]
        self._totals += [c.reward for c in completions if c.reward is not None]
        self._has_no_advantage += [not any(c.advantage for c in group.completions) for group in batch.groups]
        self._tool_counts.update(batch.tool_counts)
        logged = {name: statistics.fmean(values) for name, values in batch.rewards.metrics.items()}
        self._logged.add(logged, weight=len(completions))

    def take(self) -> Metrics:
        """Return the metrics under TRL's names. A metric that is undefined for these completions is NaN."""
        count = len(self._lengths)
        metrics: Metrics = {"completions/clipped_ratio": (count - len(self._finished_lengths)) / count}
        for name, values in (("length", self._lengths), ("terminated_length", self._finished_lengths or [0])):
            metrics[f"completions/mean_{name}"] = statistics.fmean(values)
            metrics[f"completions/min_{name}"] = min(values)
            metrics[f"completions/max_{name}"] = max(values)
        for name, rewards in self._rewards.items():
            metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(rewards)
        metrics["reward"], metrics["reward_std"] = _mean_and_std(self._totals)
        metrics["frac_reward_zero_std"] = statistics.fmean(self._has_no_advantage)
        # Calls are counted for each completion, and what went wrong for each call.
        for name, events in self._tool_counts.items():
            metrics[f"tools/{name}_frequency"] = events / (count if name == "call" else self._tool_counts["call"] or 1)
        return self._logged.take() | metrics

    def shares(self) -> Metrics:
        """Return the share of completions that count in each partial mean, to weight it across steps."""
        counted = {f"rewards/{name}/mean": rewards for name, rewards in self._rewards.items()}
        counted |= {"reward": self._totals, _FINISHED_LENGTH: self._finished_lengths}  # type: ignore[dict-item]
        return {name: len(values) / len(self._lengths) for name, values in counted.items()}


def with_finished_length(means: Metrics) -> Metrics:
    """Report a mean terminated length of 0 if no completion finished, as TRL does."""
    return means | {_FINISHED_LENGTH: 0.0} if math.isnan(means.get(_FINISHED_LENGTH, 0.0)) else means


def _mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    return statistics.fmean(values) if values else math.nan, statistics.stdev(values) if values[1:] else math.nan
