"""Keeping the metrics that TRL's trainers collect in each pass right, when a batch is split or done again."""

from collections.abc import Callable, Sequence
from typing import Any

from ..private_api import trl_metrics, trl_token_count_restorer
from .splitting import Part


def logs_restorer(trainer: Any) -> Callable[[], None]:
    """Return a function that drops whatever the trainer collects from now on."""
    lengths = {
        (mode, name): len(values) for mode, named in trl_metrics(trainer).items() for name, values in named.items()
    }
    restore_tokens = trl_token_count_restorer(trainer)

    def restore() -> None:
        restore_tokens()
        for mode, named in trl_metrics(trainer).items():
            for name, values in named.items():
                del values[lengths.get((mode, name), 0) :]

    return restore


def merge_logs(trainer: Any, mode: str, parts: Sequence[Part]) -> None:
    """Replace each metric's last values, one for each of `parts`, with the value of the whole batch."""
    for name, values in trl_metrics(trainer).get(mode, {}).items():
        if name != "num_tokens" and len(values) >= len(parts):
            weights = [part.metric_weights.get(name, part.weight) for part in parts]
            total = sum(value * weight for value, weight in zip(values[-len(parts) :], weights, strict=True))
            values[-len(parts) :] = [total / (sum(weights) or 1)]
