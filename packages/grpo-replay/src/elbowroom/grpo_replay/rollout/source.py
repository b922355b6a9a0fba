"""Where the training loop gets its groups: the next prompts, their rollouts, then replay."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from ..config.settings import SourceSettings
from ..data.feed import RowFeed
from ..errors import InputError
from ..types import Group, Images, Metrics, Prompt, images_of
from .collector import Collector, GenerationBatch, RankShare
from .producer import Producer
from .prompt_choice import PromptSkipper, RerollQueue
from .replay import Replay
from .rollout_policy import RolloutPolicy

logger = logging.getLogger(__name__)


@dataclass
class _Request:
    """A generation batch whose prompts are chosen. Once it is submitted, `result` waits for this rank's share."""

    prompts: list[Prompt]
    number: int
    result: Callable[[], RankShare] | None = None


class GroupSource:
    """The plain, on-policy source: it samples each generation batch when the loop asks for it.

    Every choice is made on the trainer's thread, and is the same on all ranks.

    Attributes:
        batches_per_epoch: The generation batches in an epoch, or None for a stream.
    """

    def __init__(self, dataset: Any, collector: Collector, settings: SourceSettings) -> None:
        self._collector, self._settings = collector, settings
        self._prompts_per_batch = settings.batches.generation_batch_size // settings.batches.num_generations
        self._feed = RowFeed(dataset, self._prompts_per_batch, settings)
        self.batches_per_epoch = self._feed.batches_per_epoch
        if settings.replay.skip_prompts_after and self.batches_per_epoch is None:
            raise InputError("`skip_prompts_after` knows a row by its index, so `train_dataset` cannot be a stream.")
        self._replay = Replay(settings.replay, self._prompts_per_batch, settings.seed)
        self._rerolls, self._skipper = RerollQueue(settings.replay), PromptSkipper(settings.replay)
        # With `replay_share`, what is sampled at once lasts for more steps.
        self._fresh_share = 1 - Fraction(settings.replay.replayed_groups, self._prompts_per_batch)
        self._requests: deque[_Request] = deque()
        self._requested = 0
        self._prefetch_depth = 0
        self._last_images: list[Images] = []
        self._engine = collector.runner.engine
        self._engine.draws_by_quantile = False

    def collect(self, state: Any) -> tuple[list[Group], GenerationBatch | None, Metrics]:
        """Return the next groups to train on, what was newly sampled for them if anything, and metrics of replay."""
        settings, step = self._settings, state.global_step
        sampled, metrics = self._sample(state) if self._replay.needs_groups(step) else (None, {})
        groups = self._replay.take_batch()
        if settings.vllm_importance_sampling_correction:
            groups = [replace(group, is_corrected=self._needs_correction(group, step)) for group in groups]
        return groups, sampled, metrics | self._replay.metrics(groups)

    def close(self) -> None:
        self._collector.close()

    def state_dict(self) -> dict[str, Any]:
        """A batch that is still being sampled is stored as its prompts, and is sampled again after resuming."""
        requests = {"ordered": self._requested, "orders": [(r.prompts, r.number) for r in self._requests]}
        choice = self._rerolls.state_dict() | self._skipper.state_dict()
        requests["draws_by_quantile"] = self._engine.draws_by_quantile
        return requests | self._feed.state_dict() | choice | self._replay.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Prompts that still need rewards get their rows back from the data set."""
        unscored = [prompt for prompts, _ in state["orders"] for prompt in prompts]
        unscored += [prompt for _, prompt in state["rerolls"]]
        rows = self._feed.load_state_dict(state, keep={prompt.serial for prompt in unscored})

        def with_row(prompt: Prompt) -> Prompt:
            if not self._collector.codec.matches_tokens(rows[prompt.serial], list(prompt.token_ids)):
                raise InputError("`train_dataset` or the tokenizer gives other prompts than in the checkpoint's run.")
            return replace(prompt, row=rows[prompt.serial])

        self._requested, self._engine.draws_by_quantile = state["ordered"], state.get("draws_by_quantile", True)
        self._requests = deque(_Request(list(map(with_row, prompts)), number) for prompts, number in state["orders"])
        self._rerolls.load_state_dict({"rerolls": [(due, with_row(prompt)) for due, prompt in state["rerolls"]]})
        self._skipper.load_state_dict(state)
        self._replay.load_state_dict(state)

    def _sample(self, state: Any) -> tuple[GenerationBatch, Metrics]:
        sampled, metrics = self._next_batch(state)
        for images in self._last_images:  # Replay would keep their pixels, which are far larger than the pictures.
            images.pixels = None
        self._last_images = images_of(sampled.groups)
        self._rerolls.add_unsolved(sampled.groups)
        self._skipper.record(sampled.groups)
        self._replay.add(sampled.groups)
        if self._settings.replay.max_rerolls:
            metrics["replay/rerolled_prompts"] = sum(group.prompt.rerolls > 0 for group in sampled.groups)
            metrics["replay/queued_prompts"] = len(self._rerolls)
        if self._settings.replay.skip_prompts_after:
            metrics["replay/skipped_prompts"] = self._skipper.skipped
        return sampled, metrics

    def _needs_correction(self, group: Group, step: int) -> bool:
        if group.replayed:  # With `replay_buffer_size` alone, the loss clips against the sampler instead.
            return self._settings.replay.replayed_groups > 0
        return self._settings.use_vllm or group.policy_version < step

    def _next_batch(self, state: Any) -> tuple[GenerationBatch, Metrics]:
        batches = self._settings.batches
        steps_left = state.max_steps - state.global_step
        still_needed = math.ceil(steps_left * self._fresh_share / batches.steps_per_generation_batch)
        while len(self._requests) < max(min(1 + self._prefetch_depth, still_needed), 1):
            self._requested += 1
            self._requests.append(_Request(self._next_prompts(state.global_step), self._requested))
        for request in self._requests:
            seed = self._settings.seed << 32 | request.number
            sample = partial(self._collector.sample, request.prompts, batches.num_generations, seed, state)
            request.result = request.result or self._submit(sample)
        request = self._requests.popleft()
        assert request.result is not None
        return self._collector.assemble(request.prompts, batches.num_generations, request.result), {}

    def _next_prompts(self, step: int) -> list[Prompt]:
        # Re-rolls take at most half of a batch. With an odd size, they get the spare place in every other batch.
        prompts = self._rerolls.take_due(step, (self._prompts_per_batch + self._requested % 2) // 2)
        rows = self._feed.take(self._prompts_per_batch - len(prompts), self._skipper.skips)
        encode = self._collector.codec.encode
        return prompts + [replace(encode(row), serial=serial, index=index) for serial, index, row in rows]

    def _submit(self, sample: Callable[[], RankShare]) -> Callable[[], RankShare]:
        return sample


class AsyncGroupSource(GroupSource):
    """A source that samples later batches on a thread while the loop trains. Its collector has a `RolloutPolicy`."""

    def __init__(self, dataset: Any, collector: Collector, settings: SourceSettings) -> None:
        super().__init__(dataset, collector, settings)
        steps_per_rollout = settings.batches.steps_per_generation_batch * math.ceil(1 / self._fresh_share)
        usable_depth = int(settings.max_staleness / steps_per_rollout)
        self._prefetch_depth = usable_depth if settings.prefetch_depth is None else settings.prefetch_depth
        if settings.max_staleness and settings.prefetch_depth is None and not usable_depth:
            logger.warning(
                "What is sampled at once lasts longer than `max_staleness`, so nothing is sampled ahead. Set "
                "`max_staleness` to %d or more.",
                math.ceil(steps_per_rollout),
            )
        assert isinstance(collector.policy, RolloutPolicy)
        collector.policy.follow_this_thread()
        self._producer = Producer(collector.policy.stream)

    def close(self) -> None:
        self._producer.close(self._collector.interrupt)
        super().close()

    def _next_batch(self, state: Any) -> tuple[GenerationBatch, Metrics]:
        dropped = 0
        while True:
            batch, _ = super()._next_batch(state)
            staleness = state.global_step - min(group.policy_version for group in batch.groups)
            if staleness <= self._settings.max_staleness:
                return batch, {"async/staleness": staleness, "async/dropped_groups": dropped}
            dropped += len(batch.groups)

    def _submit(self, sample: Callable[[], RankShare]) -> Callable[[], RankShare]:
        return self._producer.submit(sample)
