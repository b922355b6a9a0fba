"""The attributes and methods of TRL's trainer that training scripts use around `train()`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCard, ModelCardData

from ...config import GRPOConfig
from ...config.launcher import local_rank
from ...config.notices import notices
from ...distributed.ranks import Ranks
from ...errors import InputError
from ...model.architecture import adapter_names
from ..learner import Learner
from .accelerator import Process
from .hub import HubRepository
from .overrides import refuse_methods

logger = logging.getLogger(__name__)

_CARD_TEXT = "Trained with GRPO, as grpo_config.json describes."
_BLANK_CARD = b"# Model Card for Model ID"  # This is the title of the card that peft writes.
# TRL's trainer has its own copy of each of these options.
_OPTIONS = {
    name: name
    for name in (
        *("beta", "entropy_coef", "importance_sampling_level", "loss_type", "mask_truncated_completions", "use_vllm"),
        *("max_completion_length", "num_generations", "num_iterations", "temperature", "top_p", "top_k", "min_p"),
        *("epsilon_high", "scale_rewards", "top_entropy_quantile"),
    )
} | {"epsilon_low": "epsilon"}


class ScriptHelpers:
    """The parts of `GRPOTrainer` that exist so that scripts for TRL's trainer run unchanged."""

    args: GRPOConfig
    model: Any
    callback_handler: Any
    reward_funcs: list[Any]
    _rewards: list[Any]
    _ranks: Ranks
    _learner: Learner
    _hub: HubRepository | None = None

    def __getattr__(self, name: str) -> Any:
        if name in _OPTIONS:
            return getattr(self.args, _OPTIONS[name])
        if name == "model_wrapped":
            return self.model
        if name == "ref_model":
            return self._learner.reference and self._learner.reference.model
        if name == "hub_model_id":
            return self._hub and self._hub.name
        if name in ("is_fsdp_enabled", "is_deepspeed_enabled"):
            return name == "is_fsdp_enabled" and self._ranks.is_sharded
        if name == "reward_weights":  # A script may edit it in place, so it is kept until the options are next read.
            weights = self.args.reward_weights or [1.0] * len(self._rewards)
            return vars(self).setdefault(name, torch.tensor(weights, dtype=torch.float64))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_made = "callback_handler" in vars(self)
        if is_made and name in _OPTIONS:
            setattr(self.args, _OPTIONS[name], value)
            return
        if is_made and name in ("model", "ref_model") and value is not getattr(self, name):
            logger.warning("The trainer goes on with the `%s` that it was made with.", name)
        if is_made and callable(value) and not hasattr(self, name):
            refuse_methods(type(self), [name])
        super().__setattr__(name, value)

    @property
    def accelerator(self) -> Process:
        """A stand-in for accelerate's `Accelerator`, with the device, the ranks, `print` and `wait_for_everyone`."""
        return Process(self.model.device, self._ranks)

    def add_callback(self, callback: Any) -> None:
        """Add a callback.

        Args:
            callback: A `TrainerCallback`, or its class.
        """
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        """Remove a callback.

        Args:
            callback: A `TrainerCallback`, or a class, of which the first instance is removed.
        """
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove a callback, and return it, or None if the trainer has no such one.

        Args:
            callback: A `TrainerCallback`, or a class, of which the first instance is removed.
        """
        return self.callback_handler.pop_callback(callback)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model to `output_dir`, and upload that folder with a model card. Every rank must call it.

        Checkpoints, earlier runs and the files that quote the data, such as report.html, are not uploaded.

        Args:
            commit_message: The commit's title.
            blocking: Whether to wait for the upload.
            token: The access token. If None, `hub_token`.
            revision: The branch. If None, `hub_revision`.
            private: Whether a new repository is private. If None, `hub_private_repo`.
            **card: The arguments of `create_model_card`.

        Returns:
            On rank 0, the commit, or a future of it if not `blocking`. On other ranks, None.

        Raises:
            InputError: The repository could not be made.
        """
        self._save_model(self._output_dir)
        return self._upload(commit_message, blocking, token, revision, private, **card)

    def is_world_process_zero(self) -> bool:
        """Return whether this is rank 0 of the whole job."""
        return self._ranks.index == 0

    def is_local_process_zero(self) -> bool:
        """Return whether this is the first rank on its machine."""
        return local_rank() == 0

    def end(self) -> None:
        """Do nothing, as `train()` closes its trackers itself."""

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print metrics as a table.

        Args:
            split: The table's title, such as "train".
            metrics: Values by name.
        """
        width = max(map(len, metrics), default=0)
        lines = (f"  {name:{width}}  {metrics[name]}" for name in sorted(metrics))
        self.accelerator.print(f"{split} metrics:", *lines, sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write metrics to `<split>_results.json` in `output_dir`.

        Args:
            split: The start of the file's name, such as "train".
            metrics: JSON values by name.
            combined: Whether to add them to `all_results.json` too.
        """
        self._write(f"{split}_results.json", json.dumps(dict(metrics), indent=2, sort_keys=True))
        if combined and self.is_world_process_zero():
            path = self._output_dir / "all_results.json"
            earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
            self._write(path.name, json.dumps(earlier | dict(metrics), indent=2, sort_keys=True))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write a model card to README.md in `output_dir`.

        Args:
            model_name: The card's title. If None, the folder's name.
            dataset_name: The Hub name of the data set that the model was trained on.
            tags: Tags to add to "grpo" and "elbowroom".
        """
        base, tags = self.model.name_or_path, [tags] if isinstance(tags, str) else tags or []
        data = ModelCardData(
            base_model=None if Path(base).exists() else base,
            datasets=dataset_name,
            library_name="peft" if adapter_names(self.model) else "transformers",
            tags=sorted({"grpo", "elbowroom", *tags, *(getattr(self.model, "model_tags", None) or ())}),
        )
        card = ModelCard(f"---\n{data}\n---\n\n# {model_name or self._output_dir.resolve().name}\n\n{_CARD_TEXT}")
        self._write("README.md", str(card))

    def _save_model(self, folder: Path) -> None:
        raise NotImplementedError

    def _notify(self, event: str, **details: Any) -> None:
        raise NotImplementedError

    def _follow_attributes(self) -> None:
        """Apply what a script has done to `reward_weights`, and warn if it has changed `reward_funcs`."""
        if "reward_weights" in vars(self):
            weights = torch.as_tensor(vars(self).pop("reward_weights"), dtype=torch.float64).tolist()
            if len(weights) != len(self._rewards):
                raise InputError(f"{len(weights)} `reward_weights` were given for {len(self._rewards)} rewards.")
            self.args.reward_weights = weights
        if self.reward_funcs != self._rewards:
            self.reward_funcs = list(self._rewards)
            logger.warning("The trainer goes on with the `reward_funcs` that it was made with.")

    def _apply_script_options(self) -> None:
        """Set the log level, say what became of the options, and make the Hub repository before any work is done."""
        args = self.args
        if (args.log_level_replica != "warning") if local_rank() else (args.log_level != "passive"):
            transformers.logging.set_verbosity(args.get_process_log_level())
            logging.getLogger("elbowroom").setLevel(args.get_process_log_level())
        for notice in notices(args) if args.process_index == 0 else ():
            logger.warning(notice)
        if args.push_to_hub and args.process_index == 0:
            self._hub = HubRepository(args)

    def _upload(
        self,
        message: str | None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Upload `output_dir` as it is. A card that is there already is kept, unless `card` describes another."""
        if not self.is_world_process_zero():
            return None
        self._hub = self._hub or HubRepository(self.args, token, private)
        self._notify("on_push_begin")
        path = self._output_dir / "README.md"
        if card or not path.exists() or _BLANK_CARD in path.read_bytes():
            self.create_model_card(**{"model_name": self._hub.name.rpartition("/")[2]} | card)
        commit = self._hub.upload_run(message, token, revision)
        return commit.result() if blocking else commit

    def _upload_checkpoint(self, folder: Path) -> None:
        if self.args.push_to_hub and self._hub is not None and self._hub.is_due():
            self._notify("on_push_begin")
            self._hub.upload_checkpoint(folder)

    @property
    def _output_dir(self) -> Path:
        return Path(str(self.args.output_dir))

    def _write(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            self._output_dir.mkdir(parents=True, exist_ok=True)
            (self._output_dir / name).write_text(text + "\n", encoding="utf-8")
