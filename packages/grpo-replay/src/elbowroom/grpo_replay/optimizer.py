"""The optimiser, its schedule, loss scaling and clipping."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

from .config import GRPOConfig
from .missing_gradients import GradientWatch
from .model.hardware import Hardware
from .parallel.replicas import sum_gradients
from .parallel.sharding import gathered, like, trainable
from .schedule_start import ScheduleStart
from .types import InputError, Metrics

logger = logging.getLogger(__name__)


class Stepper:
    """Turns a step's gradients into new weights."""

    def __init__(self, model: nn.Module, config: GRPOConfig, hardware: Hardware, optimizer: Any, schedule: Any) -> None:
        self._config = config
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._dimensions = {name: weight.dim() for name, weight in trainable(model).items()}
        self._owns_optimizer = optimizer is None
        self._watch = GradientWatch(model)
        self.optimizer = optimizer or _optimizer(model, config)
        self.schedule = self._given_schedule = schedule
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.mixed_dtype == torch.float16)
        self._device, self._ranks = hardware.device, hardware.ranks
        self.updating = threading.Lock()  # held while the weights and their `version` change
        self.version = 0
        self._is_updating = False
        self._start = None if schedule is None else ScheduleStart(self.optimizer, schedule)

    def start(self, steps: int, done: int = 0) -> None:
        """Begin a run of this many steps."""
        self.version, self._is_updating = done, False
        self.clear_gradients()
        if self._given_schedule is None:
            config = self._config
            warmup = math.ceil(config.warmup_steps * steps) if config.warmup_steps < 1 else int(config.warmup_steps)
            try:
                self.schedule = get_scheduler(
                    config.lr_scheduler_type, self.optimizer, warmup, steps, config.lr_scheduler_kwargs
                )
            except (TypeError, ValueError) as error:
                raise InputError(f"`lr_scheduler_kwargs` do not fit {config.lr_scheduler_type}: {error}") from error
            self._start = ScheduleStart(self.optimizer, self.schedule)

    def backward(self, loss: Tensor) -> None:
        # FSDP takes the mean over ranks, and each loss is a share of a sum.
        self._scaler.scale(loss * self._ranks.count if self._ranks.is_sharded else loss).backward()

    def state(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.schedule, "scaler": self._scaler}
        return {name: part.state_dict() for name, part in parts.items()} | {"schedule_start": str(self._start)}

    def restore(self, state: dict[str, Any], dimensions: Mapping[str, int] | None = None) -> bool:
        """Gives whether the caller's own optimiser or schedule has other learning rates than the stored one.

        Args:
            state: From `state`.
            dimensions: Of each weight that the stored run trained, in order. They may be more than this one's.
        """
        assert self._start is not None
        stored_rates = [group.get("initial_lr") for group in state["optimizer"]["param_groups"]]
        if self._owns_optimizer and dimensions is not None and list(dimensions) != list(self._dimensions):
            state["optimizer"] = self._renumbered(state["optimizer"], dimensions)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for index, own in state["optimizer"]["state"].items():
            own.update({name: like(each, weights[index]) for name, each in own.items() if isinstance(each, Tensor)})
        self.optimizer.load_state_dict(state["optimizer"])
        for index, own in state["optimizer"]["state"].items():  # torch has cast them to their weight's dtype
            loaded = self.optimizer.state[weights[index]]
            for name, each in own.items():
                if (
                    isinstance(each, Tensor)
                    and isinstance(loaded.get(name), Tensor)
                    and loaded[name].dtype != each.dtype
                ):
                    loaded[name] = each.to(loaded[name].device)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        is_same = (
            state.get("schedule_start", str(self._start)) == str(self._start) and stored_rates == self._start.peaks
        )
        # A function's schedule is in no state dict, and may have changed. One of another class may keep any state.
        if (is_same and not isinstance(self.schedule, LambdaLR)) or "last_epoch" not in state["schedule"]:
            self.schedule.load_state_dict(state["schedule"])
        else:
            self._start.advance_to(state["schedule"]["last_epoch"])
        return not is_same and not self._owns_optimizer

    def abandon_step(self) -> bool:
        """After an error. Gives whether that came in the middle of the update."""
        self.clear_gradients()
        if self._is_updating:  # A state that has taken no step may be half made, and is made again.
            for weight in [weight for weight, state in self.optimizer.state.items() if not state.get("step", 1)]:
                del self.optimizer.state[weight]
        return self._is_updating

    def clear_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def step(self, before: Callable[[], None], after: Callable[[], None]) -> Metrics:
        """`before` and `after` run around the update, and see the clipped gradients."""
        if self._ranks.count > 1 and not self._ranks.is_sharded:
            sum_gradients(self._weights, self._ranks)
        self._scaler.scale(torch.zeros((), device=self._device))  # the scaler sets itself up here
        if all(weight.grad is None for weight in self._weights):
            # Nothing had signal. Momentum and decay act all the same, as they would on a computed zero.
            for weight in self._weights:
                weight.grad = torch.zeros_like(weight)
        self._watch.check()
        self._scaler.unscale_(self.optimizer)
        norm = float(gathered(nn.utils.clip_grad_norm_(self._weights, self._config.max_grad_norm or math.inf)))
        learning_rate = float(self.optimizer.param_groups[0]["lr"])

        before()
        with self.updating:
            if is_finite := math.isfinite(norm):
                self._is_updating = True
                self._scaler.step(self.optimizer)
                self.schedule.step()
            self.version, self._is_updating = self.version + 1, False
        if not is_finite and not self._scaler.is_enabled():  # with loss scaling, that is how the scale is found
            logger.warning("The gradient of step %d is not finite, so the step changes nothing.", self.version)
        self._scaler.update()
        after()
        self.clear_gradients()
        return {"grad_norm": norm, "learning_rate": learning_rate} | ({} if is_finite else {"skipped_step": 1.0})

    def _renumbered(self, stored: dict[str, Any], dimensions: Mapping[str, int]) -> dict[str, Any]:
        """An optimiser's state knows each weight by its place in the groups."""
        old, new = (_names_by_decay(each, self._config) for each in (dimensions, self._dimensions))
        old_place, new_place = ({n: i for i, n in enumerate(chain(*each.values()))} for each in (old, new))
        groups = dict(zip(old, stored["param_groups"], strict=True))
        kept = {name: place for name, place in old_place.items() if name in new_place and place in stored["state"]}
        return {
            "state": {new_place[name]: stored["state"][place] for name, place in kept.items()},
            "param_groups": [groups[decay] | {"params": [new_place[n] for n in own]} for decay, own in new.items()],
        }


