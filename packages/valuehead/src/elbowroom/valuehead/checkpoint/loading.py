"""A backbone, and the head that was stored with it."""

import logging
import os
import re
from typing import Any

from ..adapters import import_peft
from .files import Files
from .head import UNFINISHED, StoredHead, is_head_key, read_head

logger = logging.getLogger("elbowroom.valuehead")

_WRAPPED = r"^(?:module\.|pretrained_model\.|_orig_mod\.)+"  # by DDP, by TRL's class, by the compiler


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
        model = peft.PeftModel.from_pretrained(base, files.name, is_trainable=is_trainable, **files.options).eval()
        head = head or base_head
    if head is None:
        others = f" It has tensors that the model does not use: {', '.join(unused[:8])}." if unused else ""
        logger.warning("No value head was found in %s, so a new one is made.%s", files.name, others)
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
    model, report = loader.from_pretrained(files.name, *arguments, **options)
    if keys and len(report["missing_keys"]) >= len(list(model.parameters())):
        raise ValueError(f"None of the tensors in {files.name}, such as {keys[0]}, fits {type(model).__name__}.")
    if is_prefixed:  # or saving would try to put the prefix back
        model._weight_conversions = [
            each for each in model._weight_conversions if "pretrained_model" not in str(each.source_patterns)
        ]
    return model, head, sorted(report["unexpected_keys"])
