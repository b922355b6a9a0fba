"""Writing models and checkpoints, so that an interrupted save never leaves half a file under a real name."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft

from .config import GRPOConfig

logger = logging.getLogger(__name__)

_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def save_model(model: Any, tokenizer: Any, config: GRPOConfig, folder: Path) -> None:
    """An adapter or a whole model, with its tokenizer and options. Other files in `folder` stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        Path(scratch, "grpo_config.json").write_text(json.dumps(config.to_dict(), indent=2) + "\n")
        written = set()
        for file in sorted(path for path in Path(scratch).rglob("*") if path.is_file()):
            target = folder / file.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            if target.name == "README.md" and target.exists():
                continue  # peft's blank model card must not replace a written one
            written.add(file.replace(target))
    if not isinstance(model, peft.PeftModel):
        _retire_earlier_weights(folder, written)
    elif Path(model.name_or_path or "/").resolve() != folder.resolve() and (folder / "config.json").exists():
        # transformers would put the adapter on that model, and not on its own base.
        _set_aside(folder, "model", (*_MODEL_WEIGHTS, "config.json", "generation_config.json"))


def _retire_earlier_weights(folder: Path, written: set[Path]) -> None:
    """transformers would load an earlier unsharded file before new shards, and an earlier adapter on top."""
    for pattern in _MODEL_WEIGHTS:
        for stale in set(folder.glob(pattern)) - written:
            stale.unlink()
    if (folder / "adapter_config.json").exists():
        _set_aside(folder, "adapter", ("adapter_*",))


def _set_aside(folder: Path, what: str, patterns: tuple[str, ...]) -> None:
    aside = unused_path(folder / f"earlier-{what}")
    aside.mkdir()
    for file in [file for pattern in patterns for file in folder.glob(pattern)]:
        file.replace(aside / file.name)
    logger.warning("%s held an earlier %s, which is now in %s.", folder, what, aside)


def unused_path(path: Path) -> Path:
    """`path`, or the first of `stem-2.suffix`, `stem-3.suffix` and so on that is free."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


class Checkpoints:
    """The `checkpoint-N` folders of one run. Those of other runs are never removed to meet the limit."""

    def __init__(self, output_dir: Path, limit: int | None) -> None:
        self._output_dir, self._limit = output_dir, limit
        self._written: list[Path] = []

    def save(self, model: Any, tokenizer: Any, config: GRPOConfig, state: Any) -> None:
        folder = self._output_dir / f"checkpoint-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=self._output_dir) as scratch:
            new = Path(scratch, "new")
            save_model(model, tokenizer, config, new)
            state.save_to_json(str(new / "trainer_state.json"))
            if folder.exists():
                folder.replace(Path(scratch, "old"))
            new.replace(folder)

        older = [path for path in self._written if path != folder]
        removable = [path for path in older if str(path) != state.best_model_checkpoint]
        surplus = removable[: max(len(older) + 1 - self._limit, 0)] if self._limit else []
        for path in surplus:
            shutil.rmtree(path, ignore_errors=True)
        self._written = [path for path in older if path not in surplus] + [folder]
