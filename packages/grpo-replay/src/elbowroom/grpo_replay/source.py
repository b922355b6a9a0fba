"""Where a run's groups come from: prompts, rollout, rewards, advantages, replay."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .config import GRPOConfig
from .data.feed import RerollQueue, RowFeed
from .experience import Collector, Experience, Sampled
from .replay import ReplayBuffer, replay_groups
from .types import Group, Metrics, Prompt

Work = Callable[[], Sampled]
Dispatch = Callable[[Work], Work]  # takes work, and gives what waits for its result


@dataclass
class Order:
    """For one generation batch."""

    prompts: list[Prompt]
    number: int
    result: Work | None = None


class GroupSource:
    """Every choice is made here, on the trainer's thread and alike on all ranks. Only sampling is dispatched."""

    def __init__(self, dataset: Any, collector: Collector, config: GRPOConfig, state: Any, dispatch: Dispatch) -> None:
        assert config.generation_batch_size is not None
        self._prompts_per_batch = config.generation_batch_size // config.num_generations
        self._collector, self._config, self._state, self._dispatch = collector, config, state, dispatch
        self.feed = RowFeed(dataset, self._prompts_per_batch, config)
        self.buffer: ReplayBuffer[Group] = ReplayBuffer(config.replay_buffer_size, seed=config.seed)
        self.rerolls = RerollQueue(config)
        self.orders: deque[Order] = deque()
        self.ordered = 0

    def next_generation(self) -> tuple[list[Group], Experience, Metrics]:
        """The groups to train on, the batch as it was sampled, and what became of it."""
        config, step, dropped = self._config, self._state.global_step, 0
        while True:
            self._order_ahead()
            order = self.orders.popleft()
            assert order.result is not None
            experience = self._collector.assemble(order.prompts, config.num_generations, order.result)
            staleness = step - min(group.policy_version for group in experience.groups)
            if staleness <= config.max_staleness:
                break
            dropped += len(experience.groups)
        self.rerolls.add_unsolved(experience.groups)
        groups = replay_groups(experience.groups, self.buffer, step, config)
        if config.vllm_importance_sampling_correction:
            groups = [
                replace(group, is_corrected=not group.replayed and (config.use_vllm or group.policy_version < step))
                for group in groups
            ]

        metrics: Metrics = {}
        if config.async_grpo:
            metrics |= {"async/staleness": staleness, "async/dropped_groups": dropped}
        if config.replay_buffer_size:
            metrics["replay/replaced_groups"] = sum(group.replayed for group in groups)
            metrics["replay/buffer_size"] = len(self.buffer)
        if config.max_rerolls:
            metrics["replay/rerolled_prompts"] = sum(prompt.rerolls > 0 for prompt in order.prompts)
            metrics["replay/queued_prompts"] = len(self.rerolls)
        return groups, experience, metrics

    def _order_ahead(self) -> None:
        config, steps = self._config, self._config.steps_per_generation_batch()
        ahead = int(config.max_staleness / steps) if config.prefetch_depth is None else config.prefetch_depth
        still_needed = math.ceil((self._state.max_steps - self._state.global_step) / steps)
        while len(self.orders) < max(min(1 + ahead * config.async_grpo, still_needed), 1):
            self.ordered += 1
            # Re-rolls take half of the places at most: with an odd count, the spare one in every other batch.
            prompts = self.rerolls.take_due(self._state.global_step, (self._prompts_per_batch + self.ordered % 2) // 2)
            rows = self.feed.take(self._prompts_per_batch - len(prompts))
            prompts += [replace(self._collector.codec.encode(row), serial=serial) for serial, row in rows]
            self.orders.append(Order(prompts, self.ordered))
        for order in self.orders:
            seed = config.seed << 32 | order.number
            work = partial(self._collector.sample, order.prompts, config.num_generations, seed, self._state)
            order.result = order.result or self._dispatch(work)
