"""Reading how much is in use, and the most since the last reading."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import psutil
import torch

_INTERVAL = 0.002  # seconds


class Gauge(Protocol):
    def read(self) -> tuple[int, int]:
        """Now, and the peak since it was last read."""

    def close(self) -> None: ...


class KernelGauge:
    """Linux keeps the peak of resident memory, so no spike is missed."""

    def read(self) -> tuple[int, int]:
        status = dict(line.split(b":", 1) for line in Path("/proc/self/status").read_bytes().splitlines())
        Path("/proc/self/clear_refs").write_text("5")  # sets the peak to what is resident
        return int(status[b"VmRSS"].split()[0]) * 1024, int(status[b"VmHWM"].split()[0]) * 1024

    def close(self) -> None:
        pass


class AllocatorGauge:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._module.init()

    def read(self) -> tuple[int, int]:
        found = self._module.memory_allocated(self._device), self._module.max_memory_allocated(self._device)
        self._module.reset_peak_memory_stats(self._device)
        return found

    def close(self) -> None:
        pass


class SampledGauge:
    """Where nothing keeps a peak."""

    def __init__(self, current: Callable[[], int]) -> None:
        self._current, self._peak = current, 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._sample, name="elbowroom-memory", daemon=True)
        self._thread.start()

    def read(self) -> tuple[int, int]:
        with self._lock:
            peak, self._peak = self._peak, self._current()
            return self._peak, max(peak, self._peak)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._closed.wait(_INTERVAL):
            with self._lock:
                self._peak = max(self._peak, self._current())


def gauge_for(device: torch.device) -> Gauge:
    if device.type == "mps":
        return SampledGauge(torch.mps.current_allocated_memory)
    if device.type != "cpu":
        return AllocatorGauge(device)
    try:
        (gauge := KernelGauge()).read()
    except (OSError, KeyError):
        process = psutil.Process()
        return SampledGauge(lambda: int(process.memory_info().rss))
    return gauge
