"""Uploading a saved folder."""

from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .saving import files_in, superseded


def upload(
    folder: Path, repo_id: str, token: str | bool | None, private: bool | None, revision: str | None, **commit: Any
) -> Any:
    """In one commit, so that the hub never has the backbone without its head."""
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr/") and not hub.revision_exists(repo_id, revision):
        hub.create_branch(repo_id, branch=revision, exist_ok=True)
    old = hub.list_repo_files(repo_id, revision=revision)
    new = [name for name in files_in(folder) if name != "README.md" or name not in old]  # peft writes a blank card
    operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in new]
    operations += [CommitOperationDelete(name) for name in superseded(old, new, repo_id)]
    return hub.create_commit(repo_id, operations, revision=revision, **commit)
