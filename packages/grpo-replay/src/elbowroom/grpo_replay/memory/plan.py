"""The planner's vocabulary: the work, the strategy for it, and a plan."""

import math
from dataclasses import dataclass

from ..config.settings import MemorySettings, WorkloadSettings
from ..config.sizes import byte_count, size_text
from ..model.micro_batches import ENOUGH_CPU_TOKENS
from .profile import ModelProfile


@dataclass(frozen=True)
class MemoryStrategy:
    micro_batch_size: int
    rollout_batch_size: int | None  # None: all that is sampled at once
    activation_checkpointing: bool
    offload_activations: bool
    weight_budget: int | None  # None: none is streamed

    @classmethod
    def by_hand(cls, settings: MemorySettings) -> "MemoryStrategy":
        weights = None if settings.weight_budget is None else byte_count("weight_budget", settings.weight_budget)
        size = min(
            settings.micro_batch_size or settings.batches.per_device_train_batch_size,
            settings.batches.per_device_train_batch_size,
        )
        switches = bool(settings.activation_checkpointing), bool(settings.offload_activations)
        return cls(size, settings.rollout_batch_size, *switches, weights)


@dataclass(frozen=True)
class Workload:
    """At its largest: the longest prompt, with every completion at its longest."""

    memory: MemorySettings
    settings: WorkloadSettings
    profile: ModelProfile
    prompt_tokens: int
    completion_tokens: int
    prompts: int  # that this rank samples at once
    is_gpu: bool
    held_bytes: int = 0  # by the process, before any model
    device_bytes: int | None = None  # the most that it could hold
    reward_bytes: int = 0  # of reward models' weights
    reward_loading_bytes: int = 0
    scoring_bytes: int = 0  # of a pass through one

    @property
    def rows(self) -> int:
        return self.prompts * self.memory.batches.num_generations

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def shares_prompts(self) -> bool:
        return self.profile.longest_shared is None or self.sequence_tokens <= self.profile.longest_shared

    def largest_pass(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Its completions, and its tokens on this rank."""
        size = min(strategy.micro_batch_size, self.memory.batches.num_generations)
        packed = self.prompt_tokens + size * self.completion_tokens
        groups = min(strategy.micro_batch_size // size, math.inf if self.is_gpu else ENOUGH_CPU_TOKENS // packed)
        padded = self.sequence_tokens + -self.sequence_tokens % self.profile.saved.chunk
        groups, tokens = max(int(groups), 1), packed if self.shares_prompts else size * padded
        return groups * size, groups * tokens // self.settings.ranks_per_sequence

    def rollout_batch(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Its rows, and the tokens of its prompts."""
        rows, count = min(strategy.rollout_batch_size or self.rows, self.rows), self.memory.batches.num_generations
        prompts = max(rows // count, 1)
        return min(rows, prompts * count), prompts * self.prompt_tokens


@dataclass(frozen=True)
class Plan:
    strategy: MemoryStrategy
    parts: dict[str, int]  # at the peak
    budget: int | None
    advice: str = ""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        own = self.strategy
        shown = vars(own) | {
            "rollout_batch_size": own.rollout_batch_size or "all",
            "weight_budget": "all resident" if own.weight_budget is None else size_text(own.weight_budget),
        }
        lines = ["Choices:", *(f"  {name:26}{value}" for name, value in shown.items()), "Predicted memory:"]
        lines += [f"  {name:26}{size_text(size)}" for name, size in self.parts.items() if size]
        of_budget = "" if self.budget is None else f", of a budget of {size_text(self.budget)}"
        return "\n".join([*lines, f"  {'peak':26}{size_text(self.peak)}{of_budget}", *filter(None, [self.advice])])
