"""Running the rollouts of a batch: from its prompts to completions, and to what rewards are told of those."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from ..data.prompts import PromptCodec
from ..environments.agent import Agent
from ..environments.episode import ToolEpisode
from ..model.policy import Policy
from ..types import Completion, Episode, Messages, Prompt, RolloutEngine
from .custom import CustomRollouts
from .prompts import Opening, open_rollouts


@dataclass(frozen=True)
class Rollouts:
    """A rank's rollouts, in the order of their prompts.

    Attributes:
        texts: Each completion as rewards get it.
        for_rewards: More keywords for the rewards, each with an entry for every completion.
        tool_counts: How many calls there were, and how many went wrong in each way. It is empty without tools.
    """

    completions: list[Completion] = field(default_factory=list)
    texts: list[str | Messages] = field(default_factory=list)
    for_rewards: dict[str, list[Any]] = field(default_factory=dict)
    tool_counts: Counter[str] = field(default_factory=Counter)


class RolloutRunner:
    """Resets any environments, and has the engine or the user's `rollout_func` sample."""

    def __init__(
        self,
        policy: Policy,
        engine: RolloutEngine,
        codec: PromptCodec,
        agent: Agent | None,
        custom: CustomRollouts | None,
    ) -> None:
        self.policy, self.engine, self.codec, self.agent, self._custom = policy, engine, codec, agent, custom

    def run(self, prompts: Sequence[Prompt], count: int, seed: int, first: int) -> Rollouts:
        """Run `count` rollouts for each prompt. `seed` and `first` are as for `RolloutEngine.run`."""
        given = [prompt for prompt in prompts for _ in range(count)]
        observations = self.agent.reset([prompt.row for prompt in given]) if self.agent else [None] * len(given)
        # A sharded model is gathered once, for the vision tower and for the engine.
        with self.policy.unsharded() if self.policy.vision else nullcontext():
            return self._run(given, open_rollouts(given, observations, self.codec, self.policy), count, seed, first)

    def _run(self, given: list[Prompt], openings: list[Opening], count: int, seed: int, first: int) -> Rollouts:
        read = [opening.prompt for opening in openings]
        for_rewards: dict[str, list[Any]] = {"prompts": [opening.for_rewards for opening in openings]}
        if self.agent is not None and (environments := self.agent.environments) is not None:
            for_rewards["environments"] = environments
        episodes = self.agent.episodes(read) if self.agent else list(map(Episode, read))
        if self._custom is None:
            groups = [episodes[start : start + count] for start in range(0, len(episodes), count)]
            completions = [completion for group in self.engine.run(groups, seed, first) for completion in group]
        else:
            read, completions, extras = self._custom.run(read, for_rewards["prompts"], seed, first * count)
            for_rewards = extras | for_rewards

        texts: list[str | Messages] = []
        counts: Counter[str] = Counter()
        for episode, prompt, completion in zip(episodes, read, completions, strict=True):
            if isinstance(episode, ToolEpisode):
                counts.update(episode.runner.counts)
                texts.append(episode.messages)
            else:
                texts.append(self.codec.decode(prompt, completion.token_ids))
        # Other ranks get these, and a row's other columns may hold anything.
        completions = [
            completion if own is prompt else replace(completion, prompt=replace(own, row={"prompt": own.row["prompt"]}))
            for completion, prompt, own in zip(completions, given, read, strict=True)
        ]
        return Rollouts(completions, texts, for_rewards, counts)

    def interrupt(self) -> None:
        """Stop a `run` on another thread."""
        self.engine.interrupt()
        if self.agent is not None:
            self.agent.interrupt()

    def close(self) -> None:
        """Close the environments, and unload adapters from a server."""
        if self.agent is not None:
            self.agent.close()
        self.engine.close()
