"""The planner's vocabulary: a workload, a memory strategy for it, and a plan."""

import math
from dataclasses import dataclass, field, replace

from ..config.settings import MemorySettings
from ..config.sizes import byte_count, size_text
from ..data.image_reader import ImageSize
from ..errors import InputError
from ..inference.capacity import Capacity, choose_capacity
from ..model.micro_batches import ENOUGH_CPU_TOKENS, part_tokens
from .profile import ModelProfile

_SLEEPING_VLLM = 2**30  # This allows for its CUDA graphs and buffers, which stay. It was not measured on a card.


@dataclass(frozen=True)
class MemoryStrategy:
    """The batch sizes and the memory savings of a run.

    Attributes:
        micro_batch_size: The most completions in a micro-batch.
        rollout_batch_size: The most rows that are decoded at once. None means all that are sampled.
        weight_budget: The bytes of the base model on the device. None means that none is streamed. If it is set and the
            base model trains, its gradients leave the device.
        micro_batch_tokens: The most tokens in a micro-batch, or None for no limit.
        kv_cache_bytes: The most memory for the KV cache's pages, which always hold one sequence. None is no limit.
        cpu_kernels: Whether rollouts on a CPU use our compiled kernels. None leaves that to the engine.
        offload_optimizer: Whether the optimiser's state is below the device, and with no adapter the KL reference too.
        speculative_tokens: The length of a draft. 0 is plain decoding, and None follows what is accepted.
        draft_bits: The bits of the copy that drafts. With None, drafts are looked up in the text.
        draft_bytes: That copy's part of `weight_budget`.
    """

    micro_batch_size: int
    rollout_batch_size: int | None
    activation_checkpointing: bool
    offload_activations: bool
    weight_budget: int | None
    micro_batch_tokens: int | None = None
    kv_cache_bytes: int | None = None
    cpu_kernels: bool | None = None
    offload_optimizer: bool = False
    speculative_tokens: int | None = 0
    draft_bits: int | None = None
    draft_bytes: int = 0

    @property
    def draft_text(self) -> str | None:
        """How tokens are drafted, in words, or None if they are not."""
        if self.speculative_tokens == 0:
            return None
        source = f"a copy of {size_text(self.draft_bytes)} in {self.draft_bits} bits" if self.draft_bits else "lookup"
        return f"{self.speculative_tokens or 'an adaptive number of'} tokens, by {source}"

    @classmethod
    def from_settings(cls, settings: MemorySettings) -> "MemoryStrategy":
        """Return the strategy that the user's options give, with no planning. Refuse those that do not go together."""
        streams_trainable = settings.trains_base and settings.weight_budget is not None
        if streams_trainable and (obstacle := settings.streaming_obstacle):
            raise InputError(f"With {obstacle}, `weight_budget` streams only frozen weights. Give a `peft_config`.")
        if settings.offload_optimizer and (obstacle := settings.optimizer_obstacle):
            raise InputError(f"`offload_optimizer` cannot be used with {obstacle}.")
        weights = None if settings.weight_budget is None else byte_count("weight_budget", settings.weight_budget)
        batch_size = settings.batches.per_device_train_batch_size
        size = min(settings.micro_batch_size or batch_size, batch_size)
        switches = bool(settings.activation_checkpointing), bool(settings.offload_activations)
        offloads = streams_trainable or bool(settings.offload_optimizer)
        return cls(
            size,
            settings.rollout_batch_size,
            *switches,
            weights,
            offload_optimizer=offloads,
            speculative_tokens=settings.speculative_tokens or 0,
        )


