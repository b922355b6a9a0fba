"""The fastest mix of savings that fits. It sees numbers, and no tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from ..config import GRPOConfig
from ..types import InputError
from .facts import Facts
from .sizes import byte_count, size_text

_MIB = 2**20
# A CPU's matrix products reach full speed at a few hundred rows, so a longer pass only holds more memory.
ENOUGH_CPU_TOKENS = 512
OFFLOAD_BUDGET = 32 * _MIB  # of activations that stay while the rest is offloaded
_KEPT_SHARE = 0.45  # of a pass's memory, that glibc keeps beside it. Runs gave from 0.1 to 0.9
_NUMBA_BYTES = 80 * _MIB  # for FP8 on a CPU
_HEADROOM = 0.97  # of the budget, which a plan may fill


@dataclass(frozen=True)
class Costs:
    """Times are in those of one token's forward, in a large batch."""

    read: float  # of reading all weights once, which a batch of fewer rows also takes
    stream: float  # more, where they are streamed
    offloading: float  # times a pass
    libraries: int  # bytes that come with the first real step
    chunk_logits: int


CPU = Costs(read=16, stream=12, offloading=1.4, libraries=110 * _MIB, chunk_logits=4 * 2**20)
GPU = Costs(read=200, stream=12000, offloading=2.6, libraries=768 * _MIB, chunk_logits=64 * 2**20)


@dataclass(frozen=True)
class Choices:
    micro_batch_size: int
    rollout_batch_size: int | None  # None: a whole generation batch
    activation_checkpointing: bool
    offload_activations: bool
    weight_budget: int | None  # None: none is streamed

    @classmethod
    def by_hand(cls, config: GRPOConfig) -> "Choices":
        weights = None if config.weight_budget is None else byte_count("weight_budget", config.weight_budget)
        size = min(config.micro_batch_size or config.per_device_train_batch_size, config.per_device_train_batch_size)
        switches = bool(config.activation_checkpointing), bool(config.offload_activations)
        return cls(size, config.rollout_batch_size, *switches, weights)


@dataclass(frozen=True)
class Workload:
    facts: Facts
    prompt_tokens: int
    completion_tokens: int
    prompts: int  # that this rank samples at once
    itemsize: int  # of activations
    process_bytes: int  # held before the model
    is_gpu: bool


@dataclass(frozen=True)
class Plan:
    choices: Choices
    parts: dict[str, int]  # at the peak
    budget: int | None
    advice: str = ""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        own = self.choices
        shown = vars(own) | {
            "weight_budget": "all resident" if own.weight_budget is None else size_text(own.weight_budget)
        }
        lines = ["Choices:", *(f"  {name:26}{value}" for name, value in shown.items()), "Predicted memory:"]
        lines += [f"  {name:26}{size_text(size)}" for name, size in self.parts.items() if size]
        of_budget = "" if self.budget is None else f", of a budget of {size_text(self.budget)}"
        return "\n".join([*lines, f"  {'peak':26}{size_text(self.peak)}{of_budget}", *filter(None, [self.advice])])


def make_plan(work: Workload, config: GRPOConfig) -> Plan:
    """What the config sets by hand stays. With no budget, that is all."""
    budget = None if config.memory_budget is None else byte_count("memory_budget", config.memory_budget)
    model, facts = _Model(work, config), work.facts
    narrow = _Model(replace(work, facts=replace(facts, frozen_bytes=facts.fp8_frozen_bytes)), config)
    may_narrow = facts.is_adapted and facts.fp8_frozen_bytes < facts.frozen_bytes
    if (choices := model.fastest(budget)) is None:
        advice = " With LoRA, gradients and optimiser state would take little, and weights could be streamed."
        raise InputError(
            f"This run does not fit in a `memory_budget` of {size_text(budget or 0)}. The smallest that would do is "
            f"{size_text(model.smallest_budget())}.{'' if facts.is_adapted else advice}"
        )
    advice = ""
    if may_narrow and (other := narrow.fastest(budget)) and narrow.time(other) < 0.85 * model.time(choices):
        advice = "With `fp8` it would be faster in this budget, as the frozen weights shrink. That changes the numbers."
    parts = model.parts(choices)
    if not work.is_gpu:  # glibc keeps what is freed, up to the budget, at which it is made to give it back
        room = math.inf if budget is None else budget * _HEADROOM - sum(parts.values())
        parts["kept by the allocator"] = int(min(model.kept_by_allocator(choices), room))
    return Plan(choices, parts, budget, advice)


