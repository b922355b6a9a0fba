"""Writing, finding and verifying `checkpoint-N` folders. A folder has that name only while it is complete."""

import contextlib
import json
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files.output_dir import CHECKPOINTING, scratch_folder, set_folder_aside

MANIFEST = "checkpoint.json"
ONLY_FOR_RESUMING = (MANIFEST, "progress.json", "training_state.pt")
_FORMAT = 1
_CHUNK = 2**22


class CheckpointFolders:
    """One run's checkpoints, including those up to the step that it resumes. It never deletes any others."""

    def __init__(self, output_dir: Path, run: str, step: int) -> None:
        self._output_dir, self._run = output_dir, run
        same_run = [path for path in _by_age(output_dir) if _manifest_value(path, "run") == run]
        self._written = [path for path in same_run if _manifest_value(path, "step") <= step]

    def save(self, step: int, fill: Callable[[Path], None], limit: int | None, best: str | None) -> None:
        """Write a checkpoint atomically with `fill`, then delete the oldest past `limit`, except for `best`."""
        folder = folder_for(self._output_dir, step)
        older = [path for path in self._written if path != folder]
        removable = [path for path in older if str(path) != best]
        surplus = removable[: max(len(older) + 1 - limit, 0)] if limit else []
        with scratch_folder(self._output_dir, CHECKPOINTING) as new:
            fill(new)
            self._seal(new, step)
            if folder.exists() and folder in self._written:
                folder.replace(new.with_name("old"))
            elif folder.exists():
                set_folder_aside(folder)
            new.replace(folder)
            _flush(self._output_dir)
            for path in filter(Path.exists, surplus):
                path.replace(new.with_name(path.name))
        self._written = [path for path in older if path not in surplus] + [folder]

    def _seal(self, folder: Path, step: int) -> None:
        """Write the manifest with each file's checksum, and flush the folder to disk."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): _fingerprint(path) for path in paths}
        manifest = {"version": _FORMAT, "run": self._run, "step": step, "saved_at": time.time(), "files": files}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for path in (*paths, folder / MANIFEST, folder):
            _flush(path)


def folder_for(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def find_checkpoint(wanted: str | os.PathLike[str] | bool, output_dir: Path) -> tuple[Path, str]:
    """Return a complete checkpoint and the run id to continue with. True means the latest in `output_dir`."""
    if isinstance(wanted, bool) or wanted == "true":
        if not (found := _by_age(output_dir)):
            raise InputError(f"`resume_from_checkpoint` found no checkpoint in {output_dir}.")
        folder = found[-1]
    elif not (folder := Path(wanted).expanduser()).is_dir():
        raise InputError(f"`resume_from_checkpoint` is {folder}, which is not a folder.")
    if problem := _problem(folder):
        others = [path for path in _by_age(folder.parent) if path.name != folder.name]
        earlier = (path for path in reversed(others) if _step_in_name(path) < _step_in_name(folder))
        usable = next((path for path in earlier if not _problem(path)), None)
        advice = f" An earlier one is complete: resume from {usable}." if usable else ""
        raise InputError(f"The checkpoint {folder} cannot be used: {problem}.{advice}")
    run_id = _manifest_value(folder, "run")
    # Going back to an earlier step starts a new run, whose `save_total_limit` must not delete the later steps.
    later = (path for path in _by_age(output_dir) if _step_in_name(path) > _manifest_value(folder, "step"))
    return folder, secrets.token_hex(8) if any(_manifest_value(path, "run") == run_id for path in later) else run_id


def _problem(folder: Path) -> str | None:
    """Return why a checkpoint cannot be used, or None if its files match its manifest."""
    if not (folder / MANIFEST).is_file():
        return f"it has no {MANIFEST}. To start from its weights alone, pass it as `model`"
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > _FORMAT:
            return f"it is of format {manifest['version']}, from a newer elbowroom"
        if not (isinstance(manifest["run"], str) and manifest["files"]):
            raise ValueError
        for name, expected in manifest["files"].items():
            if ".." in Path(name).parts or Path(name).is_absolute() or not (folder / name).is_file():
                return f"{name} is missing"
            if _fingerprint(folder / name) != expected:
                return f"{name} is damaged"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return f"{MANIFEST} is damaged"
    return None


def _by_age(output_dir: Path) -> list[Path]:
    """Return the checkpoints, oldest first. Steps do not give the order, as an earlier run may have got further."""

    def saved_at(path: Path) -> tuple[float, int]:
        stamp = _manifest_value(path, "saved_at")
        return stamp if isinstance(stamp, float) else path.stat().st_mtime, _step_in_name(path)

    found = (path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=saved_at)


def _step_in_name(folder: Path) -> int:
    """Return the N of `checkpoint-N`, or 0 for any other name."""
    digits = folder.name.rpartition("-")[2]
    return int(digits) if digits.isdecimal() else 0


def _manifest_value(folder: Path, name: str) -> Any:
    """Return one value from a checkpoint's manifest, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return json.loads((folder / MANIFEST).read_bytes())[name]
    return None


def _fingerprint(path: Path) -> dict[str, int]:
    """Return a file's size and CRC-32."""
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            crc32 = zlib.crc32(chunk, crc32)
        return {"bytes": file.tell(), "crc32": crc32}


def _flush(path: Path) -> None:
    """Flush a file or a folder to disk, where the system allows that."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
