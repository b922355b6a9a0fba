"""Averaging metrics over batches and steps."""

import math
from collections import defaultdict

from ..types import Metrics


class Averages:
    def __init__(self, sums: Metrics | None = None, weights: Metrics | None = None) -> None:
        self._sums: dict[str, float] = defaultdict(float, sums or {})
        self._weights: dict[str, float] = defaultdict(float, weights or {})

    def progress(self) -> tuple[Metrics, Metrics]:
        return dict(self._sums), dict(self._weights)

    def add(self, metrics: Metrics, weight: float = 1.0, weights: Metrics | None = None) -> None:
        """Each metric counts with its entry in `weights`, or else with `weight`. NaN does not count."""
        for name, value in metrics.items():
            known, own = not math.isnan(value), (weights or {}).get(name, weight)
            self._sums[name] += value * own if known else 0.0
            self._weights[name] += own if known else 0.0

    def take(self) -> Metrics:
        """The means since the last call. NaN for a metric that never had a value."""
        means = {name: self._sums[name] / weight if weight else math.nan for name, weight in self._weights.items()}
        self._sums.clear()
        self._weights.clear()
        return means
