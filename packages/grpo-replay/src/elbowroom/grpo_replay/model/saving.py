"""Writing a model, so that an interrupted save never leaves half a file under a real name."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig

from ..data.cache import FileVersion, file_versions
from ..distributed.ranks import Ranks
from ..distributed.sharding import gathered
from ..files.output_dir import SAVING, backup_path, report_set_aside, scratch_folder
from .architecture import active_adapter, adapter_names, unwrapped
from .loading.base_edits import complete_adapter, edited_base_weights
from .loading.base_record import BASE_RECORD, write_base_record
from .overrides import overridden
from .private_api import mark_as_edited, optional_file
from .towers import tower_names

logger = logging.getLogger(__name__)

_MODEL_FILES = (
    *("config.json", "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", BASE_RECORD)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "added_tokens.json", "special_tokens_map.json"),
)


def unsharded_state(model: Any, ranks: Ranks) -> dict[str, Any] | None:
    """Gather what a sharded model saves to rank 0's host, or return None if it is not sharded. All ranks call it."""
    if not ranks.is_sharded:
        return None
    named = model.state_dict(keep_vars=True)
    if adapters := set(adapter_names(model)):
        edited = set(edited_base_weights(model))
        named = {name: named[name] for name in named if name in edited or adapters & set(name.split("."))}
    # Gathering by identity keeps tied weights tied.
    unsharded = gathered({id(weight): weight for weight in named.values()}, ranks.index == 0)
    return {name: unsharded[id(weight)] for name, weight in named.items()}


def processor_files(model: Any, hub_options: Mapping[str, Any]) -> dict[str, bytes]:
    """Read a multimodal checkpoint's image and audio settings, without which other tools refuse to load a save."""
    if not tower_names(model) or not model.name_or_path:
        return {}
    try:
        paths = [optional_file(model.name_or_path, name, hub_options) for name in _PROCESSOR_FILES]
    except OSError as error:  # A model that came loaded may name a place that is gone.
        logger.warning("Saved models will have no processor. %s", error)
        return {}
    return {path.name: path.read_bytes() for path in paths if path is not None}


class ModelSaver:
    """Writes an adapter or a full model, so that plain peft or transformers load what was trained.

    Args:
        model: The policy.
        preprocessors: Its tokenizer, and any processor that the user gave.
        files: More files to write, by name.
        stop_ids: The tokens that end a rollout.
        get_options: Returns the run's options, for grpo_config.json.
        saving: Returns the context to call a model's `save_pretrained` in.
    """

    def __init__(
        self,
        model: Any,
        preprocessors: Collection[Any],
        files: Mapping[str, bytes],
        stop_ids: Collection[int],
        get_options: Callable[[], dict[str, Any]],
        saving: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._model, self._preprocessors, self._files = model, preprocessors, files
        self._stop_ids, self._get_options, self._saving = stop_ids, get_options, saving
        self._written: set[FileVersion] = set()

    def save(self, folder: Path, state: dict[str, Any] | None) -> None:
        """Save into a folder that may have files. Earlier weights that this saver did not write are set aside.

        Other files stay. `state` has the weights of a sharded model, from `unsharded_state`.
        """
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder, SAVING) as scratch:
            try:
                self.write(scratch, state)
            except SafetensorError as error:
                raise OSError(f"The model could not be written to {folder}: {error}") from error
            names = sorted(path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
            if (folder / "README.md").exists():  # peft's blank model card must not replace a written one.
                names = [name for name in names if name != Path("README.md")]
            self._make_room(folder, names)
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                (scratch / name).replace(folder / name)
            self._written |= set(file_versions(folder / name for name in names))
        # transformers would load an unsharded file of an earlier save before these shards.
        for stale in set(self._conflicting(folder)) - {folder / name for name in names}:
            stale.unlink()

    def _is_base_folder(self, folder: Path) -> bool:
        return Path(self._model.name_or_path or "/").resolve() == folder.resolve()

    def _conflicting(self, folder: Path) -> list[Path]:
        """Return the files that a loader would take in place of a new save, or together with it."""
        keeps_model = self._is_base_folder(folder) and adapter_names(self._model)
        patterns = _ADAPTER_FILES if keeps_model else (*_ADAPTER_FILES, *_MODEL_FILES)
        return [path for pattern in patterns for path in folder.glob(pattern)]

    def _make_room(self, folder: Path, names: list[Path]) -> None:
        """Move earlier weights to a folder that loads as this one did, with a copy of each file that is replaced."""
        replaced = [folder / name for name in names if (folder / name).exists()]
        moved = {*self._conflicting(folder), *(path for path in replaced if path.suffix == ".safetensors")}
        if set(file_versions(moved)) <= self._written:
            return
        if not self._is_base_folder(folder):  # A file that the new save lacks would be loaded with it.
            moved |= {path for name in (*_TOKENIZER_FILES, *_PROCESSOR_FILES) for path in folder.glob(name)}
        what = "model" if folder / "config.json" in moved else "adapter"
        aside = backup_path(folder, what)
        for path in sorted({*replaced, *moved}, key=moved.__contains__):
            (target := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            (shutil.move if path in moved else shutil.copy2)(path, target)
        report_set_aside(what, aside)

    def write(self, folder: Path, state: dict[str, Any] | None) -> None:
        """Write the model, its tokenizer and the run's options into an empty folder."""
        model, base = self._model, unwrapped(self._model)
        # transformers refuses to save some published generation configs, so ours is written apart.
        with overridden("generation_config", [(base, GenerationConfig())]), self._saving(model):
            model.save_pretrained(folder, state_dict=state and dict(state))
        generation_config = copy.deepcopy(getattr(base, "generation_config", None) or GenerationConfig())
        stop_at(generation_config, self._stop_ids)
        generation_config.to_json_file(folder / "generation_config.json")
        if (adapter := active_adapter(model)) is not None:
            # peft puts an adapter with a name of its own in a subfolder, where loaders do not look.
            has_subfolder = (folder / adapter / "adapter_config.json").exists()
            complete_adapter(folder / adapter if has_subfolder else folder, model, state)
            if has_subfolder and not (folder / "adapter_config.json").exists():
                shutil.copytree(folder / adapter, folder, dirs_exist_ok=True)
            write_base_record(folder, base)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
        for preprocessor in self._preprocessors:
            preprocessor.save_pretrained(folder)
        (folder / "grpo_config.json").write_text(json.dumps(self._get_options(), indent=2) + "\n")


def stop_at(generation_config: Any, stop_ids: Collection[int], is_adapted: bool = False) -> None:
    """Make `generate` stop at these tokens. The first stays first, as some tools read only that."""
    declared = generation_config.eos_token_id
    declared = declared if isinstance(declared, list) else [declared]
    if stop_ids and set(stop_ids) != set(declared):
        generation_config.eos_token_id = sorted(stop_ids, key=lambda token: (token not in declared[:1], token))
        mark_as_edited(generation_config)
        if is_adapted:
            logger.warning(
                "Rollouts stop at a token that the base model does not stop at. A saved adapter has it in its "
                "generation_config.json, which peft does not read, so give `generate` eos_token_id=%s.",
                generation_config.eos_token_id,
            )
