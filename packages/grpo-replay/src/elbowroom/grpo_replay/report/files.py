"""The files that a run leaves in `output_dir`, beside its model."""

import contextlib
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..files.output_dir import backup_path, report_set_aside

logger = logging.getLogger(__name__)

METRICS, EVAL_METRICS, COMPLETIONS, PLOT = ("metrics.jsonl", "eval_metrics.jsonl", "completions.jsonl", "reward.png")
SAMPLES, REPORT = "samples.jsonl", "report.html"
WITH_DATA = COMPLETIONS, SAMPLES, REPORT  # These quote the data set.
_TREND_SHARE = 0.1  # The plot's moving average spans this share of the run.


def without_nan(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace a record's NaN and infinite values with None, because JSON does not have them."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}


def _json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(without_nan(record), default=str)


def _size_up_to(path: Path, step: int) -> int:
    """Return the number of bytes in a file's complete lines up to `step`."""
    size = 0
    with path.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):  # A crash may truncate a line.
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
    return size


class RunFiles:
    """The metrics, completions and plot of one run. What an earlier run left is moved aside at the first write.

    A resumed run keeps its own lines, up to `last_line`. If the files go on past that, a copy is set aside.
    """

    def __init__(self, folder: Path, last_line: Mapping[str, Any] | None = None) -> None:
        self._folder, self._last_line, self._is_ours = folder, last_line, False

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records to the JSONL file `name`."""
        if not self._is_ours:
            self._take_over()
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{_json_line(record)}\n" for record in records)

    @property
    def has_written(self) -> bool:
        return self._is_ours

    def _take_over(self) -> None:
        """Move an earlier run's files aside, or truncate a resumed run's files to its checkpoint."""
        folder, last_line, self._is_ours = self._folder, self._last_line, True
        earlier = [folder / name for name in (METRICS, EVAL_METRICS, PLOT, *WITH_DATA) if (folder / name).exists()]
        kept: dict[Path, int] = {}
        if last_line and folder / METRICS in earlier:
            with (folder / METRICS).open(encoding="utf-8", errors="replace") as lines:
                if f"{_json_line(last_line)}\n" in lines:
                    kept = {file: _size_up_to(file, last_line["step"]) for file in earlier if file.suffix == ".jsonl"}
        if all(kept.get(file) == file.stat().st_size for file in kept or earlier):
            return
        (aside := backup_path(folder, "run")).mkdir()
        for file in [*earlier, *folder.glob("*_results.json"), *folder.glob("trainer_state.json")]:
            if file in kept:
                shutil.copy2(file, aside)
                os.truncate(file, kept[file])
            else:
                file.replace(aside / file.name)
        report_set_aside("run", aside)

    def plot_reward(self) -> None:
        """Plot the training and evaluation rewards to `reward.png`, if this run has written metrics."""
        steps, rewards = self._series(METRICS, "reward")
        if not steps or not self._is_ours:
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
        """Return the steps and values of one metric in the JSONL file `name`."""
        path = self._folder / name
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []  # Skip a partial line.
        records = [record for record in map(json.loads, lines) if record.get(metric) is not None]
        return [record["step"] for record in records], [record[metric] for record in records]
