"""File locks. The system releases one when its process ends, however that happens."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .types import InputError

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
        logger.warning("%s cannot be locked, so nothing keeps another run out of that folder: %s", path, error)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def run_lock(output_dir: Path) -> Iterator[None]:
    """Keep other runs out of `output_dir`."""
    output_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path := output_dir / ".run.lock", wait=False))
        except Timeout:
            raise InputError(f"Another run is using {output_dir}. Stop it, or give another `output_dir`.") from None
        try:
            yield
        finally:
            with suppress(OSError):  # It would be uploaded with the model.
                path.unlink()
