"""The files that a run leaves in `output_dir`, beside its model."""

import contextlib
import json
import logging
import math
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..files.output_dir import place_for_earlier

logger = logging.getLogger(__name__)

METRICS, EVAL_METRICS, COMPLETIONS, PLOT = ("metrics.jsonl", "eval_metrics.jsonl", "completions.jsonl", "reward.png")
_TREND_SHARE = 0.1  # of the run, in the plot's moving mean


def without_nan(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(without_nan(record), default=str)


def _has_line(path: Path, record: Mapping[str, Any]) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return f"{_line(record)}\n" in file


def _cut_after(path: Path, step: int) -> None:
    with path.open("rb+") as file:
        end = 0
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that a crash tore
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                end += len(line)
        file.truncate(end)


class RunFiles:
    """Lines that an earlier run left are set aside. A run that is resumed keeps its own, up to its `last_line`."""

    def __init__(self, folder: Path, last_line: Mapping[str, Any] | None = None) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [folder / name for name in (METRICS, EVAL_METRICS, COMPLETIONS, PLOT) if (folder / name).exists()]
        own = folder / METRICS
        if last_line and own.exists() and _has_line(own, last_line):
            for file in (file for file in earlier if file.name != PLOT):
                _cut_after(file, last_line["step"])
        elif earlier:
            (aside := place_for_earlier(folder, "run")).mkdir()
            for file in [*earlier, *folder.glob("*_results.json"), *folder.glob("trainer_state.json")]:
                file.replace(aside / file.name)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{_line(record)}\n" for record in records)

    def plot_reward(self) -> None:
        steps, rewards = self._series(METRICS, "reward")
        if not steps:
            return
        if find_spec("matplotlib") is None:
            logger.warning("There is no reward plot, because matplotlib is not installed.")
            return
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(steps, rewards, ".-", color="C0", alpha=0.35, label="each step")
        if (span := round(len(steps) * _TREND_SHARE)) > 1:
            trend = [sum(rewards[end - span : end]) / span for end in range(span, len(steps) + 1)]
            axes.plot(steps[span - 1 :], trend, color="C0", label=f"mean of the last {span} steps")
        eval_steps, eval_rewards = self._series(EVAL_METRICS, "eval_reward")
        if eval_steps:
            axes.plot(eval_steps, eval_rewards, "o--", color="C1", label="evaluation")
        axes.set(xlabel="step", ylabel="reward")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(self._folder / PLOT, dpi=120)

    def _series(self, name: str, metric: str) -> tuple[list[int], list[float]]:
        path = self._folder / name
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []  # The last may be torn.
        records = [record for record in map(json.loads, lines) if record.get(metric) is not None]
        return [record["step"] for record in records], [record[metric] for record in records]
