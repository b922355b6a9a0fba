"""A file that has no name, so that nothing outlives the process, and whose bytes stay out of the page cache."""

import ctypes
import errno
import os
import tempfile
import warnings
import weakref
from pathlib import Path

from .place import is_ram_backed

PAGE = 4096  # direct I/O takes addresses, places and lengths that are multiples of this


class ScratchFile:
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

    def write(self, address: int, place: int, length: int) -> None:
        data, done = _memory(address, length), 0
        while done < length:
            done += os.pwrite(self.descriptor, data[done:], place + done)
        if not self._is_direct:
            os.fsync(self.descriptor)  # only clean pages can be dropped
            self._drop_from_cache()

    def read(self, address: int, place: int, length: int) -> None:
        data, done = _memory(address, length), 0
        while done < length:
            count = os.preadv(self.descriptor, [data[done:]], place + done)
            if not count:
                raise OSError(errno.EIO, "the file ends early")
            done += count
        if not self._is_direct:
            self._drop_from_cache()

    def _drop_from_cache(self) -> None:
        """All of the file, as the kernel reads ahead, and caches in units that are larger than a page."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _bypass_cache(descriptor: int) -> bool:
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        if hasattr(fcntl, "F_NOCACHE"):  # macOS
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            return True
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        # Some file systems take the flag, and refuse the writes.
        trial = ctypes.create_string_buffer(2 * PAGE)
        os.pwrite(descriptor, _memory(-(-ctypes.addressof(trial) // PAGE) * PAGE, PAGE), 0)
    except (OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return False
    return True


def _memory(address: int, length: int) -> memoryview:
    return memoryview(_memory_view(address, length, 0x200))  # writable


# Not a ctypes array, whose class would be made and cached anew for every length.
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
