"""Finding a checkpoint's safetensors shards, and memory-mapping their tensors."""

import os
from pathlib import Path
from typing import Any

from ..files import StrPath, open_regular, read_json
from ..safetensors_header import read_header
from ..tiers.backing import MappedFile
from ..tiers.source import Run, Source
from ..tiers.stores import Store
from .lazy import LazyTensor

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def local_folder(name_or_path: StrPath, subfolder: str, hub_options: dict[str, Any]) -> Path:
    """Return the checkpoint's folder. For a name on the Hub, download its configs and safetensors files first."""
    name, path = os.fspath(name_or_path), Path(name_or_path).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(f"There is no folder {name}. Give a model's folder, or its name on the Hub.")
    from huggingface_hub import snapshot_download

    def download(*files: str) -> Path:
        try:
            patterns = [Path(subfolder, file).as_posix() for file in files]
            return Path(snapshot_download(name, allow_patterns=patterns, **hub_options), subfolder)
        except Exception as error:  # The errors of the Hub and of its HTTP client have no common base class.
            raise OSError(f"{name} is not a folder, and could not be fetched from the Hub: {error}") from error

    folder = download("config.json", "generation_config.json", "hf_quant_config.json", _SINGLE, _INDEX)
    return folder if (folder / _SINGLE).exists() else download(*_listed_shards(folder))


def lazy_tensors(folder: Path, store: Store) -> dict[str, LazyTensor]:
    """Map the shards, and return their tensors by name. Only the headers are read."""
    tensors = {}
    for file_name, names in ({_SINGLE: []} if (folder / _SINGLE).exists() else _listed_shards(folder)).items():
        if not (path := folder / file_name).exists():
            raise FileNotFoundError(f"The shard {path} is missing.")
        with open_regular(path) as file:
            header, backing = read_header(file), MappedFile(file.fileno(), path)
        for name in names or header:
            if name not in header:
                raise ValueError(f"The index puts {name} in {path}, but the file has no such tensor.")
            layout, start = header[name]
            source = Source([Run(backing, start, layout.numel, layout.dtype)], layout.dtype)
            tensors[name] = LazyTensor.of(source, layout.shape, store)
    return tensors


def _listed_shards(folder: Path) -> dict[str, list[str]]:
    """Return the tensor names in each shard, according to the checkpoint's index."""
    if not (index := folder / _INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has no {_SINGLE}, whole or in shards. Other formats cannot be read in place: load the model, "
            "and call `save_pretrained` or `stream_weights`."
        )
    weight_map = read_json(index).get("weight_map")
    shards: dict[str, list[str]] = {}
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no `weight_map`.")
    for name, file_name in weight_map.items():
        if not isinstance(file_name, str) or Path(file_name).name != file_name or "\0" in file_name:
            raise ValueError(f"{name}: {index} puts it in {file_name!r}, which is not a file beside it.")
        shards.setdefault(file_name, []).append(name)
    return shards
