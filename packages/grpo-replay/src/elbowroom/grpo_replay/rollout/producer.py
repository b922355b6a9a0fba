"""The thread on which async rollouts run."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

logger = logging.getLogger(__name__)

_PATIENCE = 10  # This many seconds are given to a reward that cannot be interrupted.


class Producer:
    """A daemon thread that runs jobs in order, on a GPU in `stream`. Unlike an executor's, it never blocks an exit."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, args=(stream,), name="grpo-producer", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Any]) -> Callable[[], Any]:
        """Queue a job, and return a function that waits for its result or raises its error."""
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future.result

    def close(self, interrupt: Callable[[], None]) -> None:
        """Drop the queued jobs, and call `interrupt` until the running one has ended."""
        self._is_closed = True
        self._jobs.put(None)
        for _ in range(_PATIENCE * 10):
            interrupt()
            self._thread.join(0.1)
            if not self._thread.is_alive():
                return
        logger.warning(
            "A reward is still running, and its thread ends when it does. `reward_num_workers` can stop one."
        )

    def _serve(self, stream: torch.cuda.Stream | None) -> None:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        for job, future in iter(self._jobs.get, None):
            if self._is_closed:
                future.cancel()
                continue
            try:
                future.set_result(job())
            except BaseException as error:  # The caller gets it from the future.
                future.set_exception(error)
