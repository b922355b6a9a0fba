"""The vocabulary of a GRPO step. Everything here is plain data: unpadded, immutable and on no device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


class InputError(ValueError):
    """An option, a file or a row that cannot be used. The message is complete without a traceback."""


@dataclass(frozen=True)
class Prompt:
    row: Row  # the data set's row: "prompt", and the columns that rewards read
    token_ids: tuple[int, ...]
    rerolls: int = 0  # times that it has been queued again
    serial: int = -1  # its row's place among all that the run has taken


@dataclass(frozen=True)
class Completion:
    token_ids: tuple[int, ...]  # with the stop token, if it reached one
    sampling_logps: tuple[float, ...]  # temperature-scaled, from before top-k, top-p and penalties
    sampling_entropy: float  # summed over the tokens
    truncated: bool
    reward: float | None = None  # weighted sum; None where no function gave one
    advantage: float = 0.0
    ref_logps: tuple[float, ...] | None = None
    anchor_logps: tuple[float, ...] | None = None  # the trainer's own at its first use, where it has more than one


@dataclass(frozen=True)
class Group:
    """Completions of one prompt. Once advantages are set, any part of a group is a group too."""

    prompt: Prompt
    completions: tuple[Completion, ...]
    policy_version: int  # optimiser steps taken before it was sampled
    replayed: bool = False
    is_corrected: bool = False  # by importance weights, as a server or an older policy sampled it

    def with_completions(self, completions: Sequence[Completion]) -> "Group":
        return replace(self, completions=tuple(completions))

    @property
    def rewards(self) -> list[float]:
        return [c.reward for c in self.completions if c.reward is not None]

    @property
    def longest_sequence(self) -> int:
        return len(self.prompt.token_ids) + max(len(c.token_ids) for c in self.completions)


class RolloutEngine(Protocol):
    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int = 0
    ) -> list[list[Completion]]:
        """`count` completions for each prompt. The same weights and seed give the same completions.

        `first` is the first prompt's place in its batch, of which this may be one rank's share.
        """

    def interrupt(self) -> None:
        """From another thread, once the run's stop event is set: end any wait."""

    def close(self) -> None:
        """Give back what it holds outside the process. It may be used again."""


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
