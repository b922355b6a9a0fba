"""A signal that would end the process waits for the end of the step, where a run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn, Self

from ..errors import SignalExit

_ECHO = 1.0  # seconds. A launcher may pass on a signal that the terminal has sent too.
_GRACE = 10.0  # seconds for the step to end. torchrun, Slurm and Kubernetes kill a job 30 s after they signal it.
# A closed terminal sends the first, and schedulers warn with the others. A handler of the user's own stays.
_IF_UNHANDLED = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]


class StopRequests:
    """Notes the first signal. A second one, or the end of the grace time, raises wherever the main thread is.

    Args:
        is_launched: Whether a launcher passes Ctrl-C on. Otherwise a person waits, and Ctrl-C has no time limit.
    """

    def __init__(self, is_launched: bool = False) -> None:
        self.received = 0
        self._at, self._is_launched = 0.0, is_launched
        self._earlier: dict[int, Any] = {}
        self._holds = 0
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._remind, name="grpo-grace", daemon=True)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            usual = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
            others = [number for number in _IF_UNHANDLED if signal.getsignal(number) == signal.SIG_DFL]
            self._earlier = {number: signal.signal(number, self._note) for number in (*usual, *others)}
            if hasattr(os, "register_at_fork"):  # A reward may fork, and must be able to terminate its child.
                os.register_at_fork(after_in_child=self._restore_handlers)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_clock()
        self._restore_handlers()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around an update or a save. Only a person's second Ctrl-C interrupts it."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def stop_clock(self) -> None:
        """The run is on its way out, so the grace time no longer counts."""
        with self.held():
            self._closed.set()
            if self._clock.is_alive():
                self._clock.join()

    def _restore_handlers(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    def _note(self, number: int, _: FrameType | None) -> None:
        is_by_hand = number == signal.SIGINT and not self._is_launched
        if not self.received:
            self.received, self._at = number, time.monotonic()
            with suppress(OSError):  # The terminal may be gone.
                os.write(2, b"\nThe run stops after this step. Send the signal again to stop at the step before.\n")
            if not is_by_hand and hasattr(signal, "pthread_kill"):
                self._clock.start()
        elif time.monotonic() - self._at > _ECHO and (is_by_hand or not self._holds):
            self._closed.set()
            leave(self.received)

    def _remind(self) -> None:
        wait = _GRACE
        while not self._closed.wait(wait):
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)
            wait = _ECHO


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SignalExit(128 + number)
