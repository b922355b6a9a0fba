"""The `report_to` targets."""

import os
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from ..config import GRPOConfig
from ..types import InputError

Table = list[dict[str, Any]]


class Tracker(Protocol):
    def log(self, step: int, scalars: Mapping[str, float], completions: Table) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, config: GRPOConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        name = config.run_name or f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
        self._writer = SummaryWriter(str(Path(str(config.output_dir), "runs", name)))

    def log(self, step: int, scalars: Mapping[str, float], completions: Table) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Joins the run that the user has started, if there is one. Runs end with the process, as in TRL."""

    def __init__(self, config: GRPOConfig) -> None:
        import wandb

        project = os.environ.get("WANDB_PROJECT", "elbowroom")
        self._run = wandb.run or wandb.init(project=project, name=config.run_name)
        self._run.config.update(config.to_dict(), allow_val_change=True)
        self._run.define_metric("*", step_metric="train/global_step")
        self._table = wandb.Table

    def log(self, step: int, scalars: Mapping[str, float], completions: Table) -> None:
        record: dict[str, Any] = {**scalars, "train/global_step": step}
        if completions:
            rows = [[v if isinstance(v, int | float | None) else str(v) for v in row.values()] for row in completions]
            record["completions"] = self._table(columns=list(completions[0]), data=rows)
        self._run.log(record)

    def close(self) -> None:
        pass


_TRACKERS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def tracker_names(config: GRPOConfig) -> list[str]:
    """The targets to use. One that is not installed is an error, unless it was asked for by "all"."""
    names = list(config.report_to or [])
    if "all" in names:
        return [name for name in _TRACKERS if find_spec(name)]
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"`report_to` names {name}, which is not installed: pip install {name}")
    return names


def open_trackers(config: GRPOConfig) -> list[Tracker]:
    return [_TRACKERS[name](config) for name in tracker_names(config)]


def tracker_scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Named as transformers' trackers name them, so that dashboards carry over."""
    return {
        f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in logs.items()
        if isinstance(value, int | float) and name != "step"
    }
