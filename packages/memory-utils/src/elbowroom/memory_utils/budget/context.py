"""`memory_budget`, and the record of the budgets that are active on each device."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from ..devices import Device, resolve_device
from ..oom import should_reduce_batch_size
from ..release import clear_device_cache
from ..sizes import format_bytes, parse_bytes
from .limits import Limit, limit_for

_lock = threading.RLock()
_active: dict[torch.device, tuple[Limit, list[int]]] = {}  # The list has the sizes of a device's nested budgets.


@contextmanager
def memory_budget(budget: int | str, device: Device | None = None) -> Iterator[None]:
    """Limit the memory of the whole process on one device, for the duration of a `with` block.

    Allocating a tensor that would exceed the budget raises an error that `should_reduce_batch_size` recognizes. The
    budget applies to all threads, but not to forked children. If budgets are nested, the smallest applies.

    Args:
        budget: A number of bytes, or a string such as "2GiB" or "500MB". On CUDA it limits the memory that PyTorch's
            allocator reserves. On the CPU it limits the resident memory of the process.
        device: The device to limit. None means the current accelerator, or the CPU if there is none.

    Raises:
        ValueError: If `budget` is not a size, the device does not exist, or the process already exceeds the budget.
        NotImplementedError: If the device is neither a CUDA GPU nor a CPU under Linux.
    """
    size, device = parse_bytes("budget", budget), resolve_device(device)
    pid = os.getpid()
    _register_fork_handler()
    with _lock:
        limit, sizes = _active.get(device) or (limit_for(device), [])
        if used_bytes(device) > size:
            clear_device_cache(garbage_collection=True)
        if (used := used_bytes(device)) > size:
            raise ValueError(
                f"The process holds {format_bytes(used)} on {device} already, which is over the budget of "
                f"{format_bytes(size)}. A budget is for the whole process."
            )
        limit.set(min([*sizes, size]))
        sizes.append(size)
        _active[device] = limit, sizes
    try:
        yield
    except Exception as error:
        if should_reduce_batch_size(error):
            error.add_note(f"A `memory_budget` of {format_bytes(size)} was in force on {device}.")
        raise
    finally:
        with _lock:
            if pid == os.getpid():
                sizes.remove(size)
                limit.set(min(sizes, default=None))
                if not sizes:
                    del _active[device]


@cache
def _register_fork_handler() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_lift_budgets)


def _lift_budgets() -> None:
    """Remove all budgets in a forked child.

    The child's resident memory is mostly shared with its parent, and it cannot use the parent's GPU at all.
    """
    global _lock
    _lock = threading.RLock()  # Another thread may have held the lock during the fork.
    for device, (limit, _) in _active.items():
        if device.type == "cpu":
            limit.set(None)
    _active.clear()


def active_budget(device: torch.device) -> int | None:
    """Return the smallest budget that is active on `device`, in bytes, or None if there is none."""
    with _lock:
        return min(_active[device][1]) if device in _active else None


def used_bytes(device: torch.device) -> int:
    """Return the bytes that count against a budget on `device`."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)
