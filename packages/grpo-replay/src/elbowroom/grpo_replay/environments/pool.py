"""The environments of a run: one instance for each rollout of a batch, which later batches use again."""

import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from ..background_loop import BackgroundLoop, TimeIsUp
from ..errors import InputError, RolloutError
from .caller import PATIENCE, Caller

logger = logging.getLogger(__name__)

_QUICK = 0.1  # Calls that take under this many seconds are made in order, so a seeded environment repeats itself.
_GRACE = 1  # A call that is running gets this many seconds to end, before its environment is closed under it.

Factory = Callable[[], Any]


class Slot:
    """What one rollout runs in: a caller, and an environment if the run has them."""

    def __init__(self, name: str | None, caller: Caller) -> None:
        self.name, self.caller = name, caller
        self.environment: Any = None

    def methods(self) -> list[Callable[..., Any]]:
        """Return the environment's tools: its public methods, in the order of their names."""
        members = inspect.getmembers(type(self.environment), inspect.isfunction)  # On an instance, properties run.
        reserved = ("reset", "get_reward", *(["close"] if self.closer() else []))
        return [getattr(self.environment, name) for name, _ in members if name[0] != "_" and name not in reserved]

    def closer(self) -> Callable[[], Any] | None:
        """Return the environment's `close`. One that needs arguments is a tool, as for a door."""
        if callable(close := getattr(self.environment, "close", None)):
            with suppress(TypeError):
                inspect.signature(close).bind()
                return close  # type: ignore[no-any-return]
        return None


class EnvironmentPool:
    """Makes, reuses and closes slots. With no `factories`, they have no environment."""

    def __init__(self, factories: Mapping[str | None, Factory], loop: BackgroundLoop, is_threaded: bool) -> None:
        self._factories, self._loop, self._is_threaded = factories, loop, is_threaded
        self._slots: list[Slot] = []

    def take(self, names: Sequence[str | None]) -> list[Slot]:
        """Return a different slot for each name. Those of the last call must no longer be in use."""
        spoiled = [slot for slot in self._slots if slot.caller.has_abandoned]
        self._slots = [slot for slot in self._slots if slot not in spoiled]
        _close(spoiled)
        idle = {name: iter([slot for slot in self._slots if slot.name == name]) for name in names}
        slots = [next(idle[name], None) or self._new_slot(name) for name in names]
        empty = [slot for slot in slots if self._factories and slot.environment is None]
        futures = start_in_order([(slot, self._factories[slot.name], {}) for slot in empty])
        for slot, future in zip(empty, futures, strict=True):  # All are kept before any error, so all get closed.
            slot.caller.wait(future)
            slot.environment = None if future.exception() else future.result()
        for slot, future in zip(empty, futures, strict=True):
            if error := future.exception():
                raise RolloutError(f"`environment_factory` raised {error!r}.") from error
            if not callable(getattr(slot.environment, "reset", None)):
                made = type(slot.environment).__name__
                raise InputError(f"`environment_factory` must make an object with a `reset` method, not a {made}.")
        return slots

    def interrupt(self) -> None:
        for slot in list(self._slots):
            slot.caller.interrupt()

    def close(self) -> None:
        """Close every environment. The pool may be used again, and then makes new ones."""
        slots, self._slots = self._slots, []
        _close(slots)

    def _new_slot(self, name: str | None) -> Slot:
        self._slots.append(Slot(name, Caller(self._loop, self._is_threaded)))
        return self._slots[-1]


def start_in_order(calls: Sequence[tuple[Slot, Callable[..., Any], Mapping[str, Any]]]) -> list[Future[Any]]:
    """Start a call in each slot: one after another while they are quick, and the rest at once after a slow one."""
    futures, are_quick = [], True
    for slot, function, arguments in calls:
        futures.append(slot.caller.start(function, **arguments))
        are_quick = are_quick and not wait(futures[-1:], _QUICK).not_done
    return futures


def _close(slots: Sequence[Slot]) -> None:
    """Close the slots' environments, all at once. A failure only warns, so that the others are closed too."""
    for slot in slots:
        slot.caller.interrupt()
    deadline = time.monotonic() + _GRACE
    for slot in slots:
        slot.caller = slot.caller.successor(deadline)
    closing = [(slot, slot.caller.start(close)) for slot in slots if (close := slot.closer())]
    deadline = time.monotonic() + PATIENCE
    for slot, future in closing:
        name = type(slot.environment).__name__
        try:
            slot.caller.wait(future, max(deadline - time.monotonic(), 0))
            future.result()
        except TimeIsUp:
            logger.warning("%s did not close within %d s.", name, PATIENCE)
        except Exception as error:  # The user's code may raise anything.
            logger.warning("Closing %s raised %r.", name, error)
    for slot in slots:
        slot.caller.close()
