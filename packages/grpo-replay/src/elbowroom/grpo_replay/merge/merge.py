"""`merge_adapter`: from an adapter and its base to the folder of a plain transformers model."""

import json
import logging
import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from huggingface_hub import snapshot_download

from ..config.settings import LoadingSettings
from ..config.sizes import size_text
from ..errors import InputError
from ..files.output_dir import SAVING, scratch_folder
from ..memory.siblings import import_sibling
from ..model.hardware import Hardware
from ..model.loading.base_record import BASE_RECORD, TrainedOn, read_base_record
from ..model.loading.quantization import is_skipped, quantization_dict, quantized_sizes
from ..model.loading.spec import ModelSpec, resolve_model
from .adapter import MergedWeights
from .base_weights import BaseWeights, rounded_by_bitsandbytes, rounded_to_fp8
from .stored_names import StoredNames
from .tensor_files import INDEX, SINGLE, shard_names, write_shards

logger = logging.getLogger(__name__)

_MUCH_LOST = 0.1
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_TOKENIZER_FILES = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "tekken.json", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.*", "additional_chat_templates/*"),
)
_FROM_ADAPTER = (*_TOKENIZER_FILES, "generation_config.json", "*processor_config.json")
_FROM_BASE = (*_FROM_ADAPTER, "*.py", "LICENSE*", "NOTICE*")


def merge_adapter(
    adapter: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    quantization_config: Any = None,
    original_weights: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Merge an adapter into its base model, and write an unquantized transformers folder with the tokenizer.

    It runs on the CPU, and holds one tensor or a block of rows at a time. An adapter from an FP8 or a QLoRA run is
    merged into the base as it was rounded in that run, so the result has the logits that were trained.

    Example:
        merge_adapter("out", "merged")

    Args:
        adapter: The folder or the Hub name of a peft adapter.
        output_dir: The folder to write. It must be new or empty, and gets its files only once all are complete.
        base: The base model's folder or Hub name. If None, the one that the adapter names.
        dtype: "bfloat16", "float16" or "float32". If None, the base checkpoint's.
        quantization_config: The `BitsAndBytesConfig` of the run, for an adapter that has no record of it.
        original_weights: Merge into the base as it is stored, even if the run had quantized it.
        trust_remote_code: Let the base model's repository run its own code.

    Raises:
        InputError: The adapter or the base cannot be read, they do not fit each other, the adapter is of a kind that
            cannot be merged, `output_dir` has files, or the disk has no room.
    """
    target, wanted = Path(output_dir).expanduser().resolve(), _DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and wanted is None:
        raise InputError(f"`dtype` must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{output_dir} is not an empty folder. Give a new one.")
    source = _folder(adapter, None, ["adapter_*", BASE_RECORD, "grpo_config.json", *_FROM_ADAPTER])
    config = _adapter_config(source)
    if not (base := base or config.base_model_name_or_path):
        raise InputError(f"The adapter in {adapter} names no base model. Give `base`.")
    revision = config.revision if base == config.base_model_name_or_path else None
    spec, folder = _resolve_base(base, revision, trust_remote_code)

    weights = BaseWeights(folder, spec.stored_quantization, spec.config.dtype or torch.bfloat16)
    if not (original_weights or spec.stored_quantization):
        given = TrainedOn(quantization_dict(quantization_config))
        _round_as_trained(weights, spec, given if given.quantization else read_base_record(str(source), {}))
    merged = MergedWeights(spec, str(source), config, weights)
    stored_dtype = _cast(weights, wanted)

    target.parent.mkdir(parents=True, exist_ok=True)
    size, free = sum(layout.nbytes for layout in weights.layouts.values()), shutil.disk_usage(target.parent).free
    if size > free:
        raise InputError(f"The merged model takes {size_text(size)}, and the disk has {size_text(free)} free.")
    with scratch_folder(target.parent, SAVING) as scratch:
        write_shards(scratch, weights.layouts, merged.pieces())
        _copy_files(folder, _FROM_BASE, scratch)
        _copy_files(source, _FROM_ADAPTER, scratch)
        _write_config(folder, scratch, merged, wanted or stored_dtype)
        scratch.replace(target)
    if merged.lost_share > _MUCH_LOST:
        message = "Rounding to %s has undone %.0f%% of the adapter's change. To keep it, merge with the dtype float32."
        logger.warning(message, str(wanted or stored_dtype).removeprefix("torch."), 100 * merged.lost_share)


def _folder(name: str | os.PathLike[str], revision: str | None, patterns: list[str]) -> Path:
    """Return a folder as it is, or download those files of a Hub repository."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.is_absolute() or os.fspath(name).startswith(".") or len(path.parts) > 2:
        raise InputError(f"There is no folder {name}.")
    try:
        return Path(snapshot_download(os.fspath(name), revision=revision, allow_patterns=patterns))
    except Exception as error:  # The errors of the Hub and of its HTTP client have no common base class.
        raise InputError(f"{name} is not a folder, and could not be fetched from the Hub: {error}") from error


def _adapter_config(folder: Path) -> Any:
    if not (folder / "adapter_config.json").exists():
        advice = " It is a whole model already." if (folder / "config.json").exists() else ""
        raise InputError(f"{folder} has no adapter_config.json.{advice}")
    if not any(folder.glob("adapter_model.*")):
        raise InputError(f"{folder} has no adapter_model.safetensors.")
    try:
        return peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{folder / 'adapter_config.json'} is damaged: {error!r}") from None


def _resolve_base(name: str | os.PathLike[str], revision: str | None, trust: bool) -> tuple[ModelSpec, Path]:
    try:
        folder = _folder(name, revision, [*_FROM_BASE, "config.json", "hf_quant_config.json", SINGLE, INDEX])
    except InputError as error:
        raise InputError(f"The base model was not found. Say where it is with --base, or `base`. {error}") from error
    if not (folder / "config.json").exists():
        raise InputError(f"The base model, {name}, has no config.json.")
    _folder(name, revision, shard_names(folder))
    settings = LoadingSettings(None, trust, False, False, None, None, None, False)
    spec = resolve_model(folder, settings, Hardware(torch.device("cpu"), None), None, None)
    assert isinstance(spec, ModelSpec)
    return spec, folder


def _round_as_trained(weights: BaseWeights, spec: ModelSpec, trained_on: TrainedOn) -> None:
    """Have the weights that the run quantized read back with the values that they had then."""
    model, settings, roundings = spec.meta_model().requires_grad_(False), trained_on.quantization, {}
    if settings.get("quant_method") == "fp8":
        import_sibling("fp8_kernels", needed_by := "An adapter that was trained with `fp8`")
        slots = import_sibling("fp8_kernels.model.selection", needed_by).select_slots(model, ())
        skipped, block = settings.get("modules_to_not_convert") or [], tuple(settings["weight_block_size"])
        names = [name for name in slots if not is_skipped(name.rpartition(".")[0], skipped)]
        roundings = dict.fromkeys(names, partial(rounded_to_fp8, block=block))
    elif settings.get("quant_method") == "bitsandbytes":
        quantized = quantized_sizes(model, settings)
        for name in (name for name, weight in model.named_parameters() if id(weight) in quantized):
            is_conv = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            roundings[name] = partial(
                rounded_by_bitsandbytes, settings=settings, dtype=trained_on.dtype, transposes=is_conv
            )
    stored = StoredNames(model, weights.layouts)
    for name, rounding in roundings.items():
        for part in stored.required(name):
            weights.round_with(part, rounding)


def _cast(weights: BaseWeights, wanted: torch.dtype | None) -> torch.dtype:
    """Set the dtypes to write, and return the checkpoint's usual one. A tensor in float32 beside that stays so."""
    sizes = Counter[torch.dtype]()
    for layout in weights.layouts.values():
        sizes[layout.dtype] += layout.nbytes // layout.dtype.itemsize
    ((usual, _),) = sizes.most_common(1)
    for name, layout in weights.layouts.items():
        if wanted and layout.dtype.is_floating_point and (layout.dtype == usual or layout.dtype != torch.float32):
            weights.layouts[name] = layout._replace(dtype=wanted)
    return usual


def _copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        (target := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _write_config(base: Path, folder: Path, merged: MergedWeights, dtype: torch.dtype) -> None:
    """Write the base's own config.json with the few changes, so that whatever reads the base reads this too."""
    config, name = json.loads((base / "config.json").read_bytes()), str(dtype).removeprefix("torch.")
    text_config = config.get("text_config") or config
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: name for key in ("dtype", "torch_dtype") if key in part})
    for part in (config, text_config):
        part.pop("quantization_config", None)
        part.update({"tie_word_embeddings": False} if merged.is_untied else {})
    if merged.vocabulary_size is not None:
        text_config["vocab_size"] = merged.vocabulary_size
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
