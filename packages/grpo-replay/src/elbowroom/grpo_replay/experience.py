"""From prompts to groups: rollout, rewards, advantages."""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .advantages import compute_advantages, reward_table, weighted_rewards
from .config import GRPOConfig
from .data.prompts import PromptCodec, excerpt
from .rewards.scorer import BatchRewards, Scorer
from .types import Group, Messages, Metrics, Prompt, RolloutEngine, completions_of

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

    def metrics(self) -> Metrics:
        """Under TRL's names. NaN stands for a figure that this batch does not have."""
        completions = completions_of(self.groups)
        lengths = [len(c.token_ids) for c in completions]
        finished = [len(c.token_ids) for c in completions if not c.truncated] or [0]
        metrics: Metrics = {"completions/clipped_ratio": statistics.fmean(c.truncated for c in completions)}
        for name, values in (("length", lengths), ("terminated_length", finished)):
            metrics[f"completions/mean_{name}"] = statistics.fmean(values)
            metrics[f"completions/min_{name}"] = min(values)
            metrics[f"completions/max_{name}"] = max(values)
        for name, rewards in self.rewards.by_function.items():
            metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(rewards)
        metrics["reward"], metrics["reward_std"] = _mean_and_std([c.reward for c in completions])
        flat = [not any(c.advantage for c in group.completions) for group in self.groups]
        metrics["frac_reward_zero_std"] = statistics.fmean(flat)
        return {name: statistics.fmean(values) for name, values in self.rewards.metrics.items()} | metrics


class Collector:
    def __init__(self, engine: RolloutEngine, codec: PromptCodec, scorer: Scorer, config: GRPOConfig) -> None:
        self.engine, self.codec, self._scorer, self._config = engine, codec, scorer, config
        self._said_unscored = False

    def collect(self, prompts: Sequence[Prompt], count: int, seed: int, state: Any) -> Experience:
        """`state` is the trainer's: rewards may read it, and its step is the policy's version."""
        sampled = self.engine.generate([prompt.token_ids for prompt in prompts], count, seed)
        pairs = [(prompt, c) for prompt, completions in zip(prompts, sampled, strict=True) for c in completions]
        texts = [self.codec.decode(prompt, c.token_ids) for prompt, c in pairs]
        rewards = self._scorer.score([p.row for p, _ in pairs], texts, [c.token_ids for _, c in pairs], state)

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
            for (_, completion), total, advantage in zip(pairs, totals, advantages, strict=True)
        ]
        groups = [
            Group(prompt, tuple(scored[index * count : (index + 1) * count]), state.global_step)
            for index, prompt in enumerate(prompts)
        ]
        self._note_unscored(groups)
        return Experience(groups, texts, rewards)

    def _note_unscored(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if len(group.rewards) < len(group.completions) and not self._said_unscored:
                self._said_unscored = True
                logger.warning(
                    "Every reward gave None for a completion of %s. Such completions teach nothing.",
                    excerpt(group.prompt.row["prompt"]),
                )


def _mean_and_std(values: Sequence[float | None]) -> tuple[float, float]:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else math.nan, statistics.stdev(given) if given[1:] else math.nan
