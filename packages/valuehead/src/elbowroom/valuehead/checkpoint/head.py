"""The head's own file, and finding a head wherever another tool has put it."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..head import HEAD_OPTIONS
from .files import Files, Weights, metadata

HEAD_FILE = "value_head.safetensors"
UNFINISHED = "value_head.unfinished"  # there while a save puts its files in place
_FORMAT = 1
_ENTRY = "elbowroom.valuehead"
_HEAD_KEY = re.compile(r"(?:module\.|pretrained_model\.|base_model\.model\.)*(v_head\.summary\.(?:weight|bias))")
_LIKE_A_HEAD = re.compile(r"(?:^|\.)(?:v|value)_?head", re.IGNORECASE)


class StoredHead(NamedTuple):
    tensors: dict[str, Tensor]  # by their names in the wrapper
    options: dict[str, Any]
    file: str


def is_head_key(key: str) -> bool:
    return bool(_HEAD_KEY.fullmatch(key))


def write_head(folder: Path, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
    entry = json.dumps({"version": _FORMAT, "options": dict(options)})
    own = {key: each.detach().to("cpu", copy=True).contiguous() for key, each in tensors.items()}
    save_file(own, folder / HEAD_FILE, {"format": "pt", _ENTRY: entry})


def read_head(files: Files, weights: Iterable[Weights | None]) -> StoredHead | None:
    """From a file of its own, or from among `weights`. Heads that differ are refused."""
    heads = []
    for name in (HEAD_FILE, "value_head.bin"):
        if (path := files.find(name)) is not None and (own := files.weights(name)) is not None:
            is_ours = _ENTRY in metadata(path)  # then it may have a subclass's modules too
            tensors = (
                {key: own.tensor(key) for key in own.places} if is_ours else _tensors(own, [*own.places], str(path))
            )
            heads.append(StoredHead(tensors, _options(path), str(path)))
            break
    for each in filter(None, weights):
        if keys := [key for key in each.places if _LIKE_A_HEAD.search(key)]:
            where = f"{files.name}/{each.places[keys[0]]}"
            heads.append(StoredHead(_tensors(each, keys, where), {}, where))
    for other in heads[1:]:
        if not all(
            key in heads[0].tensors and torch.equal(each.float(), heads[0].tensors[key].float())
            for key, each in other.tensors.items()
        ):
            raise ValueError(f"{heads[0].file} and {other.file} hold different value heads. Remove the stale one.")
    return heads[0] if heads else None


def _tensors(weights: Weights, keys: list[str], where: str) -> dict[str, Tensor]:
    tensors = {}
    for key in keys:
        if not (match := _HEAD_KEY.fullmatch(f"v_head.{key}" if key.startswith("summary.") else key)):
            raise ValueError(f"{where} has {key}, and a value head has only v_head.summary.weight and .bias.")
        tensors[match[1]] = weights.tensor(key)
    if missing := sorted({"v_head.summary.weight", "v_head.summary.bias"} - tensors.keys()):
        raise ValueError(f"{where} lacks {missing[0]}.")
    return tensors


def _options(path: Path) -> dict[str, Any]:
    if (text := metadata(path).get(_ENTRY)) is None:
        return {}
    try:
        entry = json.loads(text)
        if entry["version"] > _FORMAT:
            raise ValueError(f"they are of format {entry['version']}, from a newer elbowroom")
        return {name: entry["options"][name] for name in HEAD_OPTIONS if name in entry["options"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The head's options in {path} cannot be read: {error}") from None
