"""The one place where options turn into elbowroom's other packages. Each is imported only if it is needed."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import GradientCheckpointingLayer

from ..config import GRPOConfig
from ..model.architecture import is_quantized, unwrapped
from ..model.hardware import Hardware
from ..model.origin import Origin
from ..model.towers import tower_names
from ..types import InputError, Metrics
from .gpu_usage import expected_overhead, peak_bytes
from .plan import Choices, Plan
from .shrinking import ShrinkingSize, is_out_of_gpu_memory
from .update_footprint import OFFLOAD_BUDGET

_UNGUARDED = 0.02  # of a CPU's budget, for what is not a tensor and so cannot be refused
_OVER_PLAN = 1.05  # times the prediction, from where glibc is made to give back what it keeps
_NEAR_LIMIT = 0.8  # of a GPU's limit. Emptying the cache costs time, so it is not done below that
_ALL = 2**62


def _sibling(name: str, user: str) -> Any:
    try:
        return import_module(f"elbowroom.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"elbowroom.{name}":
            raise
        folder = name.replace("_", "-")
        advice = f"From a clone of elbowroom, run `pip install ./packages/{folder}`."
        raise InputError(f"{user} needs elbowroom-{folder}. {advice}") from None


def release_leftovers() -> None:
    """Of an earlier trainer or a refused one, which would count against the budget."""
    _sibling("memory_utils", "`memory_budget`").clear_device_cache(garbage_collection=True)


class Savers:
    def __init__(self, config: GRPOConfig, hardware: Hardware, plan: Plan | None = None) -> None:
        self._config, self._device, self._ranks, self.plan = config, hardware.device, hardware.ranks, plan
        self.choices = choices = Choices.by_hand(config) if plan is None else plan.choices
        self._can_measure = self._device.type == "cuda" or sys.platform == "linux"
        self.will_stream = choices.weight_budget is not None
        self._memory = None if plan is None else _sibling("memory_utils", "`memory_budget`")
        self._fp8 = _sibling("fp8_kernels", "`fp8`") if config.fp8 else None
        # Under a CPU's budget it also loads, as `from_pretrained` holds the file beside the weights.
        self._reads_in_place = self.will_stream or (
            plan is not None and self._device.type == "cpu" and os.name == "posix"
        )
        self._offloads_towers = self.will_stream or (plan is not None and os.name == "posix")
        user = "`memory_budget`" if config.weight_budget is None else "`weight_budget`"
        self._weights = _sibling("offload_weights", user) if self._offloads_towers else None
        self._gpu_limit: int | None = None
        self.offloader = None
        if choices.offload_activations:
            user = "`offload_activations`" if config.offload_activations else "`memory_budget`"
            kind = _sibling("offload_activations", user).OffloadActivations
            self.offloader = kind(offload_dir=config.offload_dir, device_budget=OFFLOAD_BUDGET)

    def load(self, origin: Origin) -> Any:
        """The base model, or None if transformers is to load it."""
        options = {key: value for key, value in origin.options.items() if key != "device_map"}
        options |= {"device": self._device, "model_class": origin.model_class}
        if hasattr(origin.model_class, "config_class") and "config" not in options:
            options["architectures"] = [origin.model_class.__name__]  # Or a head that it lacks would start afresh.
        if "quantization_config" in options:
            return None
        if self._fp8 is not None or origin.narrowing == "fp8":
            fp8, folder = _sibling("fp8_kernels", "An FP8 checkpoint"), self._disk() if self.will_stream else None
            return fp8.load_fp8_model(origin.name, offload_dir=folder, **options)
        towers = origin.towers if self._offloads_towers else []
        if self._weights is None or not (self._reads_in_place or towers) or not origin.can_read_in_place():
            return None
        options |= {"budget": self.choices.weight_budget if self.will_stream else _ALL, "idle": towers}
        model = self._weights.load_streamed(origin.name, offload_dir=self._config.offload_dir, **options)
        if not (self.will_stream or towers):
            self._weights.streaming_handle(model).remove()
        return model

    def quantize(self, model: Any) -> None:
        """One that was loaded already."""
        if self._fp8 is not None and not is_quantized(model):
            self._fp8.quantize_model(model)

    def leaves_on_host(self, model: Any) -> bool:
        """Whether `stream` is to take the model to its device, as not all of it goes there."""
        return self.will_stream or bool(self._idle_modules(model) and not is_quantized(model))

    def stream(self, model: Any) -> None:
        """Once the adapter is on it."""
        idle = self._idle_modules(model)
        if self._weights is None or not (self.will_stream or idle) or self._weights.streaming_handle(model) is not None:
            return
        trainable = sum(each.nbytes for each in model.parameters() if each.requires_grad)
        budget = _ALL if self.choices.weight_budget is None else self.choices.weight_budget + trainable
        self._weights.stream_weights(
            unwrapped(model), budget=budget, device=self._device, offload_dir=self._config.offload_dir, idle=idle
        )

    def saving_activations(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.offloader is None else self.offloader

    def defragment(self) -> None:
        """Call it between passes and phases. Near a GPU's limit, it gives the allocator's free segments back.

        Otherwise the next tensors would split them, and a small one that lasts would keep a large one reserved.
        """
        if self._gpu_limit is not None and torch.cuda.memory_reserved(self._device) > _NEAR_LIMIT * self._gpu_limit:
            torch.cuda.empty_cache()

    def pass_size(self, what: str, size: int | None) -> ShrinkingSize:
        """Ranks that make their passes together cannot start one again."""
        keeps_step = self._ranks.is_sharded or self._ranks.team_size > 1
        return ShrinkingSize(what, size, lambda error: not keeps_step and self._is_lack_of_memory(error))

    def own_size(self, what: str, size: int | None = None) -> ShrinkingSize:
        """For work that a rank does alone."""
        return ShrinkingSize(what, size, self._is_lack_of_memory)

    @contextmanager
    def within_budget(self, model: Any = None) -> Iterator[None]:
        if self._memory is None or self.plan is None or self.plan.budget is None or not self._can_measure:
            yield
            return
        budget = self.plan.budget
        is_gpu = self._device.type == "cuda"
        limit = budget - expected_overhead(self._device) if is_gpu else int(budget * (1 - _UNGUARDED))
        self._gpu_limit = limit if is_gpu else None
        try:
            with self._memory.memory_budget(limit, self._device), ExitStack() as hooks:
                for layer in model.modules() if model is not None and self._device.type == "cpu" else ():
                    if isinstance(layer, GradientCheckpointingLayer):
                        hooks.enter_context(layer.register_forward_hook(self._after_layer))
                yield
        finally:
            self._memory.clear_device_cache()  # for what follows, such as the plot

    def peaks(self) -> Metrics:
        """Since the process began."""
        if self.plan is None or not self._can_measure:
            return {}
        if self._device.type == "cuda":
            peak = peak_bytes(self._device)
        else:
            # Not `ru_maxrss`, which starts from the parent's.
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return {"memory/peak_bytes": peak, "memory/predicted_bytes": self.plan.peak}

    def _idle_modules(self, model: Any) -> list[str]:
        is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        return tower_names(model) if self._offloads_towers and not is_spread else []

    def _after_layer(self, _: object, __: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if getattr(hidden, "requires_grad", False):
            self._keep_near_plan()
            hidden.register_hook(self._keep_near_plan)  # and before the layer's backward

    def _keep_near_plan(self, *_: object) -> None:
        assert self._memory is not None
        assert self.plan is not None
        if psutil.Process().memory_info().rss > _OVER_PLAN * self.plan.peak:
            self._memory.clear_device_cache()

    def _is_lack_of_memory(self, error: Exception) -> bool:
        return is_out_of_gpu_memory(error) if self._memory is None else self._memory.should_reduce_batch_size(error)

    def _disk(self) -> str:
        """The folder that streaming itself would choose, which avoids one in RAM."""
        return self._config.offload_dir or str(_sibling("offload_weights.tiers.place", "Streaming").default_folder())
