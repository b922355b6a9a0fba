"""The small helpers of transformers' Trainer that training scripts call around `train()`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .config import GRPOConfig
from .parallel.ranks import Ranks
from .parallel.world import local_rank


class Process:
    """What scripts use of `trainer.accelerator`."""

    def __init__(self, device: Any, ranks: Ranks) -> None:
        self.device, self._ranks = device, ranks
        self.num_processes, self.process_index, self.local_process_index = ranks.count, ranks.index, local_rank()
        self.is_main_process, self.is_local_main_process = ranks.index == 0, local_rank() == 0

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        self._ranks.gather(None)

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return model


class ScriptHelpers:
    args: GRPOConfig
    model: Any
    _ranks: Ranks

    @property
    def accelerator(self) -> Process:
        return Process(self.model.device, self._ranks)

    def is_world_process_zero(self) -> bool:
        return self._ranks.index == 0

    def is_local_process_zero(self) -> bool:
        return local_rank() == 0

    def end(self) -> None:
        """`train()` closes its trackers itself, so nothing is left to end."""

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        width = max(map(len, metrics), default=0)
        lines = (f"  {name:{width}}  {metrics[name]}" for name in sorted(metrics))
        self.accelerator.print(f"{split} metrics:", *lines, sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `<split>_results.json`, and add to `all_results.json`."""
        self._write(f"{split}_results.json", json.dumps(dict(metrics), indent=2, sort_keys=True))
        if combined and self.is_world_process_zero():
            path = self._output_dir / "all_results.json"
            earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
            self._write(path.name, json.dumps(earlier | dict(metrics), indent=2, sort_keys=True))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write README.md, with the hub's front matter."""
        base = self.model.name_or_path
        facts = {
            "base_model": None if Path(base).exists() else base,
            "datasets": dataset_name,
            "tags": sorted({"grpo", "elbowroom", *([tags] if isinstance(tags, str) else tags or ())}),
        }
        front = "".join(f"{name}: {json.dumps(value)}\n" for name, value in facts.items() if value)
        title = model_name or self._output_dir.resolve().name
        self._write("README.md", f"---\n{front}---\n\n# {title}\n\nTrained with GRPO, as grpo_config.json describes.")

    @property
    def _output_dir(self) -> Path:
        return Path(str(self.args.output_dir))

    def _write(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            self._output_dir.mkdir(parents=True, exist_ok=True)
            (self._output_dir / name).write_text(text + "\n", encoding="utf-8")
