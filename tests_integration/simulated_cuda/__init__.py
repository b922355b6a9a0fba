"""A simulated CUDA device for a CPU-only torch. It is a test tool: see docs/simulated-cuda.md.

`python -m simulated_cuda COMMAND` runs a command whose Python processes all have the device. Inside them, tests can
ask this module what the device did.
"""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from .settings import Settings


def is_active() -> bool:
    """Whether torch's CUDA device, in this process, is the simulated one."""
    return Settings.from_environment() is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def environment(**changes: object) -> dict[str, str]:
    """The environment for a child process. On the simulated device, it has these changes to the `Settings`."""
    return replace(Settings.from_environment(), **changes).environment() if is_active() else dict(os.environ)


@dataclass
class Counts:
    """What all threads asked of the device."""

    kernel: Counter[str] = field(default_factory=Counter)  # Launches, by operator. A graph's replay is one.
    stream: Counter[str] = field(default_factory=Counter)  # The same launches, by stream id.
    wait: Counter[str] = field(default_factory=Counter)  # Times that the host waited, by cause.
    attention: Counter[str] = field(default_factory=Counter)  # Calls of SDPA, by the kernel that it chose.
    plan: Counter[str] = field(default_factory=Counter)  # Plans that cuDNN's attention built.


@contextmanager
def counting() -> Iterator[Counts]:
    """Count what the device does inside the block. The counts are filled in when it ends."""
    counts, before = Counts(), _totals()
    try:
        yield counts
    finally:
        for key, number in (_totals() - before).items():
            kind, name = key.split(":", 1)
            getattr(counts, kind)[name] = number


def open_contexts() -> list[int]:
    """The devices on which this process has opened a context, which costs memory there."""
    from .native import SETTINGS, native

    return [index for index in range(SETTINGS.devices) if native.is_context_open(index)]


@contextmanager
def context_of(size: int) -> Iterator[None]:
    """Inside, the driver and its libraries hold `size` bytes of the device beside PyTorch's allocator."""
    from .native import native

    earlier = native.get_context_bytes()
    native.set_context_bytes(size)
    try:
        yield
    finally:
        native.set_context_bytes(earlier)


def _totals() -> Counter[str]:
    from .native import native

    lines = ctypes.string_at(native.counts_as_text()).decode().splitlines()
    return Counter({key: int(number) for key, number in (line.rsplit("=", 1) for line in lines)})
