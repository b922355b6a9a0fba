"""A backbone, and the head that was stored with it."""

import logging
import os
import re
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils.quantization_config import Mxfp4Config

from ..adapters import import_peft, load_adapter
from .files import Files
from .head import UNFINISHED, StoredHead, is_head_key, read_head

logger = logging.getLogger("elbowroom.valuehead")

_WRAPPED = r"^(?:module\.|pretrained_model\.|_orig_mod\.)+"  # by DDP, by TRL's class, by the compiler
# For these, AutoModelForCausalLM would give the text model alone, or nothing.
_MULTIMODAL = {
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
}


def load(
    loader: Any, name: str | os.PathLike[str], arguments: tuple[Any, ...], options: dict[str, Any], is_trainable: bool
) -> tuple[Any, StoredHead | None]:
    files = _finished(name, options)
    if (adapter_config := files.find("adapter_config.json")) is None:
        model, head, unused = _load_whole(loader, files, arguments, options)
    else:
        peft = import_peft(f"{files.name} holds an adapter")
        stored = files.weights("adapter_model.safetensors", "adapter_model.bin")
        head = read_head(files, [stored, files.weights("model.safetensors", "pytorch_model.bin")])
        config = peft.PeftConfig.from_pretrained(str(adapter_config.parent))
        if not config.base_model_name_or_path:
            raise ValueError(f"{adapter_config} has no `base_model_name_or_path`, so its base cannot be loaded.")
        own = {key: each for key, each in options.items() if key not in ("revision", "subfolder")}
        own |= {"revision": config.revision} if config.revision else {}
        base, base_head, unused = _load_whole(loader, _finished(config.base_model_name_or_path, own), arguments, own)
        model = load_adapter(base, files, config, stored, is_trainable)
        head = head or base_head
    if head is None:
        logger.warning("No value head was found in %s, so a new one is made.", files.name)
    if unused:
        logger.warning("%s has tensors that the model does not use: %s.", files.name, ", ".join(unused[:8]))
    return model, head


def _finished(name: str | os.PathLike[str], options: dict[str, Any]) -> Files:
    files = Files(name, options)
    if os.path.isdir(name) and files.find(UNFINISHED):  # noqa: PTH112
        raise ValueError(f"A save to {files.name} was interrupted, so its files may not belong together. Save again.")
    return files


def _load_whole(
    loader: Any, files: Files, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, StoredHead | None, list[str]]:
    """With the checkpoint's keys that nothing uses."""
    names = ["model.safetensors", "pytorch_model.bin"][options.get("use_safetensors") is False :]
    weights = files.weights(*names, variant=options.get("variant"))
    head = read_head(files, [weights])
    keys = [key for key in (weights.places if weights else ()) if not is_head_key(key)]
    if weights and not keys:
        raise ValueError(f"{files.name} holds a value head, and neither a backbone nor an adapter_config.json.")
    if is_prefixed := any(re.match(_WRAPPED, key) for key in keys):
        options = options | {"key_mapping": {_WRAPPED: "", **options.get("key_mapping", {})}}
    # On a GPU, transformers 5.27 would fetch Hub kernels unasked, and fail to load where it cannot.
    options = {"use_kernels": "kernel_config" in options} | options | {"output_loading_info": True}
    stored = transformers.PreTrainedConfig.get_config_dict(files.name, **files.options)[0] if weights else {}
    named = stored.get("architectures") or []
    if (stored.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        # Its kernels come from the Hub, and have no backward.
        options = {"quantization_config": Mxfp4Config(dequantize=True)} | options
    given = options.get("config")
    is_text_only = isinstance(given, transformers.PreTrainedConfig) and given.get_text_config() is given
    if loader is transformers.AutoModelForCausalLM and "auto_map" not in stored and not is_text_only:
        loader = next((getattr(transformers, name) for name in named if name in _MULTIMODAL), loader)
    model, report = loader.from_pretrained(files.name, *arguments, **options)
    if keys and len(report["missing_keys"]) >= len(list(model.parameters())):
        raise ValueError(f"None of the tensors in {files.name}, such as {keys[0]}, fits {type(model).__name__}.")
    if is_prefixed:  # or saving would try to put the prefix back
        model._weight_conversions = [
            each for each in model._weight_conversions if "pretrained_model" not in str(each.source_patterns)
        ]
    unused = sorted(key for key in report["unexpected_keys"] if not is_head_key(key))
    _check_is_whole(model, files, sorted(report["missing_keys"]), unused, named)
    return model, head, unused


def _check_is_whole(model: Any, files: Files, missing: list[str], unused: list[str], named: list[str]) -> None:
    """A critic may start from a classifier, so the output head of another class than the checkpoint's may be new."""
    body = "" if type(model).__name__ in named else f"{model.base_model_prefix}."
    if lacking := [key for key in missing if key.startswith(body)]:
        raise ValueError(f"{files.name} lacks {len(lacking)} of the model's weights, such as {lacking[0]}.")
    if missing:
        logger.warning("%s lacks %s, so that starts anew, and the logits mean nothing.", files.name, missing[0])
    layers = tuple({name.rpartition(".")[0] + "." for name, _ in model.named_parameters(remove_duplicate=False)})
    if dropped := [key for key in unused if key.startswith(layers)]:
        raise ValueError(
            f"{files.name} has {dropped[0]}, which its layer would not apply. The checkpoint is quantized in a way "
            "that transformers does not read, or does not fit its config."
        )
