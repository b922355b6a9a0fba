"""Find a checkpoint's files in a folder or on the Hub, and read single tensors from them."""

import json
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..private_api import find_file

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class CheckpointFiles:
    """The files of one checkpoint, in a local folder or in a repository on the Hub.

    Attributes:
        name: The folder or the repository id.
        options: The keywords of `from_pretrained` that say where and how to download.
    """

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.name = os.fspath(name)
        self.options = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}

    def find(self, file: str) -> Path | None:
        """Return the local path of `file`, downloading it if needed, or None if the checkpoint has no such file."""
        found = find_file(self.name, file, **self.options)
        return None if found is None else Path(found)

    def weights(self, *names: str, variant: str | None = None) -> "StoredWeights | None":
        """Open the first of these weight files that exists, either as one file or as shards with an index."""
        for name in names:
            if path := self.find(file := _with_variant(name, variant)):
                return StoredWeights(self, dict.fromkeys(_keys(path), file))
            if path := self.find(_with_variant(f"{name}.index.json", variant)):
                return StoredWeights(self, _read_index(path))
        return None


class StoredWeights:
    """A state dict on disk, from which tensors are read one at a time.

    Attributes:
        weight_map: The name of the file that holds each key.
    """

    def __init__(self, files: CheckpointFiles, weight_map: dict[str, str]) -> None:
        self._files, self.weight_map = files, weight_map

    def tensor(self, key: str) -> Tensor:
        """Read one tensor into memory that does not depend on its file."""
        if (path := self._files.find(self.weight_map[key])) is None:
            raise FileNotFoundError(f"{self._files.name} lacks {self.weight_map[key]}, which holds {key}.")
        if key not in _keys(path):
            raise ValueError(f"The index puts {key} in {path}, which lacks it.")
        return torch.clone(_read(path, lambda file: file.get_tensor(key), lambda state: state[key]))


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file. Other weight files have none."""
    return _read(path, lambda file: file.metadata(), lambda _: None) or {}


def _with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def _keys(path: Path) -> list[str]:
    return list(_read(path, lambda file: file.keys(), list))


def _read(path: Path, from_safetensors: Callable[[Any], Any], from_pickle: Callable[[Any], Any]) -> Any:
    """Open a weight file and apply the reader for its format. A damaged or unsafe file raises ValueError."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return from_safetensors(file)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors. Code in it is never run.") from None
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise ValueError(f"{path} cannot be read: {str(error) or 'it is truncated'}") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} must hold a state dict, but holds a {type(state).__name__}.")
    return from_pickle({key: item for key, item in state.items() if isinstance(key, str) and isinstance(item, Tensor)})


def _read_index(path: Path) -> dict[str, str]:
    """Return the weight map in the index file of a sharded checkpoint."""
    try:
        weight_map: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
        if any(Path(file).name != file for file in weight_map.values()):
            raise ValueError("it names a file outside its folder")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not an index of shards: {error}") from None
    return weight_map
