"""Logging to TensorBoard and Weights & Biases, through transformers' own callbacks."""

import os
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..config.validation import TRACKERS
from ..errors import InputError

Table = list[dict[str, Any]]


class Trackers:
    """The trackers that `report_to` names, for one run. `args` is the `GRPOConfig`, which the callbacks read."""

    def __init__(self, args: Any, state: Any, model: Any) -> None:
        self._args, self._writer, self._wandb = args, None, None
        self._callbacks: list[Any] = []
        names = tracker_names(args.report_to)
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter
            from transformers.integrations.integration_utils import TensorBoardCallback

            name = args.run_name or f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
            self._writer = SummaryWriter(str(Path(args.output_dir, "runs", name)))
            self._callbacks.append(TensorBoardCallback(self._writer))
        if "wandb" in names:
            import wandb
            from transformers.integrations.integration_utils import WandbCallback

            # As in TRL, a run that the user has started is joined, and runs end with the process.
            if wandb.run is None:
                wandb.init(project=os.environ.get("WANDB_PROJECT", "elbowroom"), name=args.run_name)
            self._callbacks.append(callback := WandbCallback())
            callback.setup(args, state, model)
            self._wandb = wandb

    def log(self, state: Any, logs: Mapping[str, Any], completions: Table) -> None:
        """Send the scalars in `logs` to every tracker, and the table of completions to Weights & Biases."""
        if self._wandb and completions:
            rows = [[v if isinstance(v, int | float | None) else str(v) for v in row.values()] for row in completions]
            self._wandb.log({"completions": self._wandb.Table(columns=list(completions[0]), data=rows)}, commit=False)
        scalars = {name: value for name, value in logs.items() if isinstance(value, int | float) and name != "step"}
        for callback in self._callbacks:
            callback.on_log(self._args, state, None, logs=scalars)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def tracker_names(report_to: Any) -> list[str]:
    """Return the trackers to use. One that is not installed is an error, unless it was asked for by "all"."""
    names = list(report_to or [])
    if "all" in names:
        return [name for name in TRACKERS if find_spec(name)]
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"`report_to` names {name}, which is not installed: pip install {name}")
    return names
