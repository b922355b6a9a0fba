"""Finding a checkpoint's safetensors shards, and mapping their tensors."""

import os
from pathlib import Path
from typing import Any

from ..files import StrPath, open_regular, read_json
from ..safetensors_header import read_header
from ..tiers.backing import MappedFile
from ..tiers.source import Run, Source

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def local_folder(name_or_path: StrPath, subfolder: str, hub_options: dict[str, Any]) -> Path:
    name, path = os.fspath(name_or_path), Path(name_or_path).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(f"There is no folder {name}. Give a model's folder, or its name on the hub.")
    from huggingface_hub import snapshot_download

    def download(*files: str) -> Path:
        try:
            patterns = [Path(subfolder, file).as_posix() for file in files]
            return Path(snapshot_download(name, allow_patterns=patterns, **hub_options), subfolder)
        except Exception as error:  # the hub's and its HTTP client's have no common class
            raise OSError(f"{name} is not a folder, and could not be fetched from the hub: {error}") from error

    folder = download("config.json", "generation_config.json", "hf_quant_config.json", _SINGLE, _INDEX)
    return folder if (folder / _SINGLE).exists() else download(*_listed_shards(folder))


def mapped_tensors(folder: Path) -> dict[str, tuple[Source, tuple[int, ...]]]:
    """Each with its shape. Nothing is read but the headers."""
    tensors = {}
    for file_name, names in ({_SINGLE: []} if (folder / _SINGLE).exists() else _listed_shards(folder)).items():
        if not (path := folder / file_name).exists():
            raise FileNotFoundError(f"The shard {path} is missing.")
        with open_regular(path) as file:
            header, backing = read_header(file), MappedFile(file.fileno(), path)
        for name in names or header:
            if name not in header:
                raise ValueError(f"{name}: the index puts it in {path}, which lacks it.")
            layout, start = header[name]
            tensors[name] = Source([Run(backing, start, layout.numel, layout.dtype)], layout.dtype), layout.shape
    return tensors


def _listed_shards(folder: Path) -> dict[str, list[str]]:
    if not (index := folder / _INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has no {_SINGLE}, whole or in shards. Other formats cannot be read in place: load the model, "
            "and call `save_pretrained` or `stream_weights`."
        )
    places = read_json(index).get("weight_map")
    shards: dict[str, list[str]] = {}
    if not places or not isinstance(places, dict):
        raise ValueError(f"{index} has no `weight_map`.")
    for name, file_name in places.items():
        if not isinstance(file_name, str) or Path(file_name).name != file_name or "\0" in file_name:
            raise ValueError(f"{name}: {index} puts it in {file_name!r}, which is not a file beside it.")
        shards.setdefault(file_name, []).append(name)
    return shards
