"""Holding the process to its memory budget, and measuring its peak."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import GradientCheckpointingLayer

from ..oom_retry import is_gpu_oom
from ..types import Metrics
from .gpu_usage import expected_overhead, peak_bytes
from .plan import Plan
from .siblings import import_sibling

_UNGUARDED = 0.02  # This share of a CPU's budget is for what is not a tensor, and so cannot be refused.
_OVER_PLAN = 1.05  # Above this multiple of the predicted peak, glibc is made to return the memory that it keeps.
_NEAR_LIMIT = 0.8  # Emptying a GPU's cache costs time, so it is not done below this share of the limit.


class BudgetGuard:
    """Enforces a plan's budget with memory-utils. With no plan, it does nothing."""

    def __init__(self, plan: Plan | None, device: torch.device) -> None:
        self._plan = plan if device.type == "cuda" or sys.platform == "linux" else None
        self._memory_utils = import_sibling("memory_utils", "`memory_budget`") if plan else None
        self.is_oom = self._memory_utils.should_reduce_batch_size if self._memory_utils else is_gpu_oom
        self._device, self._gpu_limit = device, math.inf

    @contextmanager
    def enforced(self, model: Any = None) -> Iterator[None]:
        """Make an allocation past the budget raise an OOM. On a CPU, also trim the heap between `model`'s layers."""
        if self._memory_utils is None or self._plan is None or self._plan.budget is None:
            yield
            return
        limit, is_gpu = int(self._plan.budget * (1 - _UNGUARDED)), self._device.type == "cuda"
        if is_gpu:
            # PyTorch's allocator still counts the memory that a sleeping vLLM has unmapped.
            self._gpu_limit = limit = self._plan.budget - expected_overhead(self._device) + self._plan.sleeping_bytes
        try:
            with self._memory_utils.memory_budget(limit, self._device), ExitStack() as hooks:
                for layer in () if model is None or is_gpu else model.modules():
                    if isinstance(layer, GradientCheckpointingLayer):
                        hooks.enter_context(layer.register_forward_hook(self._after_layer))
                yield
        finally:
            self._memory_utils.clear_device_cache()  # This makes room for what follows, such as the plot.

    def defragment(self) -> None:
        """Near a GPU's limit, release the allocator's free segments. Call it between micro-batches and phases.

        Otherwise the next tensors would split them, and a small one that lasts would keep a large one reserved.
        """
        if self._gpu_limit < math.inf and torch.cuda.memory_reserved(self._device) > _NEAR_LIMIT * self._gpu_limit:
            torch.cuda.empty_cache()

    def peaks(self) -> Metrics:
        """Return the measured peak since the process began, and the predicted one."""
        if self._plan is None:
            return {}
        return {"memory/peak_bytes": measured_peak(self._device), "memory/predicted_bytes": self._plan.peak}

    def _after_layer(self, _: object, __: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if getattr(hidden, "requires_grad", False):
            self._trim_heap()
            hidden.register_hook(self._trim_heap)  # It runs again before the layer's backward.

    def _trim_heap(self, *_: object) -> None:
        if self._memory_utils and self._plan and psutil.Process().memory_info().rss > _OVER_PLAN * self._plan.peak:
            self._memory_utils.clear_device_cache()


def measured_peak(device: torch.device) -> int:
    """Return the most memory that the process has held on the device. On a CPU without /proc, it is the present RSS."""
    if device.type == "cuda":
        return peak_bytes(device)
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    # `ru_maxrss` would start from the parent process's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def free_unused_memory() -> None:
    """Free what an earlier or a refused trainer left behind, which would count against the budget."""
    import_sibling("memory_utils", "`memory_budget`").clear_device_cache(garbage_collection=True)
