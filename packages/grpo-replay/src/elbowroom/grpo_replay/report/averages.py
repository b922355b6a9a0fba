"""Averaging metrics over batches and steps."""

import math
from collections import defaultdict
from typing import Any

from ..types import Metrics


class Averages:
    """Running weighted means of metrics."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def state_dict(self) -> dict[str, Any]:
        return {"since_log": (dict(self._sums), dict(self._weights))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._weights = (defaultdict(float, values) for values in state["since_log"])

    def add(self, metrics: Metrics, weight: float = 1.0, weights: Metrics | None = None) -> None:
        """Add metrics, weighted by their entries in `weights` or else by `weight`. NaN values are ignored."""
        for name, value in metrics.items():
            known, share = not math.isnan(value), (weights or {}).get(name, weight)
            self._sums[name] += value * share if known else 0.0
            self._weights[name] += share if known else 0.0

    def take(self) -> Metrics:
        """Return the means since the last call, and reset them. A metric that never had a value is NaN."""
        means = {name: self._sums[name] / weight if weight else math.nan for name, weight in self._weights.items()}
        self._sums.clear()
        self._weights.clear()
        return means
