"""Sampling and scoring on a thread, while the trainer updates."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

from ..model.policy import Policy
from ..model.twin import twin_of
from ..optimizer import Stepper
from ..parallel.sharding import trainable

logger = logging.getLogger(__name__)

_PATIENCE = 10  # seconds for a reward that cannot be interrupted


class Follower:
    """The producer's policy. It has its own trainable weights, which change only between generation batches."""

    def __init__(self, leader: Policy, stepper: Stepper) -> None:
        self.policy = leader.of(twin_of(leader.model))
        self._leading, self._own = (list(trainable(each.model).values()) for each in (leader, self.policy))
        self._stepper = stepper
        self._updates: torch.cuda.Stream | None = None
        # On the trainer's stream, each token would wait behind a whole backward. It is made once, as the allocator
        # and cuBLAS keep memory for each stream.
        self.stream = torch.cuda.Stream(leader.device, priority=-1) if leader.device.type == "cuda" else None

    def follow_this_thread(self) -> None:
        """Note the stream on which the caller will update the trainer's weights."""
        self._updates = None if self.stream is None else torch.cuda.current_stream(self.stream.device)

    @torch.no_grad()
    def catch_up(self) -> int:
        """Copy the trainer's weights, and give their version."""
        with self._stepper.updating, self._between_updates():
            torch._foreach_copy_(self._own, self._leading)  # type: ignore[arg-type]
            return self._stepper.version

    @contextmanager
    def _between_updates(self) -> Iterator[None]:
        """Queue the block's kernels on the trainer's stream, where the lock puts them between two updates."""
        if self._updates is None:
            yield
            return
        sampling = torch.cuda.current_stream(self._updates.device)
        self._updates.wait_stream(sampling)  # The last rollout has to be done with the old weights.
        with torch.cuda.stream(self._updates):
            yield
        sampling.wait_stream(self._updates)  # The next rollout has to see the new ones.


class Producer:
    """Does jobs in order, on a GPU in `stream`. Its caller bounds the queue, by how many it keeps open."""

    def __init__(self, stream: torch.cuda.Stream | None, stop: threading.Event) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._stop, self._is_closed = stop, False
        self._thread = threading.Thread(target=self._serve, args=(stream,), name="grpo-producer", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Gives a function that waits for the result, or raises the job's error."""
        future: Future[Any] = Future()
        self._jobs.put((work, future))
        return future.result

    def close(self, interrupt: Callable[[], None]) -> None:
        self._is_closed = True
        self._stop.set()
        self._jobs.put(None)
        for _ in range(_PATIENCE * 10):
            interrupt()
            self._thread.join(0.1)
            if not self._thread.is_alive():
                return
        logger.warning(
            "A reward is still running, and its thread ends when it does. `reward_num_workers` can stop one."
        )

    def wait_if_closed(self) -> None:
        """For a thread that `close` gave up on. The stop event is clear again once it has ended."""
        if self._is_closed and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, stream: torch.cuda.Stream | None) -> None:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        while (job := self._jobs.get()) is not None:
            if self._is_closed:
                job[1].cancel()
                continue
            try:
                job[1].set_result(job[0]())
            except BaseException as error:  # the caller's, whatever it is
                job[1].set_exception(error)
        self._stop.clear()
