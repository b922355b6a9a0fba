"""The optimiser, its schedule, loss scaling and clipping."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from ..config.settings import OptimizerSettings
from ..distributed.replicas import sum_gradients
from ..distributed.sharding import gathered, shard_like
from ..model.policy import Policy
from ..model.weights import trainable
from ..types import Metrics
from .missing_gradients import GradientWatch
from .optimizer_factory import follows_a_metric, make_optimizer, make_schedule, names_by_decay
from .schedule_start import ScheduleStart

logger = logging.getLogger(__name__)

_HYPERPARAMETERS = "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"


class OptimizerRunner:
    """Turns a step's gradients into new weights.

    `optimizer` and `schedule` are the user's, or None to make them. `offload` wraps an optimiser to offload its state.
    """

    def __init__(
        self,
        policy: Policy,
        settings: OptimizerSettings,
        optimizer: Any,
        schedule: Any,
        offload: Callable[[Any], Any] | None = None,
    ) -> None:
        self._policy, self.settings, self._ranks = policy, settings, policy.hardware.ranks
        self._weights = list(trainable(policy.model).values())
        self._dimensions = {name: weight.dim() for name, weight in trainable(policy.model).items()}
        self._owns_optimizer = optimizer is None
        self._watch = GradientWatch(policy.model)
        self._is_offloaded, self._offload, self._made_with = (
            offload is not None,
            offload or (lambda plain: plain),
            settings,
        )
        self.optimizer = self._offload(optimizer or make_optimizer(policy.model, settings))
        self.schedule = self._given_schedule = schedule
        is_fp16 = policy.hardware.mixed_dtype == torch.float16
        self._scaler = torch.amp.GradScaler(policy.hardware.device.type, enabled=is_fp16)
        self._is_updating = False
        self._start = None if schedule is None else ScheduleStart(self.optimizer, schedule)

    def start(self, steps: int, done: int = 0) -> None:
        """Make the learning-rate schedule for a run of `steps` steps, of which `done` are behind it."""
        self._policy.version, self._is_updating = done, False
        self.clear_gradients()
        if self._given_schedule is None:
            self._follow_settings()
            self.schedule = make_schedule(self.optimizer, self.settings, steps)
            self._start = ScheduleStart(self.optimizer, self.schedule)

    def _follow_settings(self) -> None:
        """Apply the options that a script has changed since the optimiser was made. A new rate keeps its state."""
        before, now = self._made_with, self.settings
        changed = {name: getattr(now, name) for name in _HYPERPARAMETERS if getattr(now, name) != getattr(before, name)}
        self._made_with = replace(before, learning_rate=now.learning_rate, **changed)
        if self._owns_optimizer and changed:
            self.optimizer = self._offload(make_optimizer(self._policy.model, self._made_with))
        elif self._owns_optimizer and now.learning_rate != before.learning_rate:
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] = now.learning_rate

    def use_weights_for(self, training: bool) -> None:
        """A schedule-free optimiser trains one point, and has another to evaluate and save. Put that one in place."""
        if switch := getattr(self.optimizer, "train" if training else "eval", None):
            with self._policy.update_lock:
                switch()

    def backward(self, loss: Tensor) -> None:
        # FSDP takes the mean over ranks, and each loss is a share of a sum.
        self._scaler.scale(loss * self._ranks.count if self._ranks.is_sharded else loss).backward()

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.schedule, "scaler": self._scaler}
        return {name: part.state_dict() for name, part in parts.items()} | {"schedule_start": str(self._start)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state["dimensions"]`, if present, has the `dim()` of each weight that the stored run trained, in order.

        That run may have trained more weights than this one, such as a vision tower's.
        """
        dimensions = state.get("dimensions", self._dimensions)
        assert self._start is not None
        stored_rates = [group.get("initial_lr") for group in state["optimizer"]["param_groups"]]
        if self._owns_optimizer and list(dimensions) != list(self._dimensions):
            state["optimizer"] = self._renumbered(state["optimizer"], dimensions)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        stored = [
            (weights[index], moments, name)
            for index, moments in state["optimizer"]["state"].items()
            for name in moments
            if isinstance(moments[name], Tensor)
        ]
        for weight, moments, name in stored:
            moments[name] = shard_like(moments[name], weight)
        self.optimizer.load_state_dict(state["optimizer"])
        for weight, moments, name in (
            () if self._is_offloaded else stored
        ):  # torch has cast the moments to their weight's dtype.
            loaded = self.optimizer.state[weight].get(name)
            if isinstance(loaded, Tensor) and loaded.dtype != moments[name].dtype:
                self.optimizer.state[weight][name] = moments[name].to(loaded.device)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        is_same = (
            state.get("schedule_start", str(self._start)) == str(self._start) and stored_rates == self._start.peaks
        )
        # A function's schedule is in no state dict, and may have changed. One of another class may keep any state.
        can_replay = "last_epoch" in state["schedule"] and not follows_a_metric(self.schedule)
        if (is_same and not isinstance(self.schedule, LambdaLR)) or not can_replay:
            self.schedule.load_state_dict(state["schedule"])
        else:
            self._start.advance_to(state["schedule"]["last_epoch"])
        if not is_same and not self._owns_optimizer and self._ranks.index == 0:
            logger.warning("The learning rate follows the optimiser and the schedule that are given now.")

    def abandon_step(self) -> bool:
        """Drop a failed step's gradients, and return whether the error came in the middle of the update."""
        self.clear_gradients()
        if self._is_updating:  # A state that has taken no step may be half made, and is made again.
            for weight in [weight for weight, state in self.optimizer.state.items() if not state.get("step", 1)]:
                del self.optimizer.state[weight]
        return self._is_updating

    def clear_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def step(self, notify: Callable[[str], None]) -> Metrics:
        """Clip the gradient and update the weights. `notify` runs the callbacks, which see the clipped gradient."""
        if self._ranks.count > 1 and not self._ranks.is_sharded:
            sum_gradients(self._weights, self._ranks)
        self._scaler.scale(torch.zeros((), device=self._policy.hardware.device))  # This makes the scaler set itself up.
        if all(weight.grad is None for weight in self._weights):
            # Nothing had signal. Momentum and decay act all the same, as they would on a computed zero.
            for weight in self._weights:
                if self._is_offloaded:  # Through backward, a streamed model's gradient leaves the device at once.
                    torch.autograd.backward(weight, weight.new_zeros(()).expand_as(weight))
                else:
                    weight.grad = torch.zeros_like(weight)
        self._watch.check()
        self._scaler.unscale_(self.optimizer)
        norm = float(gathered(nn.utils.clip_grad_norm_(self._weights, self.settings.max_grad_norm or math.inf)))
        learning_rate = float(self.optimizer.param_groups[0]["lr"])

        notify("on_pre_optimizer_step")
        with self._policy.update_lock:
            if is_finite := math.isfinite(norm):
                self._is_updating = True
                self._scaler.step(self.optimizer)
                if not follows_a_metric(self.schedule):
                    self.schedule.step()
            self._policy.version, self._is_updating = self._policy.version + 1, False
        if not is_finite and not self._scaler.is_enabled():  # Loss scaling finds its scale that way.
            logger.warning("The gradient of step %d is not finite, so the step changes nothing.", self._policy.version)
        self._scaler.update()
        notify("on_optimizer_step")
        self.clear_gradients()
        return {"grad_norm": norm, "learning_rate": learning_rate} | ({} if is_finite else {"skipped_step": 1.0})

    def _renumbered(self, stored: dict[str, Any], dimensions: Mapping[str, int]) -> dict[str, Any]:
        """Map a stored optimiser state to this run's weights. The state knows a weight only by its index."""
        old, new = (names_by_decay(run, self.settings) for run in (dimensions, self._dimensions))
        old_place, new_place = ({n: i for i, n in enumerate(chain(*run.values()))} for run in (old, new))
        groups = dict(zip(old, stored["param_groups"], strict=True))
        kept = {name: place for name, place in old_place.items() if name in new_place and place in stored["state"]}
        return {
            "state": {new_place[name]: stored["state"][place] for name, place in kept.items()},
            "param_groups": [groups[decay] | {"params": [new_place[n] for n in names]} for decay, names in new.items()],
        }
