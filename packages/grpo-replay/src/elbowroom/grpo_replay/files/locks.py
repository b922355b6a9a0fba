"""File locks. The system releases one when its process ends, however that happens."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold the lock at `path`. Without `wait`, it raises `filelock.Timeout` if the lock is taken."""
    lock = FileLock(path, blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise
    except (OSError, NotImplementedError) as error:  # Some network file systems have no locks.
        logger.warning("%s cannot be locked, so another run could use that folder too: %s", path, error)
    try:
        yield
    finally:
        lock.release()
