"""The small helpers of transformers' Trainer that training scripts call around `train()`, for one process."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .config import GRPOConfig


class SingleProcess:
    """What scripts use of `trainer.accelerator`."""

    is_main_process = is_local_main_process = True
    num_processes, process_index, local_process_index = 1, 0, 0
    print = staticmethod(print)

    def __init__(self, device: Any) -> None:
        self.device = device

    def wait_for_everyone(self) -> None:
        """There is no other process to wait for."""

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return model


class ScriptHelpers:
    args: GRPOConfig
    model: Any

    @property
    def accelerator(self) -> SingleProcess:
        return SingleProcess(self.model.device)

    def is_world_process_zero(self) -> bool:
        return True

    def is_local_process_zero(self) -> bool:
        return True

    def end(self) -> None:
        """`train()` closes its trackers itself, so nothing is left to end."""

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        width = max(map(len, metrics), default=0)
        print(f"{split} metrics:", *(f"  {name:{width}}  {metrics[name]}" for name in sorted(metrics)), sep="\n")

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `<split>_results.json`, and add to `all_results.json`."""
        self._write(f"{split}_results.json", json.dumps(dict(metrics), indent=2, sort_keys=True))
        if combined:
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
        self._output_dir.mkdir(parents=True, exist_ok=True)
        (self._output_dir / name).write_text(text + "\n", encoding="utf-8")
