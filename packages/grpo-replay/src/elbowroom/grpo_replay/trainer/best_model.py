"""What follows from a run's evaluation metric: its best checkpoint, and the steps of a plateau schedule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState

from ..config import GRPOConfig
from ..config.options import close_match_hint
from ..errors import InputError
from ..model.policy import Policy
from .loop import TrainingLoop
from .optimizer_factory import follows_a_metric


def follow_metric(
    metrics: Mapping[str, Any], args: GRPOConfig, state: TrainerState, control: TrainerControl, schedule: Any
) -> None:
    """Note an evaluation's result in `state`, and ask `control` for a checkpoint if the best one is kept."""
    if not (args.metric_for_best_model or follows_a_metric(schedule)):
        return
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name not in metrics:
        hint = close_match_hint(name, metrics)
        raise InputError(f"`metric_for_best_model` is {name!r}, and the metrics are {sorted(metrics)}.{hint}")
    value, best = metrics[name], state.best_metric
    if value is not None and state.global_step and follows_a_metric(schedule):
        schedule.step(value)
    if not args.metric_for_best_model or (args.keeps_best_checkpoint() and not state.global_step):
        return  # The model before the first step has no checkpoint.
    is_best = value is not None and (best is None or (value > best if args.greater_is_better else value < best))
    if is_best:
        state.best_metric, state.best_global_step = value, state.global_step
    if args.save_strategy == "best" or (is_best and args.load_best_model_at_end):
        control.should_save = is_best


def load_best_model(loop: TrainingLoop, policy: Policy) -> str:
    """Put the best checkpoint's weights in the model, and return a sentence that says so. The last step is saved."""
    state, checkpoints = loop.state, loop.checkpoints
    if state.best_model_checkpoint is None or state.best_global_step == state.global_step:
        return "No earlier checkpoint was better, so the model has the last step's weights."
    if not Path(state.best_model_checkpoint).is_dir():
        return f"The best checkpoint, {state.best_model_checkpoint}, is gone. The model has the last step's weights."
    if checkpoints.last_step != state.global_step:
        loop.save()
    with policy.update_lock:
        checkpoints.restore_weights(Path(state.best_model_checkpoint))
    return f"The model has the weights of {state.best_model_checkpoint}, whose metric was {state.best_metric:.4g}."
