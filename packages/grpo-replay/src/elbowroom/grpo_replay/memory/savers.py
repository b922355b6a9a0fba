"""The one place where options turn into elbowroom's other packages. Each is imported only if it is needed."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..config import GRPOConfig
from ..model.hardware import Hardware
from ..types import InputError, Metrics
from .planner import GPU, OFFLOAD_BUDGET, Choices, Plan

_UNGUARDED = 0.02  # of a CPU's budget, for what is not a tensor and so cannot be refused
_ALL = 2**62


def _sibling(name: str, option: str) -> Any:
    try:
        return import_module(f"elbowroom.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"elbowroom.{name}":
            raise
        folder = name.replace("_", "-")
        advice = f"From a clone of elbowroom, run `pip install ./packages/{folder}`."
        raise InputError(f"`{option}` needs elbowroom-{folder}. {advice}") from None


class Savers:
    def __init__(self, config: GRPOConfig, hardware: Hardware, plan: Plan | None = None) -> None:
        self._config, self._device, self.plan = config, hardware.device, plan
        self.choices = choices = Choices.by_hand(config) if plan is None else plan.choices
        self._can_measure = self._device.type == "cuda" or sys.platform == "linux"
        self.will_stream = choices.weight_budget is not None
        self._memory = None if plan is None else _sibling("memory_utils", "memory_budget")
        self._fp8 = _sibling("fp8_kernels", "fp8") if config.fp8 else None
        # Under a CPU's budget it also loads, as `from_pretrained` holds the file beside the weights.
        reads_in_place = self.will_stream or (plan is not None and self._device.type == "cpu")
        option = "memory_budget" if config.weight_budget is None else "weight_budget"
        self._weights = _sibling("offload_weights", option) if reads_in_place else None
        self.offloader = None
        if choices.offload_activations:
            kind = _sibling("offload_activations", "offload_activations").OffloadActivations
            self.offloader = kind(offload_dir=config.offload_dir, device_budget=OFFLOAD_BUDGET)

    def load(self, name: str, options: dict[str, Any]) -> Any:
        """A base model, or None if transformers is to load it."""
        own = {key: value for key, value in options.items() if key != "device_map"}
        if "quantization_config" in own:
            return None
        if self._fp8 is not None:
            own["dtype"] = None if own["dtype"] == "auto" else own["dtype"]
            device = "cpu" if self.will_stream else self._device
            return self._fp8.load_fp8_model(name, device=device, model_class=AutoModelForCausalLM, **own)
        if self._weights is None:
            return None
        places = {"device": self._device, "offload_dir": self._config.offload_dir, "model_class": AutoModelForCausalLM}
        model = self._weights.load_streamed(name, budget=self.choices.weight_budget or _ALL, **places, **own)
        if not self.will_stream:
            self._weights.streaming_handle(model).remove()
        return model

    def quantize(self, model: Any) -> None:
        if self._fp8 is not None and not any(isinstance(each, self._fp8.FP8Linear) for each in model.modules()):
            self._fp8.quantize_model(model)

    def stream(self, model: Any) -> None:
        """Once the adapter is on it."""
        if self.choices.weight_budget is None:
            return
        assert self._weights is not None
        if self._weights.streaming_handle(model) is None:
            budget = self.choices.weight_budget + sum(each.nbytes for each in model.parameters() if each.requires_grad)
            self._weights.stream_weights(
                model, budget=budget, device=self._device, offload_dir=self._config.offload_dir
            )

    def saving_activations(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.offloader is None else self.offloader

    @contextmanager
    def within_budget(self) -> Iterator[None]:
        if self._memory is None or self.plan is None or self.plan.budget is None or not self._can_measure:
            yield
            return
        budget = self.plan.budget
        limit = budget - GPU.libraries if self._device.type == "cuda" else int(budget * (1 - _UNGUARDED))
        try:
            with self._memory.memory_budget(limit, self._device):
                yield
        finally:
            self._memory.clear_device_cache()  # for what follows, such as the plot

    def is_lack_of_memory(self, error: Exception) -> bool:
        is_known = self._memory is not None and self._memory.should_reduce_batch_size(error)
        return is_known or isinstance(error, torch.OutOfMemoryError)

    def peaks(self) -> Metrics:
        """Since the process began."""
        if self.plan is None or not self._can_measure:
            return {}
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self._device) + GPU.libraries
        else:
            # Not `ru_maxrss`, which starts from the parent's.
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return {"memory/peak_bytes": peak, "memory/predicted_bytes": self.plan.peak}
