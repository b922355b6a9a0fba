"""Writing a model, so that an interrupted save never leaves half a file under a real name."""

import copy
import json
import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from .config import GRPOConfig
from .model.architecture import active_adapter, adapter_names, unwrapped
from .model.base_edits import complete_adapter, edited_base_weights
from .model.overrides import overridden
from .model.quantization import optional_file
from .model.towers import tower_names
from .parallel.ranks import Ranks
from .parallel.sharding import gathered

logger = logging.getLogger(__name__)

_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def whole_state(model: Any, ranks: Ranks) -> dict[str, Any] | None:
    """What there is to save of a sharded model, on the first rank's host. Every rank must call it."""
    if not ranks.is_sharded:
        return None
    named = model.state_dict(keep_vars=True)
    if adapters := set(adapter_names(model)):
        edited = set(edited_base_weights(model))
        named = {name: each for name, each in named.items() if name in edited or adapters & set(name.split("."))}
    wholes = gathered({id(each): each for each in named.values()}, ranks.index == 0)  # so that ties hold
    return {name: wholes[id(each)] for name, each in named.items()}


def processor_files(model: Any, hub_options: Mapping[str, Any]) -> dict[str, bytes]:
    """A multimodal checkpoint's settings for images and audio, without which other tools refuse to load it."""
    if not tower_names(model) or not model.name_or_path:
        return {}
    try:
        paths = [optional_file(model.name_or_path, name, hub_options) for name in _PROCESSOR_FILES]
    except OSError as error:  # A model that came loaded may name a place that is gone.
        logger.warning("Saved models will have no processor. %s", error)
        return {}
    return {path.name: path.read_bytes() for path in paths if path is not None}


class ModelSaver:
    """Writes an adapter or a whole model, so that plain peft or transformers load what was trained.

    Args:
        model: The policy.
        preprocessors: Its tokenizer, and any processor that the user gave.
        files: More files to write, by name.
        stop_ids: The tokens that end a rollout.
        config: The run's options.
    """

    def __init__(
        self,
        model: Any,
        preprocessors: Collection[Any],
        files: Mapping[str, bytes],
        stop_ids: Collection[int],
        config: GRPOConfig,
    ) -> None:
        self._model, self._preprocessors, self._files = model, preprocessors, files
        self._stop_ids, self._config = stop_ids, config

    def save(self, folder: Path, state: dict[str, Any] | None) -> None:
        """`state` is from `whole_state`. Other files in `folder` stay."""
        model, is_adapter = self._model, bool(adapter_names(self._model))
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            self._write(Path(scratch), state)
            is_base_folder = Path(model.name_or_path or "/").resolve() == folder.resolve()
            if is_adapter and not is_base_folder and (folder / "config.json").exists():
                # transformers would put the adapter on that model, and not on its own base.
                _set_aside(folder, "model", (*_MODEL_WEIGHTS, "config.json", "generation_config.json"))
            written = set()
            for file in sorted(path for path in Path(scratch).rglob("*") if path.is_file()):
                target = folder / file.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                if target.name == "README.md" and target.exists():
                    continue  # peft's blank model card must not replace a written one
                written.add(file.replace(target))
        if not is_adapter:
            _retire_earlier_weights(folder, written)

    def _write(self, folder: Path, state: dict[str, Any] | None) -> None:
        model, base = self._model, unwrapped(self._model)
        # transformers refuses to save some published generation configs, so ours is written apart.
        with overridden("generation_config", [(base, GenerationConfig())]):
            model.save_pretrained(folder, state_dict=state and dict(state))
        self._generation_config().to_json_file(folder / "generation_config.json")
        if (adapter := active_adapter(model)) is not None:
            # peft puts an adapter with a name of its own in a subfolder, where loaders do not look.
            has_subfolder = (folder / adapter / "adapter_config.json").exists()
            complete_adapter(folder / adapter if has_subfolder else folder, model, state)
            if has_subfolder and not (folder / "adapter_config.json").exists():
                shutil.copytree(folder / adapter, folder, dirs_exist_ok=True)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
        for preprocessor in self._preprocessors:
            preprocessor.save_pretrained(folder)
        (folder / "grpo_config.json").write_text(json.dumps(self._config.to_dict(), indent=2) + "\n")

    def _generation_config(self) -> Any:
        config = copy.deepcopy(getattr(unwrapped(self._model), "generation_config", None) or GenerationConfig())
        stop_at(config, self._stop_ids)
        return config


def stop_at(generation_config: Any, stop_ids: Collection[int], is_adapted: bool = False) -> None:
    """Make `generate` stop at these tokens. The first stays first, as some tools read only that."""
    declared = generation_config.eos_token_id
    declared = declared if isinstance(declared, list) else [declared]
    if stop_ids and set(stop_ids) != set(declared):
        generation_config.eos_token_id = sorted(stop_ids, key=lambda token: (token not in declared[:1], token))
        generation_config._from_model_config = False
        if is_adapted:
            logger.warning(
                "Rollouts stop at a token that the base model does not stop at. A saved adapter has it in its "
                "generation_config.json, which peft does not read, so give `generate` eos_token_id=%s.",
                generation_config.eos_token_id,
            )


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
