"""Changing a folder so that readers, other writers and a crash all find whole files."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

_DRAFT = ".draft-"
_ABANDONED_AFTER = 24 * 3600  # seconds. A younger draft may be a live writer's


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with FileLock(folder / ".lock").acquire(poll_interval=0.002):
        yield


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A free name. Whatever still has it at the end is removed."""
    path = folder / f"{_DRAFT}{secrets.token_hex(8)}.tmp"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with draft_in(path.parent) as draft:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


def remove_abandoned_drafts(folder: Path) -> None:
    for path in folder.glob(f"{_DRAFT}*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - path.lstat().st_ctime > _ABANDONED_AFTER:
                path.unlink()