class _Model:
    """Of a step's memory and time."""

    def __init__(self, work: Workload, config: GRPOConfig) -> None:
        self._work, self._config, self._facts = work, config, work.facts
        self._costs = GPU if work.is_gpu else CPU
        self._rows = work.prompts * config.num_generations
        longest = self._facts.longest_shared
        self._shares = longest is None or work.prompt_tokens + work.completion_tokens <= longest

    def fastest(self, budget: int | None) -> Choices | None:
        if budget is None:
            return replace(
                Choices.by_hand(self._config), rollout_batch_size=self._config.rollout_batch_size or self._rows
            )
        fitting = []
        for choices in self._candidates():
            spare = int(budget * _HEADROOM) - sum(self.parts(choices).values())
            if spare >= 0 and choices.weight_budget is not None and self._config.weight_budget is None:
                # Half of what the allocator would keep is left to it, as giving memory back takes time too.
                spare = max(spare - (0 if self._work.is_gpu else self.kept_by_allocator(choices) // 2), 0)
                choices = replace(choices, weight_budget=min(choices.weight_budget + spare, self._facts.frozen_bytes))
            fitting += [choices] * (spare >= 0)
        return min(fitting, key=self.time, default=None)

    def smallest_budget(self) -> int:
        """With a little more, as the process itself differs from one start to the next."""
        return int(min(sum(self.parts(each).values()) for each in self._candidates()) / _HEADROOM) + 4 * _MIB

    def parts(self, choices: Choices) -> dict[str, int]:
        facts, config = self._facts, self._config
        states = {"sgd": 0, "adafactor": 0.1}.get(config.optim, 0.5 if "8bit" in config.optim else 2)
        copies = config.async_grpo + bool(config.beta and not facts.is_adapted)
        update = {
            "gradients": facts.trainable_bytes,
            "activations": self._activations(choices),
            "logits": self._logits(choices),
        }
        rollout = {} if config.use_vllm else {"rollout": self._rollout(choices)}
        return {
            "process": self._work.process_bytes
            + self._costs.libraries
            + _NUMBA_BYTES * (config.fp8 and not self._work.is_gpu),
            "frozen weights": min(facts.frozen_bytes, choices.weight_budget or facts.frozen_bytes),
            "trainable weights": facts.trainable_bytes * (1 + copies),
            "optimiser state": int(facts.trainable_bytes * states),
        } | (update | rollout if config.async_grpo else max(update, rollout, key=lambda own: sum(own.values())))

    def kept_by_allocator(self, choices: Choices) -> int:
        return int(_KEPT_SHARE * (self._activations(choices) + self._logits(choices) + self._facts.trainable_bytes))

    def time(self, choices: Choices) -> float:
        work, costs, facts = self._work, self._costs, self._facts
        used = max(facts.frozen_bytes - facts.table_bytes, 1)
        staying = used if choices.weight_budget is None else choices.weight_budget - 4 * facts.largest_bytes
        streaming = costs.stream * min(max(1 - staying / used, 0), 1)

        def sweep(tokens: float) -> float:
            compute = max(tokens, costs.read)
            return max(compute, streaming) if work.is_gpu else compute + streaming + costs.read / 2

        rows = choices.rollout_batch_size or self._rows
        rollout = math.ceil(self._rows / rows) * (sweep(self._prefill(rows)) + work.completion_tokens * sweep(rows))
        completions, tokens = self._pass(choices)
        sweeps = (2 if facts.is_adapted else 3) + choices.activation_checkpointing
        slowing = (
            1 if not choices.offload_activations else 1.05 if choices.activation_checkpointing else costs.offloading
        )
        update = math.ceil(self._rows / completions) * sweeps * sweep(tokens) * slowing * self._config.num_iterations
        return update + (0 if self._config.use_vllm else rollout)

    def _candidates(self) -> Iterator[Choices]:
        config, facts, given = self._config, self._facts, Choices.by_hand(self._config)
        least = facts.head_bytes + 2 * facts.largest_bytes + _MIB
        # FP8 weights are made in the host's memory, so on a CPU they must fit there before they could be streamed.
        may_stream = facts.can_stream and least < facts.frozen_bytes and (self._work.is_gpu or not config.fp8)
        for each in product(
            [given.micro_batch_size] if config.micro_batch_size else _halves(given.micro_batch_size),
            [given.rollout_batch_size] if config.rollout_batch_size else self._rollout_sizes(),
            [False, True] if config.activation_checkpointing is None else [config.activation_checkpointing],
            [False, True] if config.offload_activations is None else [config.offload_activations],
            [None, least] if may_stream and given.weight_budget is None else [given.weight_budget],
        ):
            yield Choices(*each)

    def _rollout_sizes(self) -> list[int]:
        count = self._config.num_generations
        return [count * prompts for prompts in _halves(self._work.prompts)] + _halves(count)[1:]

    def _pass(self, choices: Choices) -> tuple[int, int]:
        """The completions and tokens in the largest."""
        work, size = self._work, min(choices.micro_batch_size, self._config.num_generations)
        packed = work.prompt_tokens + size * work.completion_tokens
        groups = max(min(choices.micro_batch_size // size, math.inf if work.is_gpu else ENOUGH_CPU_TOKENS // packed), 1)
        tokens = packed if self._shares else size * (work.prompt_tokens + work.completion_tokens)
        return int(groups) * size, int(groups) * tokens // self._config.ranks_per_sequence()

    def _activations(self, choices: Choices) -> int:
        facts, (completions, tokens) = self._facts, self._pass(choices)
        # What a token saves in a layer: four tensors of the MLP's width, and the norms', projections' and attention's.
        layer = tokens * (4 * facts.inner_width + 7 * facts.width + 2 * facts.cache_width) * self._work.itemsize
        saved = facts.layers * (
            tokens * facts.width * self._work.itemsize if choices.activation_checkpointing else layer
        )
        if choices.offload_activations:
            saved = min(saved, max(OFFLOAD_BUDGET, layer) + 16 * _MIB)
        # In backward, attention has a copy of the prompt's keys and values for each completion, and its gradient.
        keys = 2 * completions * (self._work.prompt_tokens + self._work.completion_tokens) * facts.cache_width
        return saved + layer * (1 + choices.activation_checkpointing) + keys * self._work.itemsize

    def _logits(self, choices: Choices) -> int:
        facts, tokens = self._facts, self._pass(choices)[0] * self._work.completion_tokens
        chunk = min(tokens, max(self._costs.chunk_logits // facts.vocabulary, 64))
        head_gradient = 0 if facts.head_bytes else facts.vocabulary * facts.width * 4  # before it joins the sum
        return 3 * 4 * chunk * facts.vocabulary + head_gradient

    def _prefill(self, rows: int) -> int:
        return max(rows // self._config.num_generations, 1) * self._work.prompt_tokens

    def _rollout(self, choices: Choices) -> int:
        facts, work, rows = self._facts, self._work, choices.rollout_batch_size or self._rows
        prompts = self._prefill(rows) if self._shares else rows * work.prompt_tokens
        cache = (
            (prompts + rows * (work.completion_tokens + -work.completion_tokens % 64))
            * facts.layers
            * facts.cache_width
        )
        prefill = self._prefill(rows) * (3 * facts.inner_width + 4 * facts.width) * work.itemsize
        return cache * work.itemsize + max(prefill, rows * facts.vocabulary * 28)  # sampling's, with a sum in float64


def _halves(size: int) -> list[int]:
    return [size, *_halves(-(-size // 2))] if size > 1 else [1]
