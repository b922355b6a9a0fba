"""Scoring the policy on held-out prompts."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from ..config.settings import EvalSettings
from ..report.averages import Averages
from ..report.rollout_metrics import RolloutMetrics
from ..rollout.collector import Collector, GenerationBatch
from ..types import Metrics, Row
from .learner import Learner


def scored_batches(
    rows: Iterable[Row], collector: Collector, settings: EvalSettings, state: Any
) -> Iterator[GenerationBatch]:
    """Sample and score each row once, a batch at a time.

    A row gets the same random numbers each time and at any batch size. Training's random numbers are not touched.
    """
    count = settings.num_generations_eval or settings.num_generations
    rows_per_batch = max(settings.per_device_eval_batch_size // count, 1) * collector.policy.hardware.ranks.count
    remaining, seen = iter(rows), 0
    seed = ~(settings.seed << 32)  # This is negative, and training's seeds are not.
    while prompts := [collector.codec.encode(row) for row in islice(remaining, rows_per_batch)]:
        yield collector.assemble(prompts, count, partial(collector.sample, prompts, count, seed, state, first=seen))
        seen += len(prompts)


def evaluate_rows(
    rows: Iterable[Row],
    collector: Collector,
    learner: Learner,
    settings: EvalSettings,
    state: Any,
    on_batch: Callable[[GenerationBatch], None],
) -> Metrics:
    """Return the mean metrics of the rows' completions. `on_batch` sees each batch."""
    started, rollouts, averages, seen, batches = time.perf_counter(), RolloutMetrics(), Averages(), 0, 0
    for batch in scored_batches(rows, collector, settings, state):
        rollouts.add(batch)
        metrics, weights = learner.measure(batch.groups, settings.per_device_eval_batch_size)
        averages.add(metrics, weights=weights)
        seen, batches = seen + len(batch.groups), batches + 1
        on_batch(batch)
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
