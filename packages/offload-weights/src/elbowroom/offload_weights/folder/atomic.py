"""Atomic file replacement, so that readers, other writers and recovery from a crash only ever see complete files."""

import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DRAFT = ".draft-"
_ABANDONED_AFTER = 24 * 3600  # A draft younger than this many seconds may belong to a running writer.


def locked(folder: Path) -> AbstractContextManager[object]:
    """Take the folder's write lock, and return a context manager that releases it."""
    return FileLock(folder / ".lock").acquire(poll_interval=0.002)


@contextmanager
def draft_path(folder: Path) -> Iterator[Path]:
    """Yield an unused path for a temporary file in `folder`, and delete the file at the end unless it was renamed."""
    path = folder / f"{_DRAFT}{secrets.token_hex(8)}.tmp"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Replace a file's text atomically."""
    with draft_path(path.parent) as draft:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


def remove_abandoned_drafts(folder: Path) -> None:
    """Delete the temporary files that killed writers left behind."""
    for path in folder.glob(f"{_DRAFT}*.tmp"):
        with suppress(OSError):
            if time.time() - path.lstat().st_ctime > _ABANDONED_AFTER:
                path.unlink()
