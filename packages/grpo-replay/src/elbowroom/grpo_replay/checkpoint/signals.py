"""Deferring a terminating signal to the end of the step, where the run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn, Self

from ..errors import SignalExit

_ECHO = 1.0  # A repeat within this many seconds is ignored, as a launcher may forward the terminal's signal.
_GRACE = 10.0  # The step has this many seconds to end. torchrun, Slurm and Kubernetes kill a job after 30.
# A closed terminal sends the first, and schedulers warn with the others. A user's handler for these is kept.
_IF_UNHANDLED = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]


class StopRequests:
    """Records the first signal. A second one, or the end of the grace period, raises in the main thread.

    Args:
        is_launched: Whether a launcher forwards Ctrl-C. If not, a person sent it, and the step has no time limit.
    """

    def __init__(self, is_launched: bool = False) -> None:
        self.received = 0
        self._received_at, self._is_launched = 0.0, is_launched
        self._previous_handlers: dict[int, Any] = {}
        self._holds = 0
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._resend_after_grace, name="grpo-grace", daemon=True)

    def __enter__(self) -> Self:
        """Install the signal handlers. Only the main thread can, so on any other this does nothing."""
        if threading.current_thread() is threading.main_thread():
            usual = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
            others = [number for number in _IF_UNHANDLED if signal.getsignal(number) == signal.SIG_DFL]
            self._previous_handlers = {number: signal.signal(number, self._handle) for number in (*usual, *others)}
            if hasattr(os, "register_at_fork"):  # A reward may fork, and must be able to terminate its child.
                os.register_at_fork(after_in_child=self._restore_handlers)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_grace_timer()
        self._restore_handlers()

    @contextmanager
    def uninterruptible(self) -> Iterator[None]:
        """Protect an update or a save from being interrupted, except by a person's second Ctrl-C."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def stop_grace_timer(self) -> None:
        """Stop the grace period's timer, because the run is already exiting."""
        with self.uninterruptible():
            self._closed.set()
            if self._clock.is_alive():
                self._clock.join()

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _handle(self, number: int, _: FrameType | None) -> None:
        """Record the first signal, and raise on a later one."""
        is_interactive = number == signal.SIGINT and not self._is_launched
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            with suppress(OSError):  # The terminal may be gone.
                os.write(2, b"\nThe run stops after this step. Send the signal again to stop at the step before.\n")
            if not is_interactive and hasattr(signal, "pthread_kill"):
                self._clock.start()
        elif time.monotonic() - self._received_at > _ECHO and (is_interactive or not self._holds):
            self._closed.set()
            exit_for_signal(self.received)

    def _resend_after_grace(self) -> None:
        """Resend the signal to the main thread once the grace period is over, until the run exits."""
        wait = _GRACE
        while not self._closed.wait(wait):
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)
            wait = _ECHO


def exit_for_signal(number: int) -> NoReturn:
    """Raise the exception that ends the process for the signal `number`."""
    raise KeyboardInterrupt if number == signal.SIGINT else SignalExit(128 + number)
