"""The small helpers of transformers' Trainer that training scripts call around `train()`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..config import GRPOConfig
from ..config.launcher import local_rank
from ..distributed.ranks import Ranks

_CARD_TEXT = "Trained with GRPO, as grpo_config.json describes."


class Process:
    """The part of accelerate's `Accelerator` that scripts use through `trainer.accelerator`."""

    def __init__(self, device: Any, ranks: Ranks) -> None:
        self.device, self._ranks = device, ranks
        self.num_processes, self.process_index, self.local_process_index = ranks.count, ranks.index, local_rank()
        self.is_main_process, self.is_local_main_process = ranks.index == 0, local_rank() == 0

    def print(self, *values: Any, **options: Any) -> None:
        """Call `print` with these arguments, on each machine's main process only."""
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        """Wait until every rank has got here."""
        self._ranks.gather(None)

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        """Return `model` itself, as the trainer never wraps it."""
        return model


class ScriptHelpers:
    """The methods of `GRPOTrainer` that exist so that scripts for TRL's trainer run unchanged."""

    args: GRPOConfig
    model: Any
    _ranks: Ranks

    @property
    def accelerator(self) -> Process:
        """A stand-in for accelerate's `Accelerator`, with the device, the ranks, `print` and `wait_for_everyone`."""
        return Process(self.model.device, self._ranks)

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
            tags=sorted({"grpo", "elbowroom", *tags}),
        )
        card = ModelCard(f"---\n{data}\n---\n\n# {model_name or self._output_dir.resolve().name}\n\n{_CARD_TEXT}")
        self._write("README.md", str(card))

    @property
    def _output_dir(self) -> Path:
        return Path(str(self.args.output_dir))

    def _write(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            self._output_dir.mkdir(parents=True, exist_ok=True)
            (self._output_dir / name).write_text(text + "\n", encoding="utf-8")
