"""Keeping a memory-mapped `datasets` data set out of the RSS, where every page that is read would stay."""

import ctypes
import mmap
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from .cache import SMALL_DATA, file_versions

_RELEASE_AFTER = 2**22  # Pages are released after this many bytes, estimated from the mean row size.


def without_resident_pages(dataset: Any) -> Any:
    """Wrap a memory-mapped data set in `MappedRows`. Return any other data set unchanged."""
    files = getattr(dataset, "cache_files", None)
    return MappedRows(dataset) if files and isinstance(files, list) else dataset


class MappedRows:
    """A memory-mapped data set that releases its pages to the page cache after reading them, on Linux."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset  # This reference keeps the mappings alive.
        self._paths = {Path(entry["filename"]).resolve() for entry in dataset.cache_files}
        self._spans = self._find_mappings() if sys.platform == "linux" else []
        self._release()

    @property
    def cache_version(self) -> object:
        """Return a value that is equal across runs while large data is unchanged, or None if there is none."""
        # A transform may return different rows each time.
        if self._dataset.format["type"] == "custom" or not all(path.exists() for path in self._paths):
            return None
        versions = file_versions(sorted(self._paths))
        is_large = sum(version.size for version in versions) > SMALL_DATA
        return (self._dataset._fingerprint, len(self), versions) if is_large else None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        row = self._dataset[index]
        self._release()
        return row

    def __iter__(self) -> Iterator[Any]:
        """Yield the rows, releasing their pages at intervals."""
        mapped = sum(end - start for start, end in self._spans)
        # After `shuffle` or `select`, each row is somewhere else, and reading it maps its neighbours too.
        in_order = self._dataset._indices is None
        interval = max(_RELEASE_AFTER * len(self) // (mapped or 1), 1) if in_order else 4
        for number, row in enumerate(self._dataset, 1):
            if number % interval == 0:
                self._release()
            yield row
        self._release()

    def _release(self) -> None:
        for start, end in self._spans:
            _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

    def _find_mappings(self) -> list[tuple[int, int]]:
        """Return the address ranges of this data set's mappings.

        Another data set's mappings of the same files are left out. They could be unmapped, and their addresses reused.
        """
        chunks = (chunk for column in self._dataset.data.table.columns for chunk in column.chunks)
        addresses = sorted(buffer.address for chunk in chunks for buffer in chunk.buffers() if buffer)
        spans, names = [], set(map(str, self._paths))
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, access, *_, name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            if name in names and "w" not in access and bisect_left(addresses, start) < bisect_left(addresses, end):
                spans.append((start, end))
        return spans


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
