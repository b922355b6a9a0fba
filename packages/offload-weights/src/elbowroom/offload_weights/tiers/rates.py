"""Measuring how fast weights can arrive. Rates are in bytes a second."""

import os
import tempfile
import time
from pathlib import Path
from typing import IO

import torch

from .gpu import Gpu

_PIECE, _PIECES = 2**22, 8


def gpu_link_rate(device: torch.device) -> float:
    """Time copies from pinned memory to a GPU, and return the rate of the fastest."""
    gpu, seconds = Gpu(device), []
    source, target, stream = gpu.pinned_memory(_PIECE), gpu.device_memory(_PIECE), gpu.current_stream()
    for _ in range(_PIECES):
        stream.synchronize()
        started = time.perf_counter()
        gpu.copy(target, source, stream)
        stream.synchronize()
        seconds.append(time.perf_counter() - started)
    return _PIECE / min(seconds)


def disk_rate(path: Path) -> float:
    """Time a read that the page cache does not serve: of a file's start, or of a temporary file in a folder."""
    if path.is_file():
        with path.open("rb", buffering=0) as file:
            return _read_rate(file)
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(buffering=0, dir=path) as temporary:
        for _ in range(_PIECES):
            temporary.write(os.urandom(_PIECE))  # Some file systems do not store zeros.
        os.fsync(temporary.fileno())
        temporary.seek(0)
        return _read_rate(temporary)


def _read_rate(file: IO[bytes]) -> float:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, _PIECE * _PIECES, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    return sum(len(file.read(_PIECE)) for _ in range(_PIECES)) / (time.perf_counter() - started)
