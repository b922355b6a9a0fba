"""Replacing a folder's checkpoint, so that an interruption leaves the old one, or one that refuses to load."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import Files
from .head import HEAD_FILE, UNFINISHED, is_head_key

# What a loader might take in place of the new files.
_OF_A_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|value_head\.bin")
_OF_AN_ADAPTER = re.compile(r"adapter_model\.safetensors|value_head\.bin")


def superseded(old: list[str], new: list[str], where: object) -> list[str]:
    """Of the files that a place has, those that a save of `new` must remove."""
    is_adapter = any(Path(name).name == "adapter_config.json" for name in new)
    if "adapter_config.json" in old and not is_adapter:
        raise FileExistsError(f"{where} holds an adapter, which would be loaded instead. Save the model elsewhere.")
    if "config.json" in old and "adapter_config.json" in new:
        raise FileExistsError(f"{where} holds a whole model, with which the adapter would mix. Save it elsewhere.")
    pattern = _OF_AN_ADAPTER if is_adapter else _OF_A_MODEL
    return [name for name in old if pattern.fullmatch(name) and name not in new and any(map(pattern.fullmatch, new))]


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files then move into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        yield stage
        if new := files_in(stage):
            _put_in_place(stage, new, folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _put_in_place(stage: Path, new: list[str], folder: Path) -> None:
    new = [name for name in new if name != "README.md" or not (folder / name).exists()]  # peft writes a blank card
    stale = superseded([path.name for path in folder.iterdir()], new, folder)
    if "adapter_config.json" in new and (old := Files(folder, {}).weights("pytorch_model.bin")):
        stale += ["pytorch_model.bin"] * all(map(is_head_key, old.places))  # TRL's place for an adapter's head
    for name in new:
        with (stage / name).open("rb+") as file:
            os.fsync(file.fileno())
    markers = {(folder / name).with_name(UNFINISHED) for name in new if name.endswith(HEAD_FILE)}
    for marker in markers:
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    for name in sorted(new, key=lambda name: not name.endswith(HEAD_FILE)):  # first, for tools that know no marker
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).replace(folder / name)
    for path in [*(folder / name for name in stale), *markers]:
        path.unlink(missing_ok=True)
