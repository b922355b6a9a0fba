"""Cutting groups into optimiser steps, and steps into forward passes. No tensors here."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from .config import GRPOConfig
from .types import Group

# A CPU's matrix products reach full speed at a few hundred rows, so a longer pass only holds more memory.
ENOUGH_CPU_TOKENS = 512


def slices(groups: Sequence[Group], size: int) -> list[list[Group]]:
    """The completions in order, `size` at a time. A group that does not fit is cut."""
    result: list[list[Group]] = []
    room = 0
    for group in groups:
        rest = group.completions
        while rest:
            if not room:
                result.append([])
                room = size
            taken, rest = rest[:room], rest[room:]
            result[-1].append(group.with_completions(taken))
            room -= len(taken)
    return result


def packed_tokens(group: Group) -> int:
    return len(group.prompt.token_ids) + sum(len(c.token_ids) for c in group.completions)


def micro_batches(
    groups: Sequence[Group], most_completions: int, enough_tokens: float = math.inf
) -> Iterator[list[Group]]:
    """Forward passes of at most `most_completions`. Groups join a pass while it stays within `enough_tokens`.

    A group is cut only if it is too large for any pass, because each part computes the prompt again.
    """
    batch: list[Group] = []
    completions = tokens = 0
    for (part,) in (piece for group in groups for piece in slices([group], most_completions)):
        part_tokens = packed_tokens(part)
        if batch and (completions + len(part.completions) > most_completions or tokens + part_tokens > enough_tokens):
            yield batch
            batch, completions, tokens = [], 0, 0
        batch.append(part)
        completions += len(part.completions)
        tokens += part_tokens
    if batch:
        yield batch


class StepBatches:
    """TRL's order: each generation batch is cut into batches, which are gone through `num_iterations` times,
    and a step takes `gradient_accumulation_steps` of them. An epoch's last step may take fewer.
    """

    def __init__(
        self, next_generation: Callable[[], list[Group]], generations_per_epoch: int | None, config: GRPOConfig
    ) -> None:
        self._next_generation = next_generation
        self._config = config
        self.waiting: deque[list[Group]] = deque()
        self.taken = 0  # batches in this epoch
        self._per_epoch = self.steps_per_epoch = None
        if generations_per_epoch is not None:
            assert config.steps_per_generation is not None
            self._per_epoch = generations_per_epoch * config.steps_per_generation * config.num_iterations
            self.steps_per_epoch = math.ceil(self._per_epoch / config.gradient_accumulation_steps)

    def restore(self, waiting: Sequence[Group], completions_taken: int) -> None:
        """From a run whose steps had as many completions, in batches of any size."""
        size = self._config.global_batch_size()
        self.waiting, self.taken = deque(slices(waiting, size)), completions_taken // size

    def next_step(self) -> list[Group]:
        groups: list[Group] = []
        for _ in range(self._config.gradient_accumulation_steps):
            if not self.waiting:
                batches = slices(self._next_generation(), self._config.global_batch_size())
                self.waiting.extend(batches * self._config.num_iterations)
            for group in self.waiting.popleft():
                last = groups[-1] if groups else None
                if last and last.prompt is group.prompt and last.replayed == group.replayed:
                    groups[-1] = last.with_completions(last.completions + group.completions)
                else:
                    groups.append(group)
            self.taken += 1
            if self.taken == self._per_epoch:
                self.taken = 0
                break
        return groups
