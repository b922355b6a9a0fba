"""A disk cache of what was parsed and measured in large data sets. Any entry may be deleted at any time."""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..files.locks import locked

logger = logging.getLogger(__name__)

SMALL_DATA = 2**20  # Data of up to this many bytes is quick to read again, so it is never cached.
_VERSION = 3  # Increase this when the way that rows are read, checked or measured changes.
_MAX_IDLE_SECONDS = 30 * 24 * 3600  # An entry that is unused for this many seconds is deleted.


class FileVersion(NamedTuple):
    """The attributes of a file that change when it is edited or replaced."""

    inode: int
    size: int
    written_at: int
    changed_at: int


def file_versions(paths: Iterable[Path]) -> list[FileVersion]:
    stats = (path.stat() for path in paths)
    return [FileVersion(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def cached_file(subject: object, version: object, write: Callable[[IO[bytes]], object]) -> IO[bytes]:
    """Open a cache entry, creating it first if it is missing. Other processes wait while one creates it.

    Args:
        subject: What the entry is about. Its `repr` is the key.
        version: The subject's state. An entry of a new version replaces the old one.
        write: Writes the entry to the file that it is given.
    """
    folder = _folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        logger.warning("%s cannot be written to, so the data is not cached. Set XDG_CACHE_HOME to move it.", folder)
        write(file := tempfile.TemporaryFile())  # noqa: SIM115
        file.seek(0)
        return file

    stem = _digest(subject)
    path, partial = folder / f"{stem}-{_digest((_VERSION, version))}", folder / f"{stem}-partial"
    with locked(folder / f"{stem}.lock", wait=True):
        if not path.exists():
            _prune(folder, stem)
            try:
                with partial.open("wb") as new:
                    write(new)
                    new.flush()
                    os.fsync(new.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        path.touch()
        return path.open("rb")


def cached_value(subject: object, version: object, compute: Callable[[], Any]) -> Any:
    """Return the JSON value of `compute`, cached as by `cached_file`. A `version` of None skips the cache."""
    if version is None:
        return compute()
    with cached_file(subject, version, lambda new: new.write(json.dumps(compute()).encode())) as file:
        return json.load(file)


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "elbowroom", "data").expanduser()


def _prune(folder: Path, stem: str) -> None:
    """Delete unused entries and older versions of `stem`. A run that has one open can still read it."""
    for path in folder.iterdir():
        with suppress(OSError):
            is_unused = time.time() - path.stat().st_mtime > _MAX_IDLE_SECONDS and path.name != f"{stem}.lock"
            if is_unused or path.name.startswith(f"{stem}-"):
                path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
