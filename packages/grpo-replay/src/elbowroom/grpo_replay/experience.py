"""From prompts to groups: rollout, rewards, advantages."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .advantages import compute_advantages, reward_table, weighted_rewards
from .config import GRPOConfig
from .data.prompts import PromptCodec, excerpt
from .parallel.ranks import Ranks
from .rewards.functions import BatchRewards
from .rewards.scorer import Scorer
from .types import Completion, Group, Messages, Prompt, RolloutEngine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experience:
    """One generation batch, as it was sampled."""

    groups: list[Group]
    texts: list[str | Messages]  # each completion, as the rewards saw it
    rewards: BatchRewards

    @property
    def tokens(self) -> int:
        return sum(len(g.prompt.token_ids) + len(c.token_ids) for g in self.groups for c in g.completions)


@dataclass(frozen=True)
class Sampled:
    """One rank's share of a generation batch, with its rewards."""

    completions: list[Completion]
    texts: list[str | Messages]
    rewards: BatchRewards
    version: int


class Collector:
    """`version` makes the engine's weights ready, and says how many steps they have had."""

    def __init__(
        self,
        engine: RolloutEngine,
        codec: PromptCodec,
        scorer: Scorer,
        config: GRPOConfig,
        ranks: Ranks,
        version: Callable[[], int],
    ) -> None:
        self.engine, self.codec, self._scorer, self._config = engine, codec, scorer, config
        self._ranks, self._version = ranks, version
        self._in_use = threading.Lock()  # evaluation takes turns with a producer
        self._said_unscored = False

    def collect(self, prompts: Sequence[Prompt], count: int, seed: int, state: Any, first: int = 0) -> Experience:
        """`state` is the trainer's, which rewards may read. `first` counts the earlier prompts with this `seed`."""
        return self.assemble(prompts, count, partial(self.sample, prompts, count, seed, state, first))

    def sample(self, prompts: Sequence[Prompt], count: int, seed: int, state: Any, first: int = 0) -> Sampled:
        """On any thread."""
        share = self._ranks.share(len(prompts))
        own = prompts[share.start : share.stop]
        with self._in_use:
            version = self._version()
            sampled = self.engine.generate([prompt.token_ids for prompt in own], count, seed, first + share.start)
            pairs = [(prompt, c) for prompt, completions in zip(own, sampled, strict=True) for c in completions]
            texts = [self.codec.decode(prompt, c.token_ids) for prompt, c in pairs]
            rows, token_ids = [prompt.row for prompt, _ in pairs], [c.token_ids for _, c in pairs]
            rewards = self._scorer.score(rows, texts, token_ids, state) if pairs else BatchRewards()
        return Sampled([c for _, c in pairs], texts, rewards, version)

    def interrupt(self) -> None:
        self.engine.interrupt()
        self._scorer.close()

    def close(self) -> None:
        self._scorer.close()
        self.engine.close()

    def assemble(self, prompts: Sequence[Prompt], count: int, own_share: Callable[[], Sampled]) -> Experience:
        """On the trainer's thread. Every rank gets the whole batch, as advantages and replay look across it."""
        shares, rewards = self._ranks.gather_results(own_share), BatchRewards()
        for share in shares:
            rewards.extend(share.rewards)
        completions = [each for share in shares for each in share.completions]
        versions = [share.version for share in shares for _ in share.completions]
        table = reward_table(list(zip(*rewards.by_function.values(), strict=True)))
        totals = weighted_rewards(table, self._config.reward_weights).tolist()
        advantages = compute_advantages(
            table,
            count,
            reward_weights=self._config.reward_weights,
            scale_rewards=self._config.scale_rewards,
            multi_objective_aggregation=self._config.multi_objective_aggregation,
        ).tolist()
        scored = [
            replace(completion, reward=None if math.isnan(total) else total, advantage=advantage)
            for completion, total, advantage in zip(completions, totals, advantages, strict=True)
        ]
        groups = [
            Group(prompt, tuple(scored[index * count : (index + 1) * count]), versions[index * count])
            for index, prompt in enumerate(prompts)
        ]
        self._note_unscored(groups)
        return Experience(groups, [text for share in shares for text in share.texts], rewards)

    def _note_unscored(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if len(group.rewards) < len(group.completions) and not self._said_unscored:
                self._said_unscored = True
                logger.warning(
                    "Every reward gave None for a completion of %s. Such completions teach nothing.",
                    excerpt(group.prompt.row["prompt"]),
                )
