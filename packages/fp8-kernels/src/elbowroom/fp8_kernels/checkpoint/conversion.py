"""Converting an unquantized checkpoint to FP8 on disk, with one shard in memory at a time."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..layout import Block, prefix_errors
from ..model.quantizer import unquantized_module_names
from ..model.saving import block_layout_config, warn_about_stacked_experts
from ..model.selection import select_slots
from ..private_api import Route, find_routes, loading_rules
from ..quantized import SCALE_SUFFIX, Quantized
from .files import CHAT_TEMPLATES, CONFIG, INDEX_SUFFIX, SIDE_FILES, SINGLE_FILE, CheckpointFiles
from .meta_model import build_meta_model, check_missing, check_shape, check_unused
from .weights import StoredWeights

SHARD_BYTES = 2**30


def tensors_to_quantize(
    stored: StoredWeights, skip: Sequence[str], trust_remote_code: bool
) -> tuple[set[str], list[str]]:
    """Return the checkpoint names of the tensors to quantize, and the names of the modules that stay unquantized."""
    model = build_meta_model(stored.files, trust_remote_code=trust_remote_code)
    slots = select_slots(model, skip)
    all_routes = find_routes(model, stored.names)[0]
    routes = [route for route in all_routes if all(target in slots for target in route.targets)]
    targets = {target for route in routes for target in route.targets}
    _check_is_complete(stored.files, model, all_routes)
    if not routes:
        raise ValueError(f"{stored.files.folder} has no linear layer or experts that can be quantized.")
    return {name for route in routes for name in route.sources}, unquantized_module_names(model, targets)


def _check_is_complete(files: CheckpointFiles, model: Any, routes: list[Route]) -> None:
    """Check that the checkpoint's tensor names and shapes match the model, without reading any values."""
    expected, found, unused = model.state_dict(), set(), []
    ties, optional, ignored = loading_rules(model)
    for route in routes:
        if route.target in expected:
            with prefix_errors(route.target):
                converted = route.convert({name: files.meta_tensor(name) for name in route.sources})
            for name, tensor in converted.items():
                check_shape(name, tensor, expected[name])
                found.add(name)
        elif not any(re.search(pattern, route.target) for pattern in ignored):
            unused.append(route.target)
    for tied in ties.items():
        if found.intersection(tied):
            found.update(tied)
    check_unused(unused, model, files)
    missing = expected.keys() - found
    check_missing([name for name in missing if not any(re.search(pattern, name) for pattern in optional)], files)


def convert_checkpoint(
    stored: StoredWeights, destination: Path, block: Block, skip: Sequence[str], trust_remote_code: bool
) -> dict[str, Tensor]:
    """Write an FP8 copy of a checkpoint, and return the quantized tensors' shapes as meta tensors.

    Files are written to a staging folder first. The config is moved last, so an incomplete copy can never be loaded.
    """
    if stored.layout is not None:
        raise ValueError(f"{stored.files.folder} is FP8 already: {stored.layout}.")
    destination = destination.expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists already. Choose a new or empty folder.")
    selected, unquantized_modules = tensors_to_quantize(stored, skip, trust_remote_code)
    meta_tensors = {name: stored.files.meta_tensor(name) for name in sorted(selected)}
    warn_about_stacked_experts(meta_tensors.values())

    destination.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point or the working directory, so it is filled and not replaced.
    parent = destination if destination.exists() else destination.parent
    with tempfile.TemporaryDirectory(prefix=f"{destination.name}.incomplete-", dir=parent) as staging_name:
        staging = Path(staging_name)
        _write_shards(staging, _shards(stored, selected, block))
        for path in {path for pattern in SIDE_FILES for path in stored.files.folder.glob(pattern)}:
            if path.is_file() and path.name != CONFIG and not path.name.endswith(INDEX_SUFFIX):
                shutil.copyfile(path, staging / path.name)
        if (stored.files.folder / CHAT_TEMPLATES).is_dir():
            shutil.copytree(stored.files.folder / CHAT_TEMPLATES, destination / CHAT_TEMPLATES)
        destination.mkdir(exist_ok=True)
        files = list(staging.iterdir())
        try:
            for path in files:
                _publish(path, destination)
            layout = {"quantization_config": block_layout_config(block, unquantized_modules)}
            _write_json(staging / CONFIG, stored.files.config | layout)
            _publish(staging / CONFIG, destination)
        except BaseException:
            for name in (CONFIG, *(path.name for path in files)):
                (destination / name).unlink(missing_ok=True)
            shutil.rmtree(destination / CHAT_TEMPLATES, ignore_errors=True)
            raise
    return meta_tensors


def _shards(stored: StoredWeights, selected: set[str], block: Block) -> Iterator[dict[str, Tensor]]:
    """Quantize the selected tensors and yield shards of about `SHARD_BYTES`. The yielded dict is reused."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name in tqdm(stored.names, "Quantizing", unit=" tensors"):
        weight = stored.read(name)
        assert isinstance(weight, Tensor)
        tensors = {name: weight.contiguous()}
        if name in selected:
            with prefix_errors(name):
                codes, grid, _ = Quantized.of(weight, block)
            tensors = {name: codes, name + SCALE_SUFFIX: grid}
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard and size + added > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard |= tensors
        size += added
    yield shard


def _write_shards(folder: Path, shards: Iterator[dict[str, Tensor]]) -> None:
    """Write the shards under transformers' file names, with an index if there are several."""
    contents, size = [], 0
    for number, shard in enumerate(shards, 1):
        path = folder / str(number)
        path.touch()
        default_mode = path.stat().st_mode  # safetensors makes its files readable only by their owner.
        save_file(shard, path, {"format": "pt"})
        path.chmod(default_mode)
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents, 1):
        file_name = SINGLE_FILE if len(contents) == 1 else f"model-{number:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if len(contents) > 1:
        _write_json(folder / (SINGLE_FILE + INDEX_SUFFIX), {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _publish(path: Path, folder: Path) -> None:
    """Flush a file to disk, and move it into `folder`."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.rename(folder / path.name)
