"""From prompts to scored groups: generate completions, call the rewards, compute advantages."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from ..algorithms.advantages import compute_advantages, reward_table, weighted_rewards
from ..config.settings import AdvantageSettings
from ..data.pictures import image_blocks, with_sources
from ..data.rows import excerpt
from ..rewards.functions import BatchRewards
from ..rewards.scorer import Scorer
from ..types import Completion, Group, Messages, Prompt
from .rollouts import RolloutRunner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankShare:
    """The completions that one rank sampled for a generation batch, with their texts and rewards."""

    completions: list[Completion]
    texts: list[str | Messages]
    rewards: BatchRewards
    policy_version: int
    rollout_seconds: float
    reward_seconds: float
    tool_counts: Counter[str]


@dataclass(frozen=True)
class GenerationBatch:
    """The groups that all ranks sampled at once. `texts` has each completion as the rewards saw it.

    The two times are those of the slowest rank.
    """

    groups: list[Group]
    texts: list[str | Messages]
    rewards: BatchRewards
    rollout_seconds: float = 0.0
    reward_seconds: float = 0.0
    tool_counts: Counter[str] = field(default_factory=Counter)


class Collector:
    """Turns prompts into groups, in two halves: `sample` may run on any thread, and `assemble` on the trainer's.

    Each rollout runs inside `metering()`.

    Attributes:
        policy: The policy whose weights `runner` samples from.
    """

    def __init__(
        self,
        runner: RolloutRunner,
        scorer: Scorer,
        settings: AdvantageSettings,
        metering: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._metering = metering
        self.policy, self.runner, self.codec, self.settings = runner.policy, runner, runner.codec, settings
        self._scorer, self._ranks = scorer, runner.policy.hardware.ranks
        self._in_use = threading.Lock()  # Evaluation takes turns with the async producer.
        self._has_warned = False

    def sample(self, prompts: Sequence[Prompt], count: int, seed: int, state: Any, first: int = 0) -> RankShare:
        """Generate and score `count` completions for this rank's share of the prompts.

        `state` is the trainer's, which rewards may read. `first` counts the earlier prompts that had this `seed`.
        """
        share = self._ranks.share(len(prompts))
        prompts = prompts[share]
        with self._in_use:
            started, version = time.perf_counter(), self.policy.sync()
            with self._metering():
                rollouts = self.runner.run(prompts, count, seed, first + share.start)
            generated, rewards = time.perf_counter(), BatchRewards()
            if prompts:
                rows = [prompt.row for prompt in prompts for _ in range(count)]
                token_ids = [completion.token_ids for completion in rollouts.completions]
                rewards = self._scorer.score(rows, rollouts.texts, token_ids, state, rollouts.for_rewards)
        seconds = generated - started, time.perf_counter() - generated
        # Logs and other ranks get the texts, and have no use for pictures.
        texts = [with_sources(t, ()) if not isinstance(t, str) and image_blocks(t) else t for t in rollouts.texts]
        return RankShare(rollouts.completions, texts, rewards, version, *seconds, rollouts.tool_counts)

    def assemble(self, prompts: Sequence[Prompt], count: int, get_share: Callable[[], RankShare]) -> GenerationBatch:
        """Gather all ranks' shares and add advantages. Every rank gets the whole batch, as replay looks across it."""
        shares, rewards = self._ranks.gather_results(get_share), BatchRewards()
        for share in shares:
            rewards.extend(share.rewards)
        completions = [completion for share in shares for completion in share.completions]
        versions = [share.policy_version for share in shares for _ in share.completions]
        table = reward_table(list(zip(*rewards.by_function.values(), strict=True)))
        weights = self.settings.reward_weights
        weights = weights and [*weights, *[1.0] * (len(rewards.by_function) - len(weights))]  # Environments' are last.
        totals = weighted_rewards(table, weights).tolist()
        advantages = compute_advantages(table, count, **vars(replace(self.settings, reward_weights=weights))).tolist()
        scored = [
            replace(completion, reward=None if math.isnan(total) else total, advantage=advantage)
            for completion, total, advantage in zip(completions, totals, advantages, strict=True)
        ]
        groups = [
            Group(prompt, tuple(scored[index * count : (index + 1) * count]), versions[index * count])
            for index, prompt in enumerate(prompts)
        ]
        unscored = [group.prompt.row["prompt"] for group in groups if len(group.rewards) < count]
        if unscored and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Every reward gave None for a completion of %s, so it teaches nothing.", excerpt(unscored[0])
            )
        seconds = max(share.rollout_seconds for share in shares), max(share.reward_seconds for share in shares)
        counts: Counter[str] = Counter()
        for share in shares:
            counts.update(share.tool_counts)
        return GenerationBatch(groups, [text for share in shares for text in share.texts], rewards, *seconds, counts)

    def interrupt(self) -> None:
        """Stop a `sample` that is running on another thread."""
        self.runner.interrupt()
        self._scorer.close()

    def close(self) -> None:
        """End reward workers, environments and adapters on a server. The collector may be used again."""
        self._scorer.close()
        self.runner.close()
