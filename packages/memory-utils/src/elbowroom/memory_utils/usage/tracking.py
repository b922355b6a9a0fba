"""`track_memory`."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..devices import HOST, Device, resolve
from ..sizes import size_text
from .gauges import Gauge, gauge_for

# A device has one peak, which each reading resets. So every reading goes to all blocks that are open.
_lock = threading.RLock()
_open: dict[torch.device, tuple[Gauge, list["Usage"]]] = {}


class Usage:
    """Bytes on one device: at the `start` of a block, at its `peak`, and `current`, which stays as the block ends."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_begun = device, False
        self.start = self._current = self._peak = 0

    @property
    def current(self) -> int:
        self._update()
        return self._current

    @property
    def peak(self) -> int:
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
    gauge, watchers = _open[device]
    current, peak = gauge.read()
    for usage in watchers:
        usage._current, usage._peak = current, max(usage._peak, peak, current)
    return current


class Report:
    """`host` is the process's resident memory, and `device` that of an accelerator's tensors, or None. It prints as a
    table.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host, self.device = Usage(HOST), None if device == HOST else Usage(device)
        self.phases: dict[str, Report] = {}
        self.seconds = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator["Report"]:
        """A part of the block, with a report of its own. Parts with one name share it."""
        with self.phases.setdefault(name, Report(self._device))._watch() as report:
            yield report

    def __str__(self) -> str:
        places = ["host"] if self.device is None else [str(self._device), "host"]
        rows = [["", "seconds", *(f"{place} {figure}" for place in places for figure in ("peak", "end", "change"))]]
        rows += self._rows("total", "")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)

    def _rows(self, name: str, indent: str) -> Iterator[list[str]]:
        row = [f"{indent}{name}", f"{self.seconds:.2f}"]
        for usage in filter(None, (self.device, self.host)):
            row += [size_text(usage.peak), size_text(usage.current), size_text(usage.current - usage.start, "+")]
        yield row
        for own_name, phase in self.phases.items():
            yield from phase._rows(own_name, indent + "  ")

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
    """Measure a block on the host, and on `device`, which is by default the current accelerator if there is one."""
    with Report(resolve(device))._watch() as report:
        yield report
