"""The mechanisms that limit the memory of a device."""

import sys
import warnings
from typing import Protocol

import psutil
import torch

from ..release import trim_heap
from .allocator_hook import load_allocator_hook

if sys.platform != "win32":
    import resource


class Limit(Protocol):
    """A mechanism that limits the memory of one device."""

    def set(self, limit: int | None) -> None:
        """Limit the device to `limit` bytes. None restores the original setting."""


class CudaLimit:
    """A limit on a GPU, through the memory fraction of PyTorch's caching allocator."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._original = device, torch.cuda.get_per_process_memory_fraction(device)

    def set(self, limit: int | None) -> None:
        fraction = 1.0 if limit is None else limit / torch.cuda.mem_get_info(self._device)[1]
        torch.cuda.empty_cache()  # The allocator reuses cached blocks without checking the limit.
        torch.cuda.set_per_process_memory_fraction(min(fraction, self._original), self._device)


class DataLimit:
    """The fallback on the CPU: RLIMIT_DATA, offset by the address space that is reserved but not resident."""

    def __init__(self) -> None:
        self._original = resource.getrlimit(resource.RLIMIT_DATA)
        # This starts OpenMP's threads now, because OpenMP aborts the process if it cannot start one later.
        torch.ones(2**16 * torch.get_num_threads(), device="cpu")
        trim_heap()
        memory = psutil.Process().memory_info()
        self._unused = memory.data - memory.rss

    def set(self, limit: int | None) -> None:
        soft, hard = self._original
        if limit is not None:
            soft = min(max(limit + self._unused, 1), sys.maxsize if soft == resource.RLIM_INFINITY else soft)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def limit_for(device: torch.device) -> Limit:
    """Return the best available limit for `device`, with a warning if that is the fallback."""
    if device.type == "cuda":
        return CudaLimit(device)
    if device.type != "cpu" or sys.platform != "linux":
        raise NotImplementedError(f"A budget needs CUDA, or a CPU under Linux. This is {device} on {sys.platform}.")
    if not isinstance(hook := load_allocator_hook(), str):
        return hook
    message = (
        f"The budget falls back to RLIMIT_DATA, because {hook}. That is less exact, and starting a thread or library "
        "close to the budget may abort the process."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return DataLimit()
