"""`track_memory`, and the report that it produces."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..devices import HOST, Device, resolve_device
from ..sizes import format_bytes
from .gauges import Gauge, gauge_for

# A device has one peak counter, which every reading resets. So a reading is passed to all open blocks.
_lock = threading.RLock()
_open: dict[torch.device, tuple[Gauge, list["Usage"]]] = {}


class Usage:
    """The memory use of one tracked block on one device.

    Attributes:
        start: The bytes in use when the block was first entered.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_begun = device, False
        self.start = self._current = self._peak = 0

    @property
    def current(self) -> int:
        """The bytes in use now, or at the end of the block once it has ended."""
        self._update()
        return self._current

    @property
    def peak(self) -> int:
        """The most bytes that were in use at any time in the block."""
        self._update()
        return self._peak

    def __repr__(self) -> str:
        return f"Usage(start={self.start}, current={self.current}, peak={self.peak})"

    def _update(self) -> None:
        with _lock:
            if self._device in _open and self in _open[self._device][1]:
                _read(self._device)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        """Receive the readings of the device until the context exits."""
        with _lock:
            if self._device not in _open:
                _open[self._device] = gauge_for(self._device), []
            gauge, watchers = _open[self._device]
            self._current = _read(self._device)
            self.start = self.start if self._has_begun else self._current
            self._peak, self._has_begun = max(self._peak, self._current), True
            watchers.append(self)
        try:
            yield
        finally:
            with _lock:
                _read(self._device)
                watchers.remove(self)
                if not watchers:
                    gauge.close()
                    del _open[self._device]


def _read(device: torch.device) -> int:
    """Read the gauge of `device`, update all open blocks, and return the bytes in use."""
    gauge, watchers = _open[device]
    current, peak = gauge.read()
    for usage in watchers:
        usage._current, usage._peak = current, max(usage._peak, peak, current)
    return current


class Report:
    """The time and memory that a tracked block and its phases used. Printing a report shows a table.

    Attributes:
        host: The resident memory of the process, with `start`, `current` and `peak` in bytes.
        device: The memory of the accelerator's tensors, with the same fields, or None if only the CPU is tracked.
        phases: The reports of the block's phases, by name.
        seconds: The wall time of the block, which is set when the block ends.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host, self.device = Usage(HOST), None if device == HOST else Usage(device)
        self.phases: dict[str, Report] = {}
        self.seconds = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator["Report"]:
        """Measure a part of the tracked block separately. Phases can be nested.

        Args:
            name: The phase's key in `phases`. Phases with the same name accumulate in one report.

        Yields:
            The report of the phase.
        """
        with self.phases.setdefault(name, Report(self._device))._watch() as report:
            yield report

    def __str__(self) -> str:
        devices = ["host"] if self.device is None else [str(self._device), "host"]
        rows = [["", "seconds", *(f"{device} {figure}" for device in devices for figure in ("peak", "end", "change"))]]
        rows += self._rows("total", "")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)

    def _rows(self, name: str, indent: str) -> Iterator[list[str]]:
        row = [f"{indent}{name}", f"{self.seconds:.2f}"]
        for usage in filter(None, (self.device, self.host)):
            row += [*map(format_bytes, (usage.peak, usage.current)), format_bytes(usage.current - usage.start, "+")]
        yield row
        for phase_name, phase in self.phases.items():
            yield from phase._rows(phase_name, indent + "  ")

    @contextmanager
    def _watch(self) -> Iterator["Report"]:
        started = time.perf_counter()
        with ExitStack() as stack:
            for usage in filter(None, (self.device, self.host)):
                stack.enter_context(usage._watch())
            try:
                yield self
            finally:
                self.seconds += time.perf_counter() - started


@contextmanager
def track_memory(device: Device | None = None) -> Iterator[Report]:
    """Measure the time and the peak memory of a `with` block, on the host and on an accelerator.

    Tracking resets the peak statistics of PyTorch's allocator and of Linux, so `max_memory_allocated()` and
    `ru_maxrss` forget earlier peaks.

    Args:
        device: The accelerator to measure besides the host. None means the current accelerator, if there is one.

    Yields:
        A `Report`, which can be read during and after the block.

    Raises:
        ValueError: If the device does not exist on this machine.
    """
    with Report(resolve_device(device))._watch() as report:
        yield report
