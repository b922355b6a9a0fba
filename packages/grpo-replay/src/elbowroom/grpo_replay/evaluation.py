"""Scoring the policy on held-out prompts."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from .config import GRPOConfig
from .experience import Collector
from .parallel.world import world
from .report.averages import Averages
from .report.rollout_metrics import RolloutMetrics
from .types import Group, Metrics, Row


def evaluate_rows(
    rows: Iterable[Row],
    collector: Collector,
    measure: Callable[[list[Group]], tuple[Metrics, Metrics]],
    config: GRPOConfig,
    state: Any,
) -> Metrics:
    """Every row counts once. `measure` gives a batch's figures, and the weight of each.

    A row's random numbers are the same each time and with any batch size, and training's are not touched.
    """
    started = time.perf_counter()
    generations = config.num_generations_eval or config.num_generations
    rows_per_batch = max(config.per_device_eval_batch_size // generations, 1) * world()[1]
    rollouts, averages, remaining, seen, batches = RolloutMetrics(), Averages(), iter(rows), 0, 0
    seed = ~(config.seed << 32)  # negative, where training's seeds are not
    while prompts := [collector.codec.encode(row) for row in islice(remaining, rows_per_batch)]:
        rollouts.add(experience := collector.collect(prompts, generations, seed, state, first=seen))
        figures, weights = measure(experience.groups)
        averages.add(figures, weights=weights)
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
