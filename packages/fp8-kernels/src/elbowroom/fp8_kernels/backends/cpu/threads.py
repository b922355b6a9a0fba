"""Running compiled kernels on PyTorch's thread pool. A second pool would compete with its spinning threads."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...private_api import TORCH_EXTENSION_PATH

KERNEL_SIGNATURE = "void(int64, int64, CPointer(int64))"  # The parameters are (first, end, arguments).


def run_tasks(kernel: Any, tasks: int, grain_size: int, *arguments: int) -> None:
    """Run a numba `cfunc` over `range(tasks)` without the GIL, with at least `grain_size` tasks per thread."""
    packed = (ctypes.c_int64 * len(arguments))(*arguments)
    if _parallel_for()(0, tasks, grain_size, kernel.address, packed):
        raise RuntimeError("PyTorch could not run an FP8 kernel on its threads.")


@cache
def _parallel_for() -> Any:
    """Load `torch_parallel_for` from PyTorch's stable C interface (torch/csrc/stable/c/shim.h)."""
    windows_dll = Path(torch.__file__).parent / "lib" / "torch_cpu.dll"
    # On other systems, a symbol lookup in the extension also searches the libraries that it links to.
    function = ctypes.CDLL(str(windows_dll if windows_dll.exists() else TORCH_EXTENSION_PATH)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    function.restype = ctypes.c_int32
    return function
