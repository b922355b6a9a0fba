"""Scoring the policy on held-out prompts."""

import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from ..config.settings import EvalSettings
from ..report.averages import Averages
from ..report.rollout_metrics import RolloutMetrics
from ..rollout.collector import Collector
from ..types import Metrics, Row
from .learner import Learner


def evaluate_rows(
    rows: Iterable[Row], collector: Collector, learner: Learner, settings: EvalSettings, state: Any
) -> Metrics:
    """Sample and score each row once, and return the mean metrics.

    A row gets the same random numbers each time and at any batch size. Training's random numbers are not touched.
    """
    started, batch_size = time.perf_counter(), settings.per_device_eval_batch_size
    count = settings.num_generations_eval or settings.num_generations
    rows_per_batch = max(batch_size // count, 1) * learner.ranks.count
    rollouts, averages, remaining, seen, batches = RolloutMetrics(), Averages(), iter(rows), 0, 0
    seed = ~(settings.seed << 32)  # This is negative, and training's seeds are not.
    while prompts := [collector.codec.encode(row) for row in islice(remaining, rows_per_batch)]:
        batch = collector.assemble(prompts, count, partial(collector.sample, prompts, count, seed, state, first=seen))
        rollouts.add(batch)
        metrics, weights = learner.measure(batch.groups, batch_size)
        averages.add(metrics, weights=weights)
        seen, batches = seen + len(prompts), batches + 1
    seconds = time.perf_counter() - started
    return (
        (rollouts.take() if rollouts else {})
        | averages.take()
        | {
            "num_tokens": state.num_input_tokens_seen,
            "runtime": seconds,
            "samples_per_second": seen / seconds,
            "steps_per_second": batches / seconds,
        }
    )
