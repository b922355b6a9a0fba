"""Sampling and scoring on a thread, while the trainer updates."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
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

    @torch.no_grad()
    def catch_up(self) -> int:
        """Gives its new version. On a GPU both threads use one stream, so the lock orders the kernels too."""
        with self._stepper.updating:
            torch._foreach_copy_(self._own, self._leading)  # type: ignore[arg-type]
            return self._stepper.version


class Producer:
    """Does jobs in order. Its caller bounds the queue, by how many it keeps open."""

    def __init__(self, device: torch.device, stop: threading.Event) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._stop, self._is_closed = stop, False
        self._thread = threading.Thread(target=self._serve, args=(device,), name="grpo-producer", daemon=True)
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

    def _serve(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        while (job := self._jobs.get()) is not None:
            if self._is_closed:
                job[1].cancel()
                continue
            try:
                job[1].set_result(job[0]())
            except BaseException as error:  # the caller's, whatever it is
                job[1].set_exception(error)
        self._stop.clear()
