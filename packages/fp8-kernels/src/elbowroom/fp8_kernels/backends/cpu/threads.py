"""Running a compiled function on PyTorch's own threads. A second pool would spin against the first."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...private_api import TORCH_EXTENSION_PATH

KERNEL_SIGNATURE = "void(int64, int64, CPointer(int64))"  # first task, end of tasks, arguments


def run_tasks(kernel: Any, tasks: int, tasks_worth_a_thread: int, *arguments: int) -> None:
    """`kernel` is a numba `cfunc`. The GIL is released while it runs."""
    packed = (ctypes.c_int64 * len(arguments))(*arguments)
    if _parallel_for()(0, tasks, tasks_worth_a_thread, kernel.address, packed):
        raise RuntimeError("PyTorch could not run an FP8 kernel on its threads.")


@cache
def _parallel_for() -> Any:
    """From PyTorch's stable C interface: torch/csrc/stable/c/shim.h."""
    windows_dll = Path(torch.__file__).parent / "lib" / "torch_cpu.dll"
    # Elsewhere a lookup in the extension reaches the libraries that it links to.
    function = ctypes.CDLL(str(windows_dll if windows_dll.exists() else TORCH_EXTENSION_PATH)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    function.restype = ctypes.c_int32
    return function
