"""Applying a memory strategy, whether the planner chose it or the user did."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..config.settings import MemorySettings
from ..config.sizes import size_text
from ..inference.speculation.length import Speculation
from ..model.hardware import Hardware
from ..model.micro_batches import ENOUGH_CPU_TOKENS, TokenLimit
from ..model.policy import Policy
from ..model.weights import clone_model
from ..oom_retry import OomRetry
from .below import checkpoint_bytes
from .budget import BudgetGuard, measured_peak
from .link import LinkMeter
from .machine import free_disk
from .plan import MemoryStrategy, Workload
from .planner import make_plan, with_fastest_draft
from .siblings import import_sibling
from .timing import speculation
from .update_footprint import OFFLOAD_BUDGET
from .weight_loader import WeightLoader

logger = logging.getLogger(__name__)


class MemoryRuntime:
    """What a run uses to save memory. With a `workload`, the planner chooses it, or with no budget only the draft.

    Attributes:
        plan: The planner's result, or None without a `memory_budget`.
        strategy: The batch sizes and the memory savings in use.
        budget: Enforces the budget.
        weights: Loads, quantizes and streams the base model.
        offloader: The context to run forward and backward in. It offloads activations if the strategy does.
        offloading: The offload-weights package if the optimiser's state is offloaded, and otherwise None.
        speculation: How the engine drafts, or None for plain decoding.
        meter: Counts what crosses the link.
    """

    def __init__(self, settings: MemorySettings, hardware: Hardware, workload: Workload | None) -> None:
        plan = None if workload is None or settings.memory_budget is None else make_plan(workload)
        if workload is not None and plan is not None and hardware.ranks.index == 0:
            _warn_of_small_disk(workload)
        self.settings, self.plan, self._ranks, self._device = settings, plan, hardware.ranks, hardware.device
        self.strategy = strategy = MemoryStrategy.from_settings(settings) if plan is None else plan.strategy
        if workload is not None and plan is None:
            self.strategy = strategy = with_fastest_draft(workload, strategy)
        self.speculation: Speculation | None = None
        if strategy.speculative_tokens != 0:
            self.speculation = speculation(workload, strategy) if workload else Speculation(strategy.speculative_tokens)
        self.budget = BudgetGuard(plan, hardware.device)
        draft = workload.profile.draft if workload and strategy.draft_bytes else None
        self.weights = WeightLoader(settings, hardware, strategy.weight_budget, strategy.draft_bytes, draft)
        self.offloader: AbstractContextManager[Any] = nullcontext()
        if self.strategy.offload_activations:
            option = "`offload_activations`" if settings.offload_activations else "`memory_budget`"
            offloader_class = import_sibling("offload_activations", option).OffloadActivations
            self.offloader = offloader_class(offload_dir=settings.offload_dir, device_budget=OFFLOAD_BUDGET)
        self.meter = LinkMeter(self.offloader if strategy.offload_activations else None, self.speculation is not None)
        self.offloading: Any = None
        if self.strategy.offload_optimizer:
            self.offloading = import_sibling("offload_weights", "An offloaded optimiser")

    def offloaded(self, optimizer: Any) -> Any:
        """Return the optimiser with its state below the device. It has no master weights, which change results."""
        return self.offloading.OffloadedOptimizer(
            optimizer, offload_dir=self.settings.offload_dir, master_weights=False
        )

    def clone_for_reference(self, model: Any) -> Any:
        """Copy the model's trainable weights. If they are all of it and the optimiser is offloaded, stream the copy."""
        is_streamed = self.strategy.offload_optimizer and self.settings.trains_base
        if not is_streamed:
            return clone_model(model)
        self.meter.follow(copy := self.weights.streamed_copy(model))
        return copy

    def usage(self, model: Any, optimizer: Any) -> tuple[int, int | None, dict[str, int]]:
        """Return the measured peak, the budget, and the parts of the peak: the plan's, or those that can be counted."""
        peak = measured_peak(self._device)
        if self.plan is not None:
            return peak, self.plan.budget, self.plan.parts
        shards = self._ranks.count if self._ranks.is_sharded else 1
        resident = [weight for weight in model.parameters() if not hasattr(weight, "is_streamed")]
        states = () if self.offloading else (value for state in optimizer.state.values() for value in state.values())
        parts = {
            "resident weights": sum(weight.nbytes for weight in resident) // shards,
            "gradients": sum(weight.nbytes for weight in resident if weight.requires_grad) // shards,
            "optimiser": sum(getattr(value, "nbytes", 0) for value in states) // shards,
        }
        return peak, None, parts | {"activations, KV cache and the process": max(peak - sum(parts.values()), 0)}

    def token_limit(self, policy: Policy) -> TokenLimit:
        """Return how the policy's micro-batches are cut."""
        return TokenLimit(
            most=self.strategy.micro_batch_tokens or math.inf,
            enough=ENOUGH_CPU_TOKENS if policy.device.type == "cpu" else math.inf,
            longest_shared=0 if policy.sharing.obstacle(0) else policy.sharing.longest or math.inf,
            row_multiple=1 if self.plan is None else self.plan.row_multiple,
        )

    def oom_retry(self, task: str, size: int | None = None, is_collective: bool = False) -> OomRetry:
        """Make a batch size that shrinks on OOM. A collective task is not retried where ranks run in lockstep."""
        can_retry = not (is_collective and self._ranks.are_in_lockstep)
        return OomRetry(task, size, lambda error: can_retry and self.budget.is_oom(error))


def _warn_of_small_disk(workload: Workload) -> None:
    settings, size = workload.settings, checkpoint_bytes(workload)
    if settings.save_strategy != "no" and size > (free := free_disk(settings.output_dir)):
        message = "A checkpoint takes %s, and the disk of %s has %s free. Saving one will fail."
        logger.warning(message, size_text(size), settings.output_dir, size_text(free))
