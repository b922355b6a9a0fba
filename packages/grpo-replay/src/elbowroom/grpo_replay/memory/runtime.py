"""Applying a memory strategy, whether the planner chose it or the user did."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..config.settings import MemorySettings
from ..model.hardware import Hardware
from ..model.micro_batches import ENOUGH_CPU_TOKENS, TokenLimit
from ..model.policy import Policy
from ..oom_retry import OomRetry
from .budget import BudgetGuard
from .plan import MemoryStrategy, Plan
from .siblings import import_sibling
from .update_footprint import OFFLOAD_BUDGET
from .weight_loader import WeightLoader


class MemoryRuntime:
    """What a run uses to save memory.

    Attributes:
        plan: The planner's result, or None without a `memory_budget`.
        strategy: The batch sizes and the memory savings in use.
        budget: Enforces the budget.
        weights: Loads, quantizes and streams the frozen weights.
        offloader: The context to run forward and backward in. It offloads activations if the strategy does.
    """

    def __init__(self, settings: MemorySettings, hardware: Hardware, plan: Plan | None) -> None:
        self.settings, self.plan, self._ranks = settings, plan, hardware.ranks
        self.strategy = MemoryStrategy.from_settings(settings) if plan is None else plan.strategy
        self.budget = BudgetGuard(plan, hardware.device)
        self.weights = WeightLoader(settings, hardware.device, self.strategy.weight_budget)
        self.offloader: AbstractContextManager[Any] = nullcontext()
        if self.strategy.offload_activations:
            option = "`offload_activations`" if settings.offload_activations else "`memory_budget`"
            offloader_class = import_sibling("offload_activations", option).OffloadActivations
            self.offloader = offloader_class(offload_dir=settings.offload_dir, device_budget=OFFLOAD_BUDGET)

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
