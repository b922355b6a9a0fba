"""The vocabulary of a GRPO step. The data here is unpadded, immutable and on no device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    """A tokenized row of the data set.

    Attributes:
        row: The row, with "prompt" and the columns that rewards read. Checkpoints do not store it.
        token_ids: The tokens that the model reads.
        rerolls: How often the prompt has been queued again because no completion solved it.
        serial: The row's position among all the rows that the run has taken.
    """

    row: Row = field(compare=False)
    token_ids: tuple[int, ...]
    rerolls: int = 0
    serial: int = -1


@dataclass(frozen=True)
class Completion:
    """One sampled answer to a prompt. Later stages of a step fill in the fields that have defaults.

    Attributes:
        token_ids: The sampled tokens, with the stop token if one was reached.
        sampling_logps: Their log-probabilities when sampled: after temperature, before top-k, top-p and penalties.
        sampling_entropy: The entropy of that distribution, summed over the tokens.
        truncated: Whether it reached the length limit without a stop token.
        reward: The weighted sum of its rewards, or None if no function gave one.
        advantage: Its reward relative to its group's.
        ref_logps: The reference model's log-probabilities, for the KL term.
        anchor_logps: The policy's log-probabilities at the first of several steps that train on an off-policy
            completion. The PPO ratio is taken against these.
    """

    token_ids: tuple[int, ...]
    sampling_logps: tuple[float, ...]
    sampling_entropy: float
    truncated: bool
    reward: float | None = None
    advantage: float = 0.0
    ref_logps: tuple[float, ...] | None = None
    anchor_logps: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Group:
    """The completions of one prompt. Once advantages are set, any part of a group is a group too.

    Attributes:
        prompt: The prompt.
        completions: Its completions.
        policy_version: The number of optimiser steps taken before they were sampled.
        replayed: Whether the group comes from the replay buffer.
        is_corrected: Whether it gets importance weights, because vLLM or an older policy sampled it.
    """

    prompt: Prompt
    completions: tuple[Completion, ...]
    policy_version: int
    replayed: bool = False
    is_corrected: bool = False

    def with_completions(self, completions: Sequence[Completion]) -> "Group":
        return replace(self, completions=tuple(completions))

    @property
    def rewards(self) -> list[float]:
        return [c.reward for c in self.completions if c.reward is not None]

    @property
    def longest_sequence(self) -> int:
        return len(self.prompt.token_ids) + max(len(c.token_ids) for c in self.completions)


class RolloutEngine(Protocol):
    """Generates completions from token ids."""

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int = 0
    ) -> list[list[Completion]]:
        """Sample `count` completions for each prompt. The same weights and seed give the same completions.

        `first` is the first prompt's index in its generation batch, of which this may be one rank's share.
        """

    def interrupt(self) -> None:
        """Make a `generate` that is running on another thread raise `CancelledError`."""

    def close(self) -> None:
        """Release what the engine holds outside this process. It may be used again afterwards."""


class Stateful(Protocol):
    """A part of the trainer whose state goes into a checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
