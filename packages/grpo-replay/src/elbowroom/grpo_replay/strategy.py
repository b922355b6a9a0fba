"""The trainers that differ from the plain one, and choosing among them. All run its loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from .model.policy import Policy
from .rollout.producer import Follower, Producer
from .settling import ASYNC_AND_SEQUENCE
from .source import Dispatch
from .trainer import GRPOTrainer
from .types import InputError

logger = logging.getLogger(__name__)


class AsyncGRPOTrainer(GRPOTrainer):
    """Samples and scores later batches on a thread while it updates. See `max_staleness`."""

    _mode = "async_grpo"

    def _sampler(self) -> Policy:
        self._follower = Follower(self._policy, self._stepper)
        self._producers: list[Producer] = []  # the last run's
        return self._follower.policy

    def _version_reader(self) -> Callable[[], int]:
        follower, producers = self._follower, self._producers

        def catch_up() -> int:
            for producer in list(producers):
                producer.wait_if_closed()
            return follower.catch_up()

        return catch_up

    def _dispatch(self, resources: ExitStack) -> Dispatch:
        while self._producers:
            self._producers.pop().wait_if_closed()
        self._follower.follow_this_thread()
        self._producers.append(producer := Producer(self._follower.stream, self._stop))
        resources.callback(producer.close, self._collector.interrupt)
        return producer.submit


class SequenceParallelGRPOTrainer(GRPOTrainer):
    """Splits each sequence among `sequence_parallel_size` ranks, so that each saves a part of the activations."""

    _mode = "sequence_parallel"

    def _sampler(self) -> Policy:
        if self._ranks.count == 1:
            logger.warning("There is one process, so sequences are not split. Start several with torchrun.")
        return self._policy


class GRPOStrategy:
    @staticmethod
    def get_trainer_class(sequence_parallel: bool = False, async_grpo: bool = False) -> type[GRPOTrainer]:
        if sequence_parallel and async_grpo:
            raise InputError(ASYNC_AND_SEQUENCE)
        return SequenceParallelGRPOTrainer if sequence_parallel else AsyncGRPOTrainer if async_grpo else GRPOTrainer
