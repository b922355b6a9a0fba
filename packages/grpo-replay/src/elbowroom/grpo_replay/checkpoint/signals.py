"""Ctrl-C and SIGTERM wait for the end of the step, where a run can be saved."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, NoReturn, Self

_ECHO = 1.0  # seconds. A launcher may pass on a signal that the terminal has sent too


class StopRequests:
    """A second signal acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._at = 0.0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.received:
            self.received, self._at = number, time.monotonic()
            os.write(2, b"\nThe run is saved and stops after this step. Send the signal again to stop it now.\n")
        elif time.monotonic() - self._at > _ECHO:
            leave(number)


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
