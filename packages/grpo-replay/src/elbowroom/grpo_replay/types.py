"""The vocabulary of a GRPO step. The data here is unpadded and on no device. Only the caches of images change."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]
Metrics = dict[str, float]


@dataclass(unsafe_hash=True)
class Images:
    """The images of a prompt, with what has been computed from them. Equal pictures make equal objects.

    Attributes:
        digest: A hash of the pictures' pixels.
        pictures: The PIL images, in RGB.
        grids: Each one's patches in time, height and width, for a model whose positions have those three axes.
        pixels: The processor's tensors, while the vision tower may need them again.
        features: The tower's output on the host, [inputs of the language model, image tokens, width].
        version: The policy version that gave `features`.
    """

    digest: str
    pictures: tuple[Any, ...] = field(compare=False)
    grids: tuple[tuple[int, ...], ...] = field(default=(), compare=False)
    pixels: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    features: Any = field(default=None, compare=False, repr=False)
    version: int = field(default=-1, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pixels": None}  # Another rank makes them in less time than it would receive them.


@dataclass(frozen=True)
class Prompt:
    """A tokenized row of the data set.

    Attributes:
        row: The row, with "prompt" and the columns that rewards read. Checkpoints do not store it.
        token_ids: The tokens that the model reads.
        rerolls: How often the prompt has been queued again because no completion solved it.
        serial: The row's position among all the rows that the run has taken.
        index: The row's index in the data set, or None in a stream.
        images: Its images. They are read at rollout, and until then `token_ids` has one placeholder for each.
    """

    row: Row = field(compare=False)
    token_ids: tuple[int, ...]
    rerolls: int = 0
    serial: int = -1
    images: Images | None = None
    index: int | None = None


@dataclass(frozen=True)
class Completion:
    """One trajectory: all that follows a prompt. Later stages of a step fill in the fields that have defaults.

    Attributes:
        token_ids: The model's turns, each with its stop token if it reached one, and the tools' results between them.
        sampling_logps: Their log-probabilities when sampled: after temperature, before top-k, top-p and penalties.
            A token that the model did not write has 0.
        sampling_entropy: The entropy of that distribution, summed over the model's tokens.
        truncated: Whether it reached the length limit without a stop token.
        reward: The weighted sum of its rewards, or None if no function gave one.
        advantage: Its reward relative to its group's.
        ref_logps: The reference model's log-probabilities, for the KL term.
        anchor_logps: The policy's log-probabilities at the first of several steps that train on an off-policy
            completion. The PPO ratio is taken against these.
        loss_mask: Whether the model wrote each token. None means that it wrote them all.
        prompt: What it follows, if that is not its group's prompt, as after an environment's `reset`.
        images: Those in the tools' results, with an entry for each reply that has any.
        entropies: The policy's entropy at each token, during a step that has `top_entropy_quantile`.
    """

    token_ids: tuple[int, ...]
    sampling_logps: tuple[float, ...]
    sampling_entropy: float
    truncated: bool
    reward: float | None = None
    advantage: float = 0.0
    ref_logps: tuple[float, ...] | None = None
    anchor_logps: tuple[float, ...] | None = None
    loss_mask: tuple[bool, ...] | None = None
    prompt: Prompt | None = None
    images: tuple[Images, ...] = ()
    entropies: tuple[float, ...] | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote. Only those are trained on."""
        return len(self.token_ids) if self.loss_mask is None else sum(self.loss_mask)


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

    def by_prompt(self) -> "list[Group]":
        """Split the group into parts whose completions all follow the part's own prompt."""
        parts: dict[Prompt, list[Completion]] = {}
        for completion in self.completions:
            parts.setdefault(completion.prompt or self.prompt, []).append(replace(completion, prompt=None))
        return [replace(self, prompt=prompt, completions=tuple(part)) for prompt, part in parts.items()]

    @property
    def rewards(self) -> list[float]:
        return [c.reward for c in self.completions if c.reward is not None]

    def has_signal(self, masks_truncated: bool) -> bool:
        """Tell whether any completion that the loss counts has an advantage, so that there is a policy gradient."""
        return any(c.advantage and not (masks_truncated and c.truncated) for c in self.completions)

    @property
    def longest_sequence(self) -> int:
        return len(self.prompt.token_ids) + max(len(c.token_ids) for c in self.completions)


class Reply(NamedTuple):
    """What the model reads between two of its turns: the tokens of the tools' results, and any images in those."""

    token_ids: Sequence[int] = ()
    images: Images | None = None


class Episode:
    """One rollout as an engine sees it: a prompt, and a reply to each of the model's turns. This one has one turn."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt

    def reply(self, turn: Sequence[int], room: int) -> Future[Reply] | None:
        """Take the tokens of a turn, and return a future of at most `room` tokens for the model to read next.

        None, or a future of no tokens, ends the episode.
        """
        return None


class RolloutEngine(Protocol):
    """Generates completions from token ids.

    Attributes:
        draws_by_quantile: Whether our own sampler uses the inverse CDF. A run that began with that goes on with it.
    """

    draws_by_quantile: bool = False

    def run(self, groups: Sequence[Sequence[Episode]], seed: int, first: int = 0) -> list[list[Completion]]:
        """Run each episode to its end. The same weights, seed and replies give the same completions.

        `first` is the first group's index in its generation batch, of which this may be one rank's share.
        """

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int = 0
    ) -> list[list[Completion]]:
        """Sample `count` completions of one turn for each prompt."""
        return self.run([[Episode(Prompt({}, tuple(prompt)))] * count for prompt in prompts], seed, first)

    def interrupt(self) -> None:
        """Make a `run` that is running on another thread raise `CancelledError`."""

    def close(self) -> None:
        """Release what the engine holds outside this process. It may be used again afterwards."""


class Stateful(Protocol):
    """A part of the trainer whose state goes into a checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def groups_in_order(prompts: Sequence[Prompt], completions: Sequence[Completion]) -> list[Group]:
    """Return a group for each run of completions that have the same prompt. `prompts` has one for each."""
    runs = groupby(zip(prompts, completions, strict=True), lambda pair: pair[0])
    return [Group(prompt, tuple(completion for _, completion in run), 0) for prompt, run in runs]


def images_of(groups: Sequence[Group]) -> list[Images]:
    """Return the images in the groups' prompts and in their tools' results."""
    prompts = [group.prompt for group in groups] + [c.prompt for c in completions_of(groups) if c.prompt]
    return [p.images for p in prompts if p.images] + [images for c in completions_of(groups) for images in c.images]


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
