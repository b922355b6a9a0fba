"""Running the rollouts of a batch: from its prompts to completions, and to what rewards are told of those."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..data.prompts import PromptCodec, check_row
from ..environments.agent import Agent, with_observation
from ..environments.episode import ToolEpisode
from ..types import Completion, Episode, Messages, Prompt, RolloutEngine
from .custom import CustomRollouts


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
        self, engine: RolloutEngine, codec: PromptCodec, agent: Agent | None, custom: CustomRollouts | None
    ) -> None:
        self.engine, self.codec, self.agent, self._custom = engine, codec, agent, custom

    def run(self, prompts: Sequence[Prompt], count: int, seed: int, first: int) -> Rollouts:
        """Run `count` rollouts for each prompt. `seed` and `first` are as for `RolloutEngine.run`."""
        given = [prompt for prompt in prompts for _ in range(count)]
        read = self._reset(given)
        for_rewards: dict[str, list[Any]] = {"prompts": [prompt.row["prompt"] for prompt in read]}
        if self.agent is not None and (environments := self.agent.environments) is not None:
            for_rewards["environments"] = environments
        episodes = self.agent.episodes(read) if self.agent else list(map(Episode, read))
        if self._custom is None:
            groups = [episodes[start : start + count] for start in range(0, len(episodes), count)]
            completions = [completion for group in self.engine.run(groups, seed, first) for completion in group]
        else:
            read, completions, extras = self._custom.run(read, seed, first * count)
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

    def _reset(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return the prompt that each rollout reads. Those whose environments said the same get equal ones."""
        if self.agent is None:
            return list(prompts)
        observations = self.agent.reset([prompt.row for prompt in prompts])
        return [self._observed(p, seen) if seen else p for p, seen in zip(prompts, observations, strict=True)]

    def _observed(self, prompt: Prompt, observation: str | list[Any]) -> Prompt:
        chat, where = prompt.row["prompt"], "The prompt after `reset`"
        escaped = {**prompt.row, "prompt": with_observation(chat, observation, self.codec.template.escape)}
        check_row(escaped, where)
        row = {**prompt.row, "prompt": with_observation(chat, observation)}
        return replace(prompt, row=row, token_ids=self.codec.encode(escaped, where).token_ids)
