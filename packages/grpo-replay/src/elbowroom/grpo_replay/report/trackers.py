"""Logging to experiment trackers, through transformers' own callbacks."""

import logging
import os
from collections.abc import Mapping
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError

logger = logging.getLogger(__name__)

Table = list[dict[str, Any]]

_MODULES = {"azure_ml": "azureml", "flyte": "flytekit"}  # Every other tracker's module has its name.
_WITH_TABLES = ("wandb", "trackio")


class Trackers:
    """The trackers that `report_to` names, for one run. `args` is the `GRPOConfig`, which the callbacks read."""

    def __init__(self, args: Any, state: Any, model: Any, processing_class: Any) -> None:
        self._args, self._state, self._is_open = args, state, True
        self._writer: Any = None
        self._objects = {"model": model, "processing_class": processing_class}
        self._given_logs: list[Any] = []
        self._given_events: list[Any] = []
        names = tracker_names(args.report_to)
        self._table_modules = [import_module(name) for name in _WITH_TABLES if name in names]
        for name in names:
            self._given_logs.append(self._start(name))
        self.notify("on_init_end", None)

    def _start(self, name: str) -> Any:
        """Make one tracker's callback. TensorBoard and Weights & Biases are set up here, and need only the logs."""
        from transformers.integrations import integration_utils

        args, (callback_class,) = self._args, integration_utils.get_reporting_integration_callbacks([name])
        if name == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            run_name = args.run_name or f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
            self._writer = SummaryWriter(str(Path(args.output_dir, "runs", run_name)))
            return callback_class(self._writer)
        if name == "wandb":
            import wandb

            # As in TRL, a run that the user has started is joined, and runs end with the process.
            if wandb.run is None:
                wandb.init(project=os.environ.get("WANDB_PROJECT", "elbowroom"), name=args.run_name)
            if os.environ.get("WANDB_LOG_MODEL", "false").lower() != "false":
                logger.warning("WANDB_LOG_MODEL is set, but no weights go to Weights & Biases. Use `push_to_hub`.")
            (callback := callback_class()).setup(args, self._state, self._objects["model"])
            return callback
        try:
            self._given_events.append(callback_class())
        except (RuntimeError, ImportError, ValueError) as error:
            raise InputError(f"`report_to` names {name}, which cannot be used: {error}") from error
        return self._given_events[-1]

    def notify(self, event: str, control: Any, **details: Any) -> None:
        """Pass on one of the trainer's events. Logs and the run's end come through `log` and `close`."""
        if event not in ("on_log", "on_train_end") and (self._is_open or event == "on_push_begin"):
            self._send(self._given_events, event, control, **details)

    def log(self, logs: Mapping[str, Any], completions: Table) -> None:
        """Send the scalars in `logs` to every tracker, and the table of completions to those that show tables."""
        for module in self._table_modules if completions else ():
            rows = [[v if isinstance(v, int | float | None) else str(v) for v in row.values()] for row in completions]
            options = {"commit": False} if module.__name__ == "wandb" else {}
            module.log({"completions": module.Table(columns=list(completions[0]), data=rows)}, **options)
        scalars = {name: value for name, value in logs.items() if isinstance(value, int | float) and name != "step"}
        self._send(self._given_logs, "on_log", None, logs=scalars)

    def close(self) -> None:
        self._is_open = False
        if self._writer is not None:
            self._writer.close()
        self._send(self._given_events, "on_train_end", None)

    def _send(self, callbacks: list[Any], event: str, control: Any, **details: Any) -> None:
        for callback in callbacks:
            getattr(callback, event)(self._args, self._state, control, **self._objects, **details)


def tracker_names(report_to: Any) -> list[str]:
    """Return the trackers to use. One that is not installed is an error, unless it was asked for by "all"."""
    names = list(dict.fromkeys(report_to or []))
    if "all" in names:
        from transformers.integrations import integration_utils

        return list(integration_utils.get_available_reporting_integrations())
    for name in names:
        if find_spec(module := _MODULES.get(name, name)) is None:
            raise InputError(f"`report_to` names {name}, which is not installed: pip install {module}")
    return names