def _names_by_decay(dimensions: Mapping[str, int], config: GRPOConfig) -> dict[float, list[str]]:
    """`dimensions` has each weight's number of them. Biases and norms have no decay."""
    groups: dict[float, list[str]] = {}
    for name, count in dimensions.items():
        groups.setdefault(0.0 if count < 2 or "bias" in name.lower() else config.weight_decay, []).append(name)
    return groups


def _optimizer(model: nn.Module, config: GRPOConfig) -> torch.optim.Optimizer:
    weights = trainable(model)
    by_decay = _names_by_decay({name: weight.dim() for name, weight in weights.items()}, config)
    groups = [{"params": [weights[name] for name in names], "weight_decay": decay} for decay, names in by_decay.items()]
    adam: dict[str, Any] = {
        "lr": config.learning_rate,
        "betas": (float(config.adam_beta1), float(config.adam_beta2)),
        "eps": config.adam_epsilon,
    }
    if config.optim.startswith("adamw_torch"):
        return torch.optim.AdamW(groups, **adam, fused=config.optim.endswith("fused") or None)
    if config.optim == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    if config.optim == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=config.learning_rate, scale_parameter=False, relative_step=False)
    if find_spec("bitsandbytes") is None:
        raise InputError(f"`optim` {config.optim!r} needs bitsandbytes: pip install bitsandbytes")
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

    paged = {"paged_adamw_8bit": PagedAdamW8bit, "paged_adamw_32bit": PagedAdamW32bit}
    optimizer: torch.optim.Optimizer = paged.get(config.optim, AdamW8bit)(groups, **adam)
    return optimizer
