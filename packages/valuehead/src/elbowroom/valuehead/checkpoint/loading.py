"""Load a backbone, with its adapter if it has one, and the value head that was stored with it."""

import logging
import os
import re
from typing import Any

import transformers
from transformers.utils.quantization_config import Mxfp4Config

from ..adapters import import_peft
from ..private_api import COMPILED_PREFIX, MULTIMODAL_CLASSES, forget_key_mapping
from .adapters import ADAPTER_FILES, load_adapter
from .files import CheckpointFiles
from .head import UNFINISHED, StoredHead, is_head_key, read_head

logger = logging.getLogger("elbowroom.valuehead")

_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
# DDP, TRL's wrapper and `torch.compile` put these prefixes on keys.
_WRAPPER_PREFIXES = rf"^(?:module\.|pretrained_model\.|{re.escape(COMPILED_PREFIX)})+"


def load_checkpoint(
    loader: Any, name: str | os.PathLike[str], args: tuple[Any, ...], options: dict[str, Any], is_trainable: bool
) -> tuple[Any, StoredHead | None]:
    """Load a full model or an adapter with its base, through the transformers class `loader`, and read its head."""
    files = _open_checkpoint(name, options)
    if (adapter_config := files.find("adapter_config.json")) is None:
        model, head, unused = _load_full_model(loader, files, args, options)
    else:
        peft = import_peft(f"{files.name} holds an adapter")
        stored = files.weights(*ADAPTER_FILES)
        head = read_head(files, [stored, files.weights(*_MODEL_FILES)])
        config = peft.PeftConfig.from_pretrained(str(adapter_config.parent))
        if not (base_name := config.base_model_name_or_path):
            raise ValueError(f"{adapter_config} has no `base_model_name_or_path`, so its base cannot be loaded.")
        # The caller's revision and subfolder locate the adapter, not its base.
        options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        if config.revision:
            options["revision"] = config.revision
        base, base_head, unused = _load_full_model(loader, _open_checkpoint(base_name, options), args, options)
        model = load_adapter(base, files, config, stored, is_trainable)
        head = head or base_head
    if head is None:
        logger.warning("No value head was found in %s, so a new one is initialized.", files.name)
    if unused:
        logger.warning("%s has tensors that the model does not use: %s.", files.name, ", ".join(unused[:8]))
    return model, head


def _open_checkpoint(name: str | os.PathLike[str], options: dict[str, Any]) -> CheckpointFiles:
    files = CheckpointFiles(name, options)
    if os.path.isdir(name) and files.find(UNFINISHED):  # noqa: PTH112
        raise ValueError(f"A save to {files.name} was interrupted, so its files may not belong together. Save again.")
    return files


def _load_full_model(
    loader: Any, files: CheckpointFiles, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, StoredHead | None, list[str]]:
    """Load a checkpoint that is not an adapter. Return the model, its stored head, and the keys that went unused."""
    names = ("pytorch_model.bin",) if options.get("use_safetensors") is False else _MODEL_FILES
    weights = files.weights(*names, variant=options.get("variant"))
    head = read_head(files, [weights])
    keys = [key for key in weights.weight_map if not is_head_key(key)] if weights else []
    if weights and not keys:
        raise ValueError(f"{files.name} holds a value head, but neither a backbone nor an adapter_config.json.")
    if is_prefixed := any(re.match(_WRAPPER_PREFIXES, key) for key in keys):
        options = options | {"key_mapping": {_WRAPPER_PREFIXES: "", **options.get("key_mapping", {})}}
    # On a GPU, transformers 5.27 would download Hub kernels by default, and fail to load the model if it cannot.
    options = {"use_kernels": "kernel_config" in options} | options | {"output_loading_info": True}
    stored_config = transformers.PreTrainedConfig.get_config_dict(files.name, **files.options)[0] if weights else {}
    architectures = stored_config.get("architectures") or []
    if (stored_config.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        # The MXFP4 kernels come from the Hub, and have no backward.
        options = {"quantization_config": Mxfp4Config(dequantize=True)} | options
    config = options.get("config")
    is_text_only = isinstance(config, transformers.PreTrainedConfig) and config.get_text_config() is config
    if loader is transformers.AutoModelForCausalLM and "auto_map" not in stored_config and not is_text_only:
        # For a multimodal checkpoint, the auto class would load only the text model, or fail.
        loader = next((getattr(transformers, name) for name in architectures if name in MULTIMODAL_CLASSES), loader)
    model, report = loader.from_pretrained(files.name, *args, **options)
    if keys and len(report["missing_keys"]) >= len(list(model.parameters())):
        raise ValueError(f"None of the tensors in {files.name}, such as {keys[0]}, fits {type(model).__name__}.")
    if is_prefixed:  # Otherwise saving would try to put the prefix back.
        forget_key_mapping(model, "pretrained_model")
    unused = sorted(key for key in report["unexpected_keys"] if not is_head_key(key))
    _check_keys(model, files.name, sorted(report["missing_keys"]), unused, architectures)
    return model, head, unused


def _check_keys(model: Any, source: str, missing: list[str], unused: list[str], architectures: list[str]) -> None:
    """Raise ValueError if a weight is missing, or if a layer ignores one of its stored tensors, such as a scale.

    A critic may start from a classifier. So the output head may be missing if the checkpoint is of another class.
    """
    required_prefix = "" if type(model).__name__ in architectures else f"{model.base_model_prefix}."
    if required := [key for key in missing if key.startswith(required_prefix)]:
        raise ValueError(f"{source} lacks {len(required)} of the model's weights, such as {required[0]}.")
    if missing:
        logger.warning("%s lacks %s, so it is newly initialized and the logits are meaningless.", source, missing[0])
    layers = tuple({name.rpartition(".")[0] + "." for name, _ in model.named_parameters(remove_duplicate=False)})
    if dropped := [key for key in unused if key.startswith(layers)]:
        raise ValueError(
            f"{source} has {dropped[0]}, which its layer would not apply. The checkpoint is quantized in a way "
            "that transformers does not read, or does not fit its config."
        )
