"""A checkpoint's files, in a folder or on the hub, and single tensors out of them."""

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
from transformers.utils.hub import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class Files:
    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self.name = os.fspath(name)
        self.options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, self.options.get("subfolder", ""), file)
            return path if path.is_file() else None
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return None if found is None else Path(found)

    def weights(self, *names: str, variant: str | None = None) -> "Weights | None":
        """The first of these that is there, whole or in shards."""
        for plain in names:
            name, index = (_with_variant(each, variant) for each in (plain, f"{plain}.index.json"))
            if (path := self.find(name)) is not None:
                return Weights(self, dict.fromkeys(_keys(path), name))
            if (path := self.find(index)) is not None:
                return Weights(self, _weight_map(path))
        return None


class Weights:
    def __init__(self, files: Files, places: dict[str, str]) -> None:
        self._files, self.places = files, places  # each key's file

    def tensor(self, key: str) -> Tensor:
        if (path := self._files.find(self.places[key])) is None:
            raise FileNotFoundError(f"{self._files.name} lacks {self.places[key]}, which holds {key}.")
        if key not in _keys(path):
            raise ValueError(f"The index puts {key} in {path}, which lacks it.")
        found: Tensor = _read(path, lambda file: file.get_tensor(key), lambda state: state[key])
        return found.clone()


def metadata(path: Path) -> dict[str, str]:
    found: dict[str, str] = _read(path, lambda file: file.metadata() or {}, lambda _: {})
    return found


def _with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def _keys(path: Path) -> list[str]:
    return list(_read(path, lambda file: file.keys(), list))


def _read(path: Path, from_safetensors: Callable[[Any], Any], from_pickle: Callable[[Any], Any]) -> Any:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return from_safetensors(file)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors. Code in it is never run.") from None
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise ValueError(f"{path} cannot be read: {error or 'it is cut short'}") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} must hold a state dict, and holds a {type(state).__name__}.")
    return from_pickle({key: each for key, each in state.items() if isinstance(key, str) and isinstance(each, Tensor)})


def _weight_map(path: Path) -> dict[str, str]:
    try:
        places: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
        if any(Path(file).name != file for file in places.values()):
            raise ValueError("it names a file that is not beside it")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not an index of shards: {error}") from None
    return places
