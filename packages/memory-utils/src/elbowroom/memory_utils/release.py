"""Giving memory back."""

import ctypes
import gc
import sys
from functools import cache
from types import FrameType
from typing import Any

import torch


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Return what the device's allocator and the host's keep for later. It starts no device."""
    if garbage_collection:
        gc.collect()
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        module = torch.get_device_module(accelerator)
        if hasattr(module, "empty_cache") and getattr(module, "is_initialized", module.is_available)():
            module.empty_cache()
    trim_heap()


def release_memory(*objects: object) -> list[Any]:
    """A None for each, to assign back: `model, optimizer = release_memory(model, optimizer)`."""
    nones = [None] * len(objects)
    del objects
    _release()
    # The caller's names still hold the objects. So this runs again at the thread's next call, when they no longer do.
    if nones and sys.getprofile() is None:
        sys.setprofile(_release_at_a_call)
    return nones


def trim_heap() -> None:
    """glibc keeps the memory of freed tensors until it is asked."""
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def _release_at_a_call(_: FrameType, event: str, __: object) -> None:
    if event in ("call", "c_call"):
        sys.setprofile(None)
        _release()


def _release() -> None:
    gc.collect()
    # cuBLAS's workspaces count as allocated. A captured graph may still point into them.
    if torch.cuda.is_initialized() and not any(
        issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects()
    ):
        torch._C._cuda_clearCublasWorkspaces()
    clear_device_cache()


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
