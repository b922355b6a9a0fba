"""Uploading a run to the Hugging Face Hub."""

import logging
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from ...checkpoint.folders import ONLY_FOR_RESUMING
from ...config import GRPOConfig
from ...errors import InputError
from ...files.output_dir import SAVING, scratch_folder
from ...report.files import WITH_DATA

logger = logging.getLogger(__name__)

# Other runs' results stay on this machine, and so do the files that quote the data set.
_NOT_UPLOADED = ("_*", ".*", "checkpoint-*", "earlier-*", "interrupted/*", "vllm-adapters/*", *WITH_DATA)


class HubRepository:
    """A run's repository, which is made if it is not there. Uploads go one after another, on a thread.

    Attributes:
        name: Its name, with the owner's.
    """

    def __init__(self, args: GRPOConfig, token: str | None = None, private: bool | None = None) -> None:
        self._args, self._api = args, HfApi(token=token or args.hub_token)
        self._thread, self._uploads = ThreadPoolExecutor(1, "hub-upload"), list[Future[Any]]()
        name = args.hub_model_id or Path(str(args.output_dir)).absolute().name
        try:
            private = args.hub_private_repo if private is None else private
            self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            if args.hub_revision not in (None, "main"):
                self._api.create_branch(self.name, branch=str(args.hub_revision), exist_ok=True)
        except Exception as error:  # The errors of the Hub and of its HTTP client have no common base class.
            advice = "Log in with `hf auth login`, give `hub_token`, or turn `push_to_hub` off."
            raise InputError(f"The Hub repository {name} could not be made: {error}\n{advice}") from error

    def upload_run(self, message: str | None, token: str | None, revision: str | None) -> Future[Any]:
        """Queue an upload of `output_dir`, and return a future of its commit."""
        options: dict[str, Any] = {"token": token, "revision": revision, "ignore_patterns": list(_NOT_UPLOADED)}
        return self._thread.submit(self._upload, Path(str(self._args.output_dir)), message, **options)

    def is_due(self) -> bool:
        """Tell whether a new checkpoint is to be uploaded, by `hub_strategy` and by what is still under way."""
        args, self._uploads = self._args, [upload for upload in self._uploads if not upload.done()]
        skips_none = args.hub_always_push or args.hub_strategy == "all_checkpoints"
        return args.hub_strategy != "end" and (skips_none or not self._uploads)

    def upload_checkpoint(self, checkpoint: Path) -> None:
        """Queue a checkpoint's upload. A failure is only logged, as the run can go on without it."""
        with ExitStack() as stack:
            # `save_total_limit` may delete the checkpoint before it is uploaded.
            files = stack.enter_context(scratch_folder(checkpoint.parent, SAVING))
            shutil.copytree(checkpoint, files, copy_function=_link_or_copy, dirs_exist_ok=True)
            self._uploads.append(self._thread.submit(self._upload_files, files, checkpoint.name, stack.pop_all()))

    def wait(self) -> None:
        wait(self._uploads)

    def _upload_files(self, files: Path, name: str, cleanup: ExitStack) -> None:
        place = {"checkpoint": "last-checkpoint", "all_checkpoints": name}.get(self._args.hub_strategy)
        try:
            with cleanup:
                ignored = [*ONLY_FOR_RESUMING, "pictures/*", "README.md"]  # peft's blank card must replace none.
                self._upload(files, f"Training in progress, {name}", ignore_patterns=ignored)
                if place is not None:
                    self._upload(files, f"Training in progress, all of {name}", path_in_repo=place)
        except Exception as error:
            logger.warning("%s could not be uploaded to %s: %s", name, self.name, error)

    def _upload(self, folder: Path, message: str | None, revision: str | None = None, **options: Any) -> Any:
        revision = revision or self._args.hub_revision
        return self._api.upload_folder(
            repo_id=self.name, folder_path=folder, commit_message=message, revision=revision, **options
        )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Mounted cloud drives have no hard links.
        shutil.copy2(source, target)
