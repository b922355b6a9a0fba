"""Gauges that read the current and peak memory use of a device."""

import threading
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

_SAMPLE_SECONDS = 0.002


class Gauge:
    """A source of memory readings for one device."""

    def read(self) -> tuple[int, int]:
        """Return the bytes in use now, and the peak since the previous reading."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop measuring."""


class KernelGauge(Gauge):
    """Reads resident memory from Linux, which records the peak, so that no spike is missed."""

    def read(self) -> tuple[int, int]:
        status = dict(line.split(b":", 1) for line in Path("/proc/self/status").read_bytes().splitlines())
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak to the current value.
        return int(status[b"VmRSS"].split()[0]) * 1024, int(status[b"VmHWM"].split()[0]) * 1024


class AllocatorGauge(Gauge):
    """Reads the statistics of an accelerator's caching allocator."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._module.init()

    def read(self) -> tuple[int, int]:
        reading = self._module.memory_allocated(self._device), self._module.max_memory_allocated(self._device)
        self._module.reset_peak_memory_stats(self._device)
        return reading


class SampledGauge(Gauge):
    """Polls from a background thread, on systems that record no peak."""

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
        while not self._closed.wait(_SAMPLE_SECONDS):
            with self._lock:
                self._peak = max(self._peak, self._current())


def gauge_for(device: torch.device) -> Gauge:
    """Return the most exact gauge that is available for `device`."""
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
