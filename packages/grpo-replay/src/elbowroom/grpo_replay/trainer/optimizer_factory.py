"""Making the optimiser and the learning-rate schedule that the options name."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from ..config.optimizers import WITHOUT_ARGUMENTS
from ..config.settings import OptimizerSettings
from ..config.validation import METRIC_SCHEDULES
from ..errors import InputError
from ..model.weights import trainable


def names_by_decay(dimensions: Mapping[str, int], settings: OptimizerSettings) -> dict[float, list[str]]:
    """Group the weights' names by their weight decay. Biases and norms have none."""
    groups: dict[float, list[str]] = {}
    for name, count in dimensions.items():
        groups.setdefault(0.0 if count < 2 or "bias" in name.lower() else settings.weight_decay, []).append(name)
    return groups


def make_optimizer(model: nn.Module, settings: OptimizerSettings) -> Any:
    weights = trainable(model)
    by_decay = names_by_decay({name: weight.dim() for name, weight in weights.items()}, settings)
    groups = [{"params": [weights[name] for name in names], "weight_decay": decay} for decay, names in by_decay.items()]
    if settings.optim == "sgd" and not settings.optim_args:
        return torch.optim.SGD(groups, lr=settings.learning_rate)
    if settings.optim not in WITHOUT_ARGUMENTS:
        return _through_transformers(model, groups, settings)
    adam: dict[str, Any] = {
        "lr": settings.learning_rate,
        "betas": (float(settings.adam_beta1), float(settings.adam_beta2)),
        "eps": settings.adam_epsilon,
    }
    if settings.optim.startswith("adamw_torch"):
        return torch.optim.AdamW(groups, **adam, fused=settings.optim.endswith("fused") or None)
    if settings.optim == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=settings.learning_rate, scale_parameter=False, relative_step=False)
    if find_spec("bitsandbytes") is None:
        raise InputError(f"`optim` {settings.optim!r} needs bitsandbytes: pip install bitsandbytes")
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

    paged = {"paged_adamw_8bit": PagedAdamW8bit, "paged_adamw_32bit": PagedAdamW32bit}
    return paged.get(settings.optim, AdamW8bit)(groups, **adam)


def _through_transformers(model: Any, groups: list[dict[str, Any]], settings: OptimizerSettings) -> Any:
    """Make one of the less usual optimisers, with the class and the keywords that transformers gives it."""
    from transformers import Trainer

    try:
        args: Any = SimpleNamespace(**vars(settings), parallel_mode=None)
        optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
        # GaLore and APOLLO bring groups of their own, which have the frozen weights too.
        groups = [
            group | {"params": [weight for weight in group["params"] if weight.requires_grad]}
            for group in options.pop("params", groups)
        ]
        return optimizer_class(groups, **options)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"`optim` {settings.optim!r} cannot be used: {error}") from error


def make_schedule(optimizer: Any, settings: OptimizerSettings, steps: int) -> Any:
    """Make the schedule for a run of `steps` steps."""
    warmup = math.ceil(settings.warmup_steps * steps) if settings.warmup_steps < 1 else int(settings.warmup_steps)
    warmup, options = warmup or math.ceil((settings.warmup_ratio or 0) * steps), settings.lr_scheduler_kwargs or {}
    if settings.lr_scheduler_type in METRIC_SCHEDULES:
        options = {"mode": "max" if settings.greater_is_better else "min"} | options
    try:
        return get_scheduler(settings.lr_scheduler_type, optimizer, warmup, steps, options)
    except (TypeError, ValueError) as error:
        raise InputError(f"`lr_scheduler_kwargs` do not fit {settings.lr_scheduler_type}: {error}") from error


def follows_a_metric(schedule: Any) -> bool:
    """Tell whether a schedule steps after each evaluation, on its result."""
    return isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau) or type(schedule).__name__ == "GreedyLR"
