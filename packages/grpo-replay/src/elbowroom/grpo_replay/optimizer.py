"""The optimiser, its schedule, loss scaling and clipping."""

import logging
import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from .config import GRPOConfig
from .model.hardware import Hardware
from .types import InputError, Metrics

logger = logging.getLogger(__name__)


class Stepper:
    """Turns a step's gradients into new weights."""

    def __init__(self, model: nn.Module, config: GRPOConfig, hardware: Hardware, optimizer: Any, schedule: Any) -> None:
        self._config = config
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = optimizer or _optimizer(model, config)
        self.schedule = self._given_schedule = schedule
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.mixed_dtype == torch.float16)
        self._device = hardware.device

    def start(self, steps: int) -> None:
        """Begin a run of this many steps."""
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

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def clear_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def step(self, before: Callable[[], None], after: Callable[[], None]) -> Metrics:
        """`before` and `after` run around the update, and see the clipped gradients."""
        if all(weight.grad is None for weight in self._weights):
            # Nothing had signal. Momentum and decay act all the same, as they would on a computed zero.
            self._scaler.scale(torch.zeros((), device=self._device))  # the scaler sets itself up here
            for weight in self._weights:
                weight.grad = torch.zeros_like(weight)
        self._scaler.unscale_(self.optimizer)
        norm = float(nn.utils.clip_grad_norm_(self._weights, self._config.max_grad_norm or math.inf))
        learning_rate = float(self.optimizer.param_groups[0]["lr"])

        before()
        if math.isfinite(norm):
            self._scaler.step(self.optimizer)
            self.schedule.step()
        elif not self._scaler.is_enabled():  # with loss scaling, that is how the scale is found
            logger.warning("A step's gradient is not finite, so the step changes nothing.")
        self._scaler.update()
        after()
        self.clear_gradients()
        return {"grad_norm": norm, "learning_rate": learning_rate}


def _optimizer(model: nn.Module, config: GRPOConfig) -> torch.optim.Optimizer:
    trainable = [(name.lower(), weight) for name, weight in model.named_parameters() if weight.requires_grad]
    by_decay: dict[float, list[Tensor]] = {}
    for name, weight in trainable:
        exempt = weight.dim() < 2 or "bias" in name
        by_decay.setdefault(0.0 if exempt else config.weight_decay, []).append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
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
