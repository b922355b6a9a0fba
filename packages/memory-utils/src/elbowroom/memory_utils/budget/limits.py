"""The ways to hold a device to a number of bytes. `set(None)` puts back what was there."""

import sys
import warnings
from typing import Protocol

import psutil
import torch

from ..release import trim_heap
from .gate import load_gate

if sys.platform != "win32":
    import resource


class Limit(Protocol):
    def set(self, limit: int | None) -> None: ...


class CudaLimit:
    def __init__(self, device: torch.device) -> None:
        self._device, self._earlier = device, torch.cuda.get_per_process_memory_fraction(device)

    def set(self, limit: int | None) -> None:
        share = 1.0 if limit is None else limit / torch.cuda.mem_get_info(self._device)[1]
        torch.cuda.empty_cache()  # a cached block is handed out with no look at the limit
        torch.cuda.set_per_process_memory_fraction(min(share, self._earlier), self._device)


class DataLimit:
    """The kernel's limit on writable address space, moved by what is reserved and not resident."""

    def __init__(self) -> None:
        self._earlier = resource.getrlimit(resource.RLIMIT_DATA)
        torch.ones(2**16 * torch.get_num_threads(), device="cpu")  # OpenMP ends the process if it cannot start a thread
        trim_heap()
        memory = psutil.Process().memory_info()
        self._unused = memory.data - memory.rss

    def set(self, limit: int | None) -> None:
        soft, hard = self._earlier
        if limit is not None:
            soft = min(max(limit + self._unused, 1), sys.maxsize if soft == resource.RLIM_INFINITY else soft)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def limit_for(device: torch.device) -> Limit:
    if device.type == "cuda":
        return CudaLimit(device)
    if device.type != "cpu" or sys.platform != "linux":
        raise NotImplementedError(f"A budget needs CUDA, or a CPU under Linux. This is {device} on {sys.platform}.")
    if not isinstance(gate := load_gate(), str):
        return gate
    message = (
        f"The budget falls back to RLIMIT_DATA, as {gate}. That is rougher, and a thread or library that is started "
        "close to the budget may end the process."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return DataLimit()
