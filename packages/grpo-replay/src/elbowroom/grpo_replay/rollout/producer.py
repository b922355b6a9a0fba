"""The thread on which async rollouts run."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..worker_thread import WorkerThread

logger = logging.getLogger(__name__)

_PATIENCE = 10  # This many seconds are given to a reward that cannot be interrupted.


class Producer:
    """Runs jobs in order on a thread, and on a GPU in `stream`."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._thread = WorkerThread("grpo-producer")
        if stream is not None:
            self._thread.submit(partial(torch.cuda.set_device, stream.device)).result()
            self._thread.submit(partial(torch.cuda.set_stream, stream)).result()

    def submit(self, job: Callable[[], Any]) -> Callable[[], Any]:
        """Queue a job, and return a function that waits for its result or raises its error."""
        return self._thread.submit(job).result

    def close(self, interrupt: Callable[[], None]) -> None:
        """Drop the queued jobs, and call `interrupt` until the running one has ended."""
        self._thread.stop(drop_jobs=True)
        for _ in range(_PATIENCE * 10):
            interrupt()
            if self._thread.join(0.1):
                return
        logger.warning(
            "A reward or a tool is still running, and its thread ends with it. `reward_num_workers` can stop a reward."
        )
