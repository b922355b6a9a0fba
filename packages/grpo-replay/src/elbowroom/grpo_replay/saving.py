"""Writing a model, so that an interrupted save never leaves half a file under a real name."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import peft

from .config import GRPOConfig
from .parallel.ranks import Ranks
from .parallel.sharding import gathered

logger = logging.getLogger(__name__)

_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def whole_state(model: Any, ranks: Ranks) -> dict[str, Any] | None:
    """What there is to save of a sharded model, on the first rank's host. Every rank must call it."""
    if not ranks.is_sharded:
        return None
    is_adapter = isinstance(model, peft.PeftModel)
    named = {
        name: each for name, each in model.state_dict(keep_vars=True).items() if each.requires_grad or not is_adapter
    }
    wholes = gathered({id(each): each for each in named.values()}, ranks.index == 0)  # so that ties hold
    return {name: wholes[id(each)] for name, each in named.items()}


def save_model(model: Any, tokenizer: Any, config: GRPOConfig, folder: Path, state: dict[str, Any] | None) -> None:
    """An adapter or a whole model, with its tokenizer and options. Other files in `folder` stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        model.save_pretrained(scratch, state_dict=state and dict(state))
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
