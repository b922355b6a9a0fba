"""The scratch file that holds offloaded activations."""

import ctypes
import errno
import os
import tempfile
import warnings
import weakref
from pathlib import Path

from .place import is_ram_backed

PAGE = 4096  # Direct I/O needs addresses, offsets and lengths that are multiples of this.


class ScratchFile:
    """An unnamed file that bypasses the page cache. It disappears with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        if not hasattr(os, "pwrite"):
            raise OSError(errno.ENOTSUP, "offloading to disk needs Linux or macOS")
        if is_ram_backed(folder):
            message = f"{folder} is RAM-backed, so offloading to it saves no memory. Set `offload_dir` to a disk."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.folder = folder
        with tempfile.TemporaryFile(dir=folder, prefix="elbowroom-") as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self._is_direct = _bypass_cache(self.descriptor)

    def write(self, address: int, offset: int, length: int) -> None:
        """Write `length` bytes from the memory at `address` to `offset` in the file."""
        data, done = _memory(address, length), 0
        while done < length:
            done += os.pwrite(self.descriptor, data[done:], offset + done)
        if not self._is_direct:
            os.fsync(self.descriptor)  # Only clean pages can be dropped from the cache.
            self._drop_from_cache()

    def read(self, address: int, offset: int, length: int) -> None:
        """Read `length` bytes from `offset` in the file into the memory at `address`."""
        data, done = _memory(address, length), 0
        while done < length:
            count = os.preadv(self.descriptor, [data[done:]], offset + done)
            if not count:
                raise OSError(errno.EIO, "the file ends early")
            done += count
        if not self._is_direct:
            self._drop_from_cache()

    def _drop_from_cache(self) -> None:
        """Drop the whole file from the page cache, because the kernel caches more than the range that was used."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _bypass_cache(descriptor: int) -> bool:
    """Turn on direct I/O for a file, and tell whether that worked."""
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        if hasattr(fcntl, "F_NOCACHE"):  # This is macOS.
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            return True
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        # Some file systems accept the flag but then refuse the writes.
        probe = ctypes.create_string_buffer(2 * PAGE)
        os.pwrite(descriptor, _memory(-(-ctypes.addressof(probe) // PAGE) * PAGE, PAGE), 0)
    except (OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return False
    return True


def _memory(address: int, length: int) -> memoryview:
    return memoryview(_memory_view(address, length, 0x200))  # The flag 0x200 is `PyBUF_WRITE`.


# A ctypes array would also work, but ctypes creates and caches a new class for every length.
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
