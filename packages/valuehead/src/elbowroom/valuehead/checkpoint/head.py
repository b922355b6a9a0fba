"""Write the value head to its own file, and find a head wherever another library has stored it."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..head import HEAD_OPTIONS
from .files import CheckpointFiles, StoredWeights, read_metadata

HEAD_FILE = "value_head.safetensors"
UNFINISHED = "value_head.unfinished"  # This marker exists while a save moves its files into place.
_FORMAT_VERSION = 1
_METADATA_KEY = "elbowroom.valuehead"
_HEAD_KEY = re.compile(r"(?:module\.|pretrained_model\.|base_model\.model\.)*(v_head\.summary\.(?:weight|bias))")
_LOOKS_LIKE_A_HEAD = re.compile(r"(?:^|\.)(?:v|value)_?head", re.IGNORECASE)


class StoredHead(NamedTuple):
    """A value head from a checkpoint: its tensors by their names in the wrapper, its options, and its file."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]
    file: str


def is_head_key(key: str) -> bool:
    """Return whether a checkpoint key is the value head's weight or bias."""
    return bool(_HEAD_KEY.fullmatch(key))


def write_head(folder: Path, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
    """Write the head's file into `folder`, with the head's options in its metadata."""
    entry = json.dumps({"version": _FORMAT_VERSION, "options": dict(options)})
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(copies, folder / HEAD_FILE, {"format": "pt", _METADATA_KEY: entry})


def read_head(files: CheckpointFiles, other_weights: Iterable[StoredWeights | None]) -> StoredHead | None:
    """Read the value head from its own file or from `other_weights`. Raise ValueError if two heads differ."""
    heads = []
    for name in (HEAD_FILE, "value_head.bin"):
        if (path := files.find(name)) and (stored := files.weights(name)):
            if (entry := read_metadata(path).get(_METADATA_KEY)) is not None:
                # A file that this package wrote may hold the modules of a subclass too.
                tensors = {key: stored.tensor(key) for key in stored.weight_map}
                heads.append(StoredHead(tensors, _parse_options(entry, path), str(path)))
            else:
                heads.append(_read_foreign_head(stored, stored.weight_map, str(path)))
            break
    for weights in filter(None, other_weights):
        if keys := [key for key in weights.weight_map if _LOOKS_LIKE_A_HEAD.search(key)]:
            heads.append(_read_foreign_head(weights, keys, f"{files.name}/{weights.weight_map[keys[0]]}"))
    for other in heads[1:]:
        for key, tensor in other.tensors.items():
            if key not in heads[0].tensors or not torch.equal(tensor.float(), heads[0].tensors[key].float()):
                raise ValueError(f"{heads[0].file} and {other.file} hold different value heads. Remove the stale one.")
    return heads[0] if heads else None


def _read_foreign_head(weights: StoredWeights, keys: Iterable[str], file: str) -> StoredHead:
    """Read a head that another library wrote. `keys` must be exactly its weight and its bias."""
    tensors = {}
    for key in keys:
        if not (match := _HEAD_KEY.fullmatch(f"v_head.{key}" if key.startswith("summary.") else key)):
            raise ValueError(f"{file} has {key}, but a value head has only v_head.summary.weight and .bias.")
        tensors[match[1]] = weights.tensor(key)
    if missing := sorted({"v_head.summary.weight", "v_head.summary.bias"} - tensors.keys()):
        raise ValueError(f"{file} lacks {missing[0]}.")
    return StoredHead(tensors, {}, file)


def _parse_options(text: str, path: Path) -> dict[str, Any]:
    """Parse the head's options from the JSON in its file's metadata."""
    try:
        entry = json.loads(text)
        if entry["version"] > _FORMAT_VERSION:
            raise ValueError(f"they are of format {entry['version']}, from a newer elbowroom")
        return {name: entry["options"][name] for name in HEAD_OPTIONS if name in entry["options"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The head's options in {path} cannot be read: {error}") from None
