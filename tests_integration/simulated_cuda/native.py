"""The compiled library, whose calls native/library.cpp lists. It must be loaded before torch's own."""

import ctypes
from collections.abc import Callable

from .settings import Settings

SETTINGS = Settings.from_environment()


class MemoryStats(ctypes.Structure):
    """A device's `MemoryStats` in native/caching_allocator.h, in place."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("allocated", "peak_allocated", "reserved", "peak_reserved", "limit", "retries", "segments")
    )


class _Native:
    """Its functions take integers and text, give an integer, and raise the library's errors."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.last_error.restype = ctypes.c_char_p

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self._library, name)
        function.restype = ctypes.c_int64

        def call(*arguments: int | str) -> int:
            result = function(*(each.encode() if isinstance(each, str) else ctypes.c_int64(each) for each in arguments))
            if error := self._library.last_error():
                raise RuntimeError(error.decode())
            return result

        setattr(self, name, call)
        return call


native = _Native(SETTINGS.library)
native.configure(SETTINGS.devices, SETTINGS.shapes_only)


def stats_of(device: int) -> MemoryStats:
    return MemoryStats.from_address(native.memory_stats(device))


def used_bytes(device: int) -> int:
    """What the driver would say that this process holds."""
    return stats_of(device).reserved + native.get_context_bytes()
