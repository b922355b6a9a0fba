"""What one start has found out about large data, kept for the next. Anything in the cache may be deleted."""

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

SMALL_DATA = 2**20  # bytes. Up to this, data is quick to read again, and is never cached.
_VERSION = 1  # Raise it when rows are read, checked or measured in another way.
_UNUSED_FOR = 30 * 24 * 3600  # seconds, after which an entry is deleted


class FileVersion(NamedTuple):
    """What changes when a file is edited or replaced."""

    inode: int
    size: int
    written_at: int
    changed_at: int


def file_versions(paths: Iterable[Path]) -> list[FileVersion]:
    stats = (path.stat() for path in paths)
    return [FileVersion(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def cached_file(subject: object, version: object, write: Callable[[IO[bytes]], object]) -> IO[bytes]:
    """Open what `write` writes. It is called only if the cache lacks that. Other processes wait for the first.

    Args:
        subject: What the entry is about. Its `repr` is the key.
        version: The subject's state. A new one takes the place of the last.
        write: Fills a file.
    """
    folder = _folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        logger.warning("%s cannot be written to, so each start reads the data anew. XDG_CACHE_HOME moves it.", folder)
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
    """As `cached_file`, for a JSON value. With a `version` of None, it is always computed."""
    if version is None:
        return compute()
    with cached_file(subject, version, lambda new: new.write(json.dumps(compute()).encode())) as file:
        return json.load(file)


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "elbowroom", "data").expanduser()


def _prune(folder: Path, stem: str) -> None:
    """A run that has one of these open goes on reading it."""
    for path in folder.iterdir():
        with suppress(OSError):
            is_unused = time.time() - path.stat().st_mtime > _UNUSED_FOR and path.name != f"{stem}.lock"
            if is_unused or path.name.startswith(f"{stem}-"):
                path.unlink()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
