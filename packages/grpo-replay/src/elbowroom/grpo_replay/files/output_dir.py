"""Sharing `output_dir` with earlier runs. Their results are set aside, and their unfinished saves are deleted."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from ..config.sizes import size_text
from ..errors import InputError
from .locks import locked

logger = logging.getLogger(__name__)

SAVING, CHECKPOINTING = ".saving-", ".checkpointing-"


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield an empty folder in `parent` for a save. Its lock distinguishes it from one that a killed run left."""
    clear_unfinished_saves(parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as scratch,
        locked(Path(scratch, ".lock"), wait=True),
    ):
        (files := Path(scratch, "files")).mkdir()
        yield files


def clear_unfinished_saves(folder: Path) -> None:
    """Delete the scratch folders in `folder` that no live process has locked."""
    for scratch in [*folder.glob(f"{SAVING}*"), *folder.glob(f"{CHECKPOINTING}*")]:
        with suppress(Timeout):
            with locked(scratch / ".lock", wait=False):
                pass
            shutil.rmtree(scratch, ignore_errors=True)


def backup_path(folder: Path, what: str) -> Path:
    """Return the first free path in `folder` among `earlier-<what>`, `earlier-<what>-2` and so on."""
    place, number = folder / f"earlier-{what}", 1
    while place.exists():
        number += 1
        place = folder / f"earlier-{what}-{number}"
    return place


def report_set_aside(what: str, place: Path) -> None:
    """Warn that an earlier `what` has moved to `place`, and say how much disk space such folders take."""
    total = sum(map(_size, place.parent.glob("earlier-*")))
    logger.warning(
        "%s held an earlier %s, which is now in %s (%s). The `earlier-*` folders take %s, and are never deleted.",
        *(place.parent, what, place.name, size_text(_size(place)), size_text(total)),
    )


def set_folder_aside(folder: Path) -> None:
    """Rename a folder to `earlier-<name>`, with a warning."""
    folder.replace(place := backup_path(folder.parent, folder.name))
    report_set_aside(folder.name, place)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def lock_output_dir(output_dir: Path) -> Iterator[None]:
    """Lock `output_dir` against other runs, and delete the saves that a killed run left unfinished."""
    output_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path := output_dir / ".run.lock", wait=False))
        except Timeout:
            raise InputError(f"Another run is using {output_dir}. Stop it, or give another `output_dir`.") from None
        try:
            clear_unfinished_saves(output_dir)
            yield
        finally:
            with suppress(OSError):  # A leftover lock file would be uploaded with the model.
                path.unlink()
