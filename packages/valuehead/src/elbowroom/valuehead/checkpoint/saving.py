"""Replace the checkpoint in a folder or on the Hub, without ever leaving a mix of old and new files that loads."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .files import CheckpointFiles
from .head import HEAD_FILE, UNFINISHED, is_head_key

# A loader might read old files with these names instead of the new ones.
_MODEL_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|value_head\.bin")
_ADAPTER_WEIGHTS = re.compile(r"adapter_model\.safetensors|value_head\.bin")


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to save into, and then move its files into `folder`.

    An interruption leaves either the old checkpoint, or a marker file that stops the folder from loading.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        yield staging
        if any(path.is_file() for path in staging.rglob("*")):
            _move_into_place(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def upload(
    folder: Path, repo_id: str, token: str | bool | None, private: bool | None, revision: str | None, **commit: Any
) -> Any:
    """Upload a saved folder in one commit, so that the Hub never has the backbone without its head."""
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr/") and not hub.revision_exists(repo_id, revision):
        hub.create_branch(repo_id, branch=revision, exist_ok=True)
    new, stale = _plan_replacement(folder, hub.list_repo_files(repo_id, revision=revision), repo_id)
    operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in new]
    operations += map(CommitOperationDelete, stale)
    return hub.create_commit(repo_id, operations, revision=revision, **commit)


def _plan_replacement(source: Path, old: list[str], destination: object) -> tuple[list[str], list[str]]:
    """Return the files of `source` to write to a destination that has the files `old`, and the old files to delete."""
    new = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    new = [name for name in new if name != "README.md" or name not in old]  # peft writes a blank model card.
    is_adapter = any(Path(name).name == "adapter_config.json" for name in new)
    if "adapter_config.json" in old and not is_adapter:
        raise FileExistsError(f"{destination} holds an adapter, which would be loaded instead. Save elsewhere.")
    if "config.json" in old and "adapter_config.json" in new:
        raise FileExistsError(f"{destination} holds a full model, which this adapter would mix with. Save elsewhere.")
    is_weights = (_ADAPTER_WEIGHTS if is_adapter else _MODEL_WEIGHTS).fullmatch
    return new, [name for name in old if is_weights(name) and name not in new and any(map(is_weights, new))]


def _move_into_place(staging: Path, folder: Path) -> None:
    """Move the staged files into `folder` and delete the stale ones, while a marker shows that this is under way."""
    new, stale = _plan_replacement(staging, [path.name for path in folder.iterdir()], folder)
    # TRL stores the head of an adapter in this file.
    trl_file = CheckpointFiles(folder, {}).weights("pytorch_model.bin") if "adapter_config.json" in new else None
    if trl_file and all(map(is_head_key, trl_file.weight_map)):
        stale.append("pytorch_model.bin")
    for name in new:
        with (staging / name).open("rb+") as file:
            os.fsync(file.fileno())
    markers = {(folder / name).with_name(UNFINISHED) for name in new if name.endswith(HEAD_FILE)}
    for marker in markers:
        marker.parent.mkdir(exist_ok=True)
        marker.touch()
    # The head moves first, for the sake of tools that do not know the marker.
    for name in sorted(new, key=lambda name: not name.endswith(HEAD_FILE)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    for path in [*(folder / name for name in stale), *markers]:
        path.unlink(missing_ok=True)
