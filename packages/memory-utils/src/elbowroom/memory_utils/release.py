"""Return unused memory to the device and to the operating system."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from .private_api import clear_cublas_workspaces


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Release the unused memory that the accelerator's caching allocator and glibc's heap are holding.

    An accelerator that has not been initialized yet stays uninitialized.

    Args:
        garbage_collection: Whether to run Python's garbage collector first, which frees tensors in reference cycles.
    """
    if garbage_collection:
        gc.collect()
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        module = torch.get_device_module(accelerator)
        if hasattr(module, "empty_cache") and getattr(module, "is_initialized", module.is_available)():
            module.empty_cache()
    trim_heap()


def release_memory(*objects: object) -> list[Any]:
    """Free the memory of objects that are no longer needed: `model, optimizer = release_memory(model, optimizer)`.

    The caller's variables still refer to the objects during this call. So garbage is collected and caches are cleared
    again at the thread's next function call, unless a profiler is active.

    Args:
        *objects: The objects to release.

    Returns:
        A list with one None per object. Assign it back to the variables that held the objects.
    """
    nones = [None] * len(objects)
    del objects
    _release()
    if nones and sys.getprofile() is None:
        sys.setprofile(_release_at_next_call)
    return nones


def trim_heap() -> None:
    """Return the memory of freed tensors, which glibc would otherwise keep, to the operating system."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def drop_library_pages() -> None:
    """Unmap the read-only pages of shared libraries. Imports touch many that are never used again.

    Those that are used come back from the page cache. A mapping with a changed page, such as a relocation, is left.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for mapping in psutil.Process().memory_maps(grouped=False):
        is_library = mapping.path.startswith("/") and ".so" in Path(mapping.path).suffixes
        if is_library and mapping.perms in ("r-xp", "r--p") and not (mapping.anonymous or mapping.swap):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)


def _release_at_next_call(_: object, event: str, __: object) -> None:
    """A profiler callback that releases memory at the first function call, and then removes itself."""
    if event in ("call", "c_call"):
        sys.setprofile(None)
        _release()


def _release() -> None:
    gc.collect()
    # A captured CUDA graph may still point into cuBLAS's workspaces.
    if torch.cuda.is_initialized() and not any(issubclass(type(obj), torch.cuda.CUDAGraph) for obj in gc.get_objects()):
        clear_cublas_workspaces()
    clear_device_cache()
