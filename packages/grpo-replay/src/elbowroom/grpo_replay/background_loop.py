"""An event loop in a thread, so that plain code can wait for async rewards, tools and HTTP requests."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any


class TimeIsUp(Exception):
    """The loop's time limit passed. It is not a `TimeoutError`, which a reward may raise itself."""


class BackgroundLoop:
    """An event loop that starts at its first use. It then stays, because async clients belong to one loop."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: set[Future[Any]] = set()

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Start an awaitable with no time limit. Cancelling the future cancels it."""

        async def result() -> Any:
            try:
                return await awaitable
            except SystemExit as error:  # asyncio would end the loop, with all else that runs on it.
                raise RuntimeError(f"It called exit({error.code!r}).") from error

        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(loop,), name="elbowroom-event-loop", daemon=True).start()
                # At exit it has to go on running, as environments are closed on it then.
                weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
            return asyncio.run_coroutine_threadsafe(result(), self._loop)

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        """Return an awaitable's result, or raise `TimeIsUp`."""
        with self._lock:
            self._running.add(future := self.submit(awaitable))
        try:
            return future.result(self._timeout)
        except TimeoutError:
            if future.cancel():
                raise TimeIsUp from None
            return future.result()
        finally:
            future.cancel()  # A signal may have ended the wait.
            with self._lock:
                self._running.discard(future)

    def cancel_all(self) -> None:
        with self._lock:
            while self._running:
                self._running.pop().cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
