"""A thread that runs jobs in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_Job = tuple[Callable[[], Any], Future[Any]]


class WorkerThread:
    """A daemon thread with a queue of jobs. Unlike an executor's, it never blocks an exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._drops_jobs = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((job, future := Future[Any]()))
        return future

    def stop(self, drop_jobs: bool = False) -> None:
        """End the thread after its queued jobs, or with `drop_jobs` after the one that is running. Do not wait."""
        self._drops_jobs = drop_jobs
        self._jobs.put(None)

    def join(self, seconds: float) -> bool:
        """Wait for a thread that was stopped, and return whether it has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        for job, future in iter(self._jobs.get, None):
            if self._drops_jobs:
                future.cancel()
            if future.set_running_or_notify_cancel():
                run_into(future, job)
            del job, future  # An idle thread must not keep a job's objects alive.


def run_into(future: Future[Any], job: Callable[[], Any], catching: Any = BaseException) -> Future[Any]:
    """Run a job now, and give its result or its error to `future`."""
    try:
        future.set_result(job())
    except catching as error:
        future.set_exception(error)
    return future
