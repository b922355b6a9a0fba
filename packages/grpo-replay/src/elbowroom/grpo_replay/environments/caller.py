"""Where the user's tools and environments run."""

import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from ..background_loop import BackgroundLoop, TimeIsUp
from ..errors import SignalExit
from ..worker_thread import WorkerThread, run_into

PATIENCE = 10  # This many seconds are given to an environment to close.


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """Runs one rollout's calls: async ones on the loop that all share, and plain ones on a thread of its own.

    So an environment is made, used and closed on one thread, as a database connection or a browser needs.

    Attributes:
        is_threaded: If false, plain calls run on the thread that starts them.
        has_abandoned: Whether a call was given up on. It may have left its environment in any state.
    """

    def __init__(self, loop: BackgroundLoop, is_threaded: bool) -> None:
        self._loop, self.is_threaded, self.has_abandoned = loop, is_threaded, False
        self._thread: WorkerThread | None = None
        self._interrupted: Future[None] = Future()
        self._starting = threading.Lock()
        self._running: dict[Future[Any], bool] = {}  # The value is true for a plain call, and false for an async one.

    def start(self, function: Callable[..., Any], /, **arguments: Any) -> Future[Any]:
        """Start a call. Its future has the result, or whatever the function raised."""

        async def run_async() -> Any:
            return await function(**arguments)

        def run_plain() -> Any:
            result = function(**arguments)
            return self._loop.submit(result).result() if inspect.isawaitable(result) else result

        if not (self.is_threaded or is_async(function)):
            future = run_into(Future(), run_plain, (Exception, SystemExit))
            if isinstance(error := future.exception(), SignalExit):
                raise error
            return future
        with self._starting:
            if self._interrupted.done():
                raise CancelledError
            if is_async(function):
                future = self._loop.submit(run_async())
            else:
                self._thread = self._thread or WorkerThread("grpo-tool")
                future = self._thread.submit(run_plain)
            self._running[future] = not is_async(function)
        return future

    def wait(self, future: Future[Any], seconds: float | None = None) -> None:
        """Wait for a call to end. Raise `TimeIsUp` after `seconds`, and `CancelledError` after `interrupt`."""
        wait([future, self._interrupted], seconds, FIRST_COMPLETED)
        if self._interrupted.done():
            raise CancelledError
        if not future.done():
            self._abandon(future)
            raise TimeIsUp
        self._running.pop(future, None)

    def interrupt(self) -> None:
        """End the waits for calls, and refuse later ones. Any thread may call this."""
        self.has_abandoned = True
        with self._starting, suppress(InvalidStateError):  # It may have been interrupted before.
            self._interrupted.set_result(None)

    def successor(self, deadline: float) -> "Caller":
        """Return a new caller with which to close the environment, as an interrupted one refuses calls.

        It takes over this one's thread, unless a call still runs there at `deadline`.
        """
        for future, is_on_thread in list(self._running.items()):
            if wait([future], max(deadline - time.monotonic(), 0) if is_on_thread else 0).not_done:
                self._abandon(future)
        caller = Caller(self._loop, self.is_threaded)
        caller._thread, self._thread = self._thread, None
        return caller

    def close(self) -> None:
        """End the thread, which must be idle."""
        if self._thread is not None:
            self._thread.stop()
            self._thread.join(PATIENCE)

    def _abandon(self, future: Future[Any]) -> None:
        """Cancel a call. A thread cannot be stopped, so it is left to end by itself, and later calls get a new one."""
        self.has_abandoned = True
        future.cancel()
        if self._running.pop(future, False) and (thread := self._thread) is not None:
            self._thread = None
            thread.stop(drop_jobs=True)
