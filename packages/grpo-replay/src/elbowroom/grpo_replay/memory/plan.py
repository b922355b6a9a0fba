"""The planner's vocabulary: a workload, a memory strategy for it, and a plan."""

import math
from dataclasses import dataclass

from ..config.settings import MemorySettings
from ..config.sizes import byte_count, size_text
from ..model.micro_batches import ENOUGH_CPU_TOKENS
from .profile import ModelProfile


@dataclass(frozen=True)
class MemoryStrategy:
    """The batch sizes and the memory savings of a run.

    Attributes:
        rollout_batch_size: The rows that are decoded at once. None means all that are sampled.
        weight_budget: The bytes of frozen weights on the device. None means that none is streamed.
    """

    micro_batch_size: int
    rollout_batch_size: int | None
    activation_checkpointing: bool
    offload_activations: bool
    weight_budget: int | None

    @classmethod
    def from_settings(cls, settings: MemorySettings) -> "MemoryStrategy":
        """Return the strategy that the user's options give, with no planning."""
        weights = None if settings.weight_budget is None else byte_count("weight_budget", settings.weight_budget)
        batch_size = settings.batches.per_device_train_batch_size
        size = min(settings.micro_batch_size or batch_size, batch_size)
        switches = bool(settings.activation_checkpointing), bool(settings.offload_activations)
        return cls(size, settings.rollout_batch_size, *switches, weights)


@dataclass(frozen=True)
class Workload:
    """A run at its largest: the longest prompt, with every completion at its longest.

    Attributes:
        prompts: The number of prompts that this rank samples at once.
        held_bytes: What the process holds before any model is loaded.
        device_bytes: The most that the process could hold.
        reward_bytes: The size of the reward models' weights.
        reward_loading_bytes: What is held beside those while they load.
        scoring_bytes: The activations of one batch in a reward model.
        row_bytes: The size of the data set's rows that the run holds at once.
    """

    settings: MemorySettings
    profile: ModelProfile
    prompt_tokens: int
    completion_tokens: int
    prompts: int
    is_gpu: bool
    held_bytes: int = 0
    device_bytes: int | None = None
    reward_bytes: int = 0
    reward_loading_bytes: int = 0
    scoring_bytes: int = 0
    row_bytes: int = 0

    @property
    def rows(self) -> int:
        return self.prompts * self.settings.batches.num_generations

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def shares_prompts(self) -> bool:
        return self.profile.longest_shared is None or self.sequence_tokens <= self.profile.longest_shared

    def largest_micro_batch(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Return the largest micro-batch's completions, and its tokens on this rank."""
        size = min(strategy.micro_batch_size, self.settings.batches.num_generations)
        packed = self.prompt_tokens + size * self.completion_tokens
        groups = min(strategy.micro_batch_size // size, math.inf if self.is_gpu else ENOUGH_CPU_TOKENS // packed)
        padded = self.sequence_tokens + -self.sequence_tokens % self.profile.saved.chunk
        groups, tokens = max(int(groups), 1), packed if self.shares_prompts else size * padded
        return groups * size, groups * tokens // self.settings.ranks_per_sequence

    def rollout_batch(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Return the rows that are decoded at once, and the tokens of their prompts."""
        rows, count = min(strategy.rollout_batch_size or self.rows, self.rows), self.settings.batches.num_generations
        prompts = max(rows // count, 1)
        return min(rows, prompts * count), prompts * self.prompt_tokens


@dataclass(frozen=True)
class Plan:
    """A strategy, the bytes by part that it is predicted to hold at its peak, and advice for the user."""

    strategy: MemoryStrategy
    parts: dict[str, int]
    budget: int | None
    advice: str = ""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        strategy = self.strategy
        shown = vars(strategy) | {
            "rollout_batch_size": strategy.rollout_batch_size or "all",
            "weight_budget": "all resident" if strategy.weight_budget is None else size_text(strategy.weight_budget),
        }
        lines = ["Strategy:", *(f"  {name:26}{value}" for name, value in shown.items()), "Predicted memory:"]
        lines += [f"  {name:26}{size_text(size)}" for name, size in self.parts.items() if size]
        of_budget = "" if self.budget is None else f", of a budget of {size_text(self.budget)}"
        return "\n".join([*lines, f"  {'peak':26}{size_text(self.peak)}{of_budget}", *filter(None, [self.advice])])
