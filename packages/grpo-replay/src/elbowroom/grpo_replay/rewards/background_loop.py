"""An event loop in a thread, for async rewards."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any


class TimeIsUp(Exception):
    """Not a `TimeoutError`, which a reward may raise itself."""


class BackgroundLoop:
    """Starts at its first use and lasts as long as this object: rewards keep clients that belong to a loop."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: set[Future[Any]] = set()

    def wait_for(self, awaitable: Awaitable[Any]) -> Any:
        async def result() -> Any:
            return await awaitable

        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(loop,), name="async-rewards", daemon=True).start()
                weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
            future = asyncio.run_coroutine_threadsafe(result(), self._loop)
            self._running.add(future)
        try:
            return future.result(self._timeout)
        except TimeoutError:
            if future.cancel():
                raise TimeIsUp from None
            return future.result()

    def cancel_all(self) -> None:
        with self._lock:
            while self._running:
                self._running.pop().cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
