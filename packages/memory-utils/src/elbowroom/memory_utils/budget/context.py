"""`memory_budget`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from ..devices import Device, resolve
from ..oom import should_reduce_batch_size
from ..release import clear_device_cache
from ..sizes import byte_count, size_text
from .limits import Limit, limit_for

_lock = threading.RLock()
_in_force: dict[torch.device, tuple[Limit, list[int]]] = {}


@contextmanager
def memory_budget(budget: int | str, device: Device | None = None) -> Iterator[None]:
    """Inside, a tensor that would take the process past `budget` on `device` raises an out-of-memory error.

    It holds for all threads. `device` is the current GPU, or else the CPU, where the process's resident memory counts.
    A fork starts with no budget.
    """
    size, place = byte_count("budget", budget), resolve(device)
    process = os.getpid()
    _watch_forks()
    with _lock:
        limit, sizes = _in_force.get(place) or (limit_for(place), [])
        if held(place) > size:
            clear_device_cache(garbage_collection=True)
        if (already := held(place)) > size:
            raise ValueError(
                f"The process holds {size_text(already)} on {place} already, which is over the budget of "
                f"{size_text(size)}. A budget is for the whole process."
            )
        limit.set(min([*sizes, size]))
        sizes.append(size)
        _in_force[place] = limit, sizes
    try:
        yield
    except Exception as error:
        if should_reduce_batch_size(error):
            error.add_note(f"A `memory_budget` of {size_text(size)} was in force on {place}.")
        raise
    finally:
        with _lock:
            if process == os.getpid():
                sizes.remove(size)
                limit.set(min(sizes, default=None))
                if not sizes:
                    del _in_force[place]


@cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_lift_budgets)


def _lift_budgets() -> None:
    """In a fork, whose resident memory is mostly its parent's. It cannot use the parent's GPU at all."""
    global _lock
    _lock = threading.RLock()  # Another thread may have held it.
    for device, (limit, _) in _in_force.items():
        if device.type == "cpu":
            limit.set(None)
    _in_force.clear()


def budget_in_force(device: torch.device) -> int | None:
    with _lock:
        return min(_in_force[device][1]) if device in _in_force else None


def held(device: torch.device) -> int:
    """What counts against a budget."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)