@dataclass(frozen=True)
class Workload:
    """A run at its largest: the longest prompt, with every completion at its longest.

    Attributes:
        prompts: The number of prompts that this rank samples at once.
        held_bytes: What the process holds before any model is loaded.
        device_bytes: The most that the process could hold.
        vllm_bytes: What a colocated vLLM takes of the device while it is awake.
        reward_bytes: The size of the reward models' weights.
        reward_loading_bytes: What is held beside those while they load.
        scoring_bytes: The activations of one batch in a reward model.
        row_bytes: The size of the data set's rows that the run holds at once.
        has_own_prompts: Whether each rollout may have another prompt, as after an environment's `reset`.
        has_tool_images: Whether tools may return images, which are then encoded beside the KV cache.
        images: The largest images in any prompt.
        held_images: How many times that much the run holds at once.
        host_bytes: The host memory that a GPU's process may take, or None for no limit.
        host_held_bytes: What a GPU's process holds of that before any model is loaded.
        disk_bytes: The free space in the offload folder, or None for no limit.
        link_rate: The bytes a second at which streamed weights arrive. None is a CPU's page cache, or a usual GPU link.
        threads: The threads that a CPU computes with.
    """

    settings: MemorySettings
    profile: ModelProfile
    prompt_tokens: int
    completion_tokens: int
    prompts: int
    is_gpu: bool
    held_bytes: int = 0
    device_bytes: int | None = None
    vllm_bytes: int = 0
    reward_bytes: int = 0
    reward_loading_bytes: int = 0
    scoring_bytes: int = 0
    row_bytes: int = 0
    has_own_prompts: bool = False
    has_tool_images: bool = False
    images: ImageSize = ImageSize()
    held_images: int = 0
    host_bytes: int | None = None
    host_held_bytes: int = 0
    disk_bytes: int | None = None
    link_rate: float | None = None
    threads: int = 2

    def streams_trainable(self, strategy: MemoryStrategy) -> bool:
        return not self.profile.is_adapted and strategy.weight_budget is not None

    def on_device(self, strategy: MemoryStrategy) -> "Workload":
        """Return the workload as the device sees it. Trainable weights that are streamed are like frozen ones there."""
        if not self.streams_trainable(strategy):
            return self
        return replace(self, profile=replace(self.profile, frozen=self.profile.streamable, trainable_bytes=0))

    @property
    def sleeping_bytes(self) -> int:
        """The part of a colocated vLLM's memory that is free between rollouts."""
        return max(self.vllm_bytes - _SLEEPING_VLLM, 0) if self.settings.vllm_enable_sleep_mode else 0

    def with_vllm(self, total_bytes: int) -> "Workload":
        """Add a colocated vLLM, if the run has one. It takes its share of the whole device, whatever the budget."""
        share = self.settings.vllm_gpu_memory_utilization if self.settings.is_colocated else 0
        return replace(self, vllm_bytes=int(share * total_bytes))

    @property
    def rows(self) -> int:
        return self.prompts * self.settings.batches.num_generations

    @property
    def rows_per_prompt(self) -> int:
        return 1 if self.has_own_prompts else self.settings.batches.num_generations

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def shares_prompts(self) -> bool:
        return self.profile.longest_shared is None or self.sequence_tokens <= self.profile.longest_shared

    @property
    def is_paged(self) -> bool:
        """Whether rollouts use the paged KV cache."""
        return self.profile.longest_paged is None or self.sequence_tokens <= self.profile.longest_paged

    @property
    def can_speculate(self) -> bool:
        """Whether our engine decodes, with a cache from which a draft can be taken back."""
        cache = self.profile.model_cache
        return self.is_paged and not self.settings.use_vllm and not (cache and cache.per_row)

    def full_micro_batch(self, most_completions: int) -> tuple[int, int]:
        """Return the completions and the tokens of a micro-batch whose sequences are all at their longest."""
        size = min(most_completions, self.rows_per_prompt)
        if not self.is_gpu:
            size = min(size, math.ceil(part_tokens(self.prompt_tokens, ENOUGH_CPU_TOKENS) / self.completion_tokens))
        packed = self.prompt_tokens + size * self.completion_tokens
        groups = min(most_completions // size, math.inf if self.is_gpu else ENOUGH_CPU_TOKENS // packed)
        padded = self.sequence_tokens + -self.sequence_tokens % self.profile.saved.chunk
        groups, tokens = max(int(groups), 1), packed if self.shares_prompts else size * padded
        return groups * size, groups * tokens

    def largest_micro_batch(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Return the completions at their longest that fit in a micro-batch, and its tokens on this rank."""
        batches = map(self.full_micro_batch, halves(strategy.micro_batch_size))
        completions, tokens = next(batch for batch in batches if batch[1] <= (strategy.micro_batch_tokens or math.inf))
        return completions, tokens // self.settings.ranks_per_sequence

    def rollout_batch(self, strategy: MemoryStrategy) -> tuple[int, int]:
        """Return the rows that are decoded at once, and the tokens of their prompts."""
        rows = min(strategy.rollout_batch_size or self.rows, self.rows)
        return rows, -(-rows // self.rows_per_prompt) * self.prompt_tokens

    def cache_capacity(self, strategy: MemoryStrategy) -> Capacity:
        """Return the paged KV cache that the engine would allocate."""
        prompts, rooms = (
            [self.prompt_tokens] * (self.rows // self.rows_per_prompt),
            [self.completion_tokens] * self.rows,
        )
        limit = math.inf if strategy.kv_cache_bytes is None else strategy.kv_cache_bytes
        rows, cache = self.rollout_batch(strategy)[0], self.profile.model_cache
        return choose_capacity(prompts, rooms, rows, self.profile.token_bytes, limit, bool(cache and cache.per_row))

    def uses_cpu_kernels(self, strategy: MemoryStrategy) -> bool:
        is_possible = self.profile.suits_cpu_kernels and self.is_paged and not (self.is_gpu or self.settings.use_vllm)
        return is_possible and strategy.cpu_kernels is not False


def halves(size: int) -> list[int]:
    """Return `size`, half of it, and so on down to 1."""
    return [size, *halves(-(-size // 2))] if size > 1 else [1]


@dataclass(frozen=True)
class Plan:
    """A strategy, the bytes by part that it is predicted to hold at its peak, and advice for the user.

    `row_multiple` is as for `TokenLimit`. `host` and `disk` have the bytes below the device, by part.
    `sleeping_bytes` is what a colocated vLLM gives up between rollouts.
    """

    strategy: MemoryStrategy
    parts: dict[str, int]
    budget: int | None
    advice: str = ""
    row_multiple: int = 1
    host: dict[str, int] = field(default_factory=dict)
    disk: dict[str, int] = field(default_factory=dict)
    sleeping_bytes: int = 0

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        strategy = self.strategy
        shown = vars(strategy) | {
            "rollout_batch_size": strategy.rollout_batch_size or "all",
            "weight_budget": "all resident" if strategy.weight_budget is None else size_text(strategy.weight_budget),
        }
        shown["kv_cache_bytes"] = size_text(strategy.kv_cache_bytes) if strategy.kv_cache_bytes else None
        shown |= {"speculative_tokens": None, "draft_bits": None, "draft_bytes": None, "draft": strategy.draft_text}
        chosen = (f"  {name:28}{value}" for name, value in shown.items() if value is not None)
        lines = ["Strategy:", *chosen, "Predicted memory:"]
        lines += [f"  {name:28}{size_text(size)}" for name, size in self.parts.items() if size]
        of_budget = "" if self.budget is None else f", of a budget of {size_text(self.budget)}"
        lines.append(f"  {'peak':28}{size_text(self.peak)}{of_budget}")
        for title, parts in (("Host memory:", self.host), ("Disk:", self.disk)):
            if sizes := [(name, size) for name, size in parts.items() if size]:
                lines += [
                    title,
                    *(f"  {n:28}{size_text(size)}" for n, size in [*sizes, ("total", sum(parts.values()))]),
                ]
        return "\n".join([*lines, *filter(None, [self.advice])])
