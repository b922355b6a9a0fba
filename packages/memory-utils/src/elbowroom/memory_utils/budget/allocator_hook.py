"""Compile and load `allocator_hook.c`, which enforces a budget on PyTorch's CPU allocator.

It is compiled at first use, like Triton's launchers, so that the wheel stays pure Python.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

_MAX_LIMIT = 2**62


class AllocatorHook:
    """A limit on the CPU that makes tensor allocations fail. Creating it raises OSError if it would have no effect."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.set_limit.argtypes, library.call_count.restype = (ctypes.c_long,), ctypes.c_long
        self.set(_MAX_LIMIT)
        try:
            torch.UntypedStorage(1, device="cpu")
        finally:
            self.set(None)
        if not library.call_count():
            raise OSError("this build of PyTorch does not allocate through posix_memalign")

    def set(self, limit: int | None) -> None:
        if not self._library.set_limit(-1 if limit is None else min(limit, _MAX_LIMIT)):
            raise OSError("the allocator of this build of PyTorch cannot be hooked")


@cache
def load_allocator_hook() -> AllocatorHook | str:
    """Return the process's allocator hook, or the reason why it is unavailable."""
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "")]
    if not compiler[0]:
        return "there is no C compiler"
    try:
        with tempfile.TemporaryDirectory() as folder:
            built, source = Path(folder, "hook.so"), Path(__file__).with_suffix(".c")
            subprocess.run([*compiler, "-shared", "-fPIC", "-O2", "-o", built, source], check=True, capture_output=True)
            # The folder may be mounted noexec, so the library is loaded from memory.
            # The descriptor stays open, because the dynamic loader identifies a library by its path.
            descriptor = os.memfd_create("elbowroom-allocator-hook")
            os.write(descriptor, built.read_bytes())
        return AllocatorHook(ctypes.CDLL(f"/proc/self/fd/{descriptor}"))
    except (OSError, subprocess.CalledProcessError) as error:
        return str(error)
