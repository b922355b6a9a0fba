"""Where a run's groups come from: prompts, rollout, rewards, advantages, replay."""

from typing import Any

from .config import GRPOConfig
from .data.feed import RerollQueue, RowFeed
from .experience import Collector, Experience
from .replay import ReplayBuffer, replay_groups
from .types import Group, Metrics


class GroupSource:
    """Samples each generation batch when it is asked for, from the policy as it is then."""

    def __init__(self, dataset: Any, collector: Collector, config: GRPOConfig, state: Any) -> None:
        assert config.generation_batch_size is not None
        self._prompts_per_batch = config.generation_batch_size // config.num_generations
        self._collector, self._config, self._state = collector, config, state
        self.feed = RowFeed(dataset, self._prompts_per_batch, config)
        self.buffer: ReplayBuffer[Group] = ReplayBuffer(config.replay_buffer_size, seed=config.seed)
        self._rerolls = RerollQueue(config)
        self._batches = 0

    def next_generation(self) -> tuple[list[Group], Experience, Metrics]:
        """The groups to train on, the batch as it was sampled, and what replay did to it."""
        config, step = self._config, self._state.global_step
        self._batches += 1
        # Re-rolls take half of the places at most: with an odd count, the spare one in every other batch.
        rerolled = self._rerolls.take_due(step, (self._prompts_per_batch + self._batches % 2) // 2)
        rows = self.feed.take(self._prompts_per_batch - len(rerolled))
        prompts = rerolled + [self._collector.codec.encode(row) for row in rows]

        seed = config.seed << 32 | self._batches
        experience = self._collector.collect(prompts, config.num_generations, seed, self._state)
        self._rerolls.add_unsolved(experience.groups)
        groups = replay_groups(experience.groups, self.buffer, step, config)

        metrics: Metrics = {}
        if config.replay_buffer_size:
            metrics["replay/replaced_groups"] = sum(group.replayed for group in groups)
            metrics["replay/buffer_size"] = len(self.buffer)
        if config.max_rerolls:
            metrics["replay/rerolled_prompts"] = len(rerolled)
            metrics["replay/queued_prompts"] = len(self._rerolls)
        return groups, experience, metrics
