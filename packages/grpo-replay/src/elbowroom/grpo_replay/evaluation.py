"""Scoring the policy on held-out prompts."""

import time
from collections.abc import Callable, Iterable
from itertools import count, islice
from typing import Any

from .config import GRPOConfig
from .experience import Collector
from .parallel.world import world
from .report.averages import Averages
from .types import Group, Metrics, Row


def evaluate_rows(
    rows: Iterable[Row], collector: Collector, measure: Callable[[list[Group]], Metrics], config: GRPOConfig, state: Any
) -> Metrics:
    """Every row counts once. The random numbers are the same each time, and training's are not touched."""
    started = time.perf_counter()
    generations = config.num_generations_eval or config.num_generations
    rows_per_batch = max(config.per_device_eval_batch_size // generations, 1) * world()[1]
    averages, remaining, seen = Averages(), iter(rows), 0
    for batches in count():
        prompts = [collector.codec.encode(row) for row in islice(remaining, rows_per_batch)]
        if not prompts:
            break
        seed = ~(config.seed << 32 | batches)  # negative, where training's seeds are not
        experience = collector.collect(prompts, generations, seed, state)
        averages.add(experience.metrics() | measure(experience.groups), weight=len(prompts))
        seen += len(prompts)
    seconds = time.perf_counter() - started
    return averages.take() | {
        "num_tokens": state.num_input_tokens_seen,
        "runtime": seconds,
        "samples_per_second": seen / seconds,
        "steps_per_second": batches / seconds,
    }
