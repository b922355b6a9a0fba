"""From an ordinary checkpoint to an FP8 one, file to file, holding one shard."""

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

from ..layout import Block, naming
from ..model.quantizer import wide_module_names
from ..model.saving import block_layout_config, warn_of_stacks
from ..model.selection import chosen_slots
from ..private_api import Route, find_routes, loading_rules
from ..quantized import SCALE_SUFFIX, Quantized
from .files import CHAT_TEMPLATES, COMPANIONS, CONFIG, INDEX_SUFFIX, SINGLE_FILE, Files
from .meta_model import check_shape, check_unused, empty_model, refuse_missing
from .weights import StoredWeights

SHARD_BYTES = 2**30


def tensors_to_quantize(
    stored: StoredWeights, skip: Sequence[str], trust_remote_code: bool
) -> tuple[set[str], list[str]]:
    """Their names in the checkpoint, and the modules that stay wide."""
    outline = empty_model(stored.files, trust_remote_code=trust_remote_code)
    slots = chosen_slots(outline, skip)
    every_route = find_routes(outline, stored.names)[0]
    routes = [route for route in every_route if all(target in slots for target in route.targets)]
    targets = {target for route in routes for target in route.targets}
    _check_is_complete(stored.files, outline, every_route)
    if not routes:
        raise ValueError(f"{stored.files.folder} has no linear layer or experts that can be quantized.")
    return {name for route in routes for name in route.sources}, wide_module_names(outline, targets)


def _check_is_complete(files: Files, model: Any, routes: list[Route]) -> None:
    expected, found, unused = model.state_dict(), set(), []
    ties, optional, ignored = loading_rules(model)
    for route in routes:
        if route.target in expected:
            with naming(route.target):
                converted = route.convert({name: files.outline(name) for name in route.sources})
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
    refuse_missing([name for name in missing if not any(re.search(pattern, name) for pattern in optional)], files)


def convert_checkpoint(
    stored: StoredWeights, destination: Path, block: Block, skip: Sequence[str], trust_remote_code: bool
) -> dict[str, Tensor]:
    """Gives the shapes of the tensors that it has quantized, as tensors with no values.

    The folder is built under another name, and gets its config last, so it is never whole too early.
    """
    if stored.layout is not None:
        raise ValueError(f"{stored.files.folder} is FP8 already: {stored.layout}.")
    destination = destination.expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists already. Give a new or empty folder.")
    chosen, wide_modules = tensors_to_quantize(stored, skip, trust_remote_code)
    outlines = {name: stored.files.outline(name) for name in sorted(chosen)}
    warn_of_stacks(outlines.values())

    destination.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point or the working directory, so it is filled and not replaced.
    parent = destination if destination.exists() else destination.parent
    with tempfile.TemporaryDirectory(prefix=f"{destination.name}.incomplete-", dir=parent) as staging_name:
        staging = Path(staging_name)
        _write_shards(staging, _shards(stored, chosen, block))
        for path in {path for pattern in COMPANIONS for path in stored.files.folder.glob(pattern)}:
            if path.is_file() and path.name != CONFIG and not path.name.endswith(INDEX_SUFFIX):
                shutil.copyfile(path, staging / path.name)
        if (stored.files.folder / CHAT_TEMPLATES).is_dir():
            shutil.copytree(stored.files.folder / CHAT_TEMPLATES, destination / CHAT_TEMPLATES)
        destination.mkdir(exist_ok=True)
        files = list(staging.iterdir())
        try:
            for path in files:
                _publish(path, destination)
            layout = {"quantization_config": block_layout_config(block, wide_modules)}
            _write_json(staging / CONFIG, stored.files.config | layout)
            _publish(staging / CONFIG, destination)
        except BaseException:
            for name in (CONFIG, *(path.name for path in files)):
                (destination / name).unlink(missing_ok=True)
            shutil.rmtree(destination / CHAT_TEMPLATES, ignore_errors=True)
            raise
    return outlines


def _shards(stored: StoredWeights, chosen: set[str], block: Block) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name in tqdm(stored.names, "Quantizing", unit=" tensors"):
        weight = stored.read(name)
        assert isinstance(weight, Tensor)
        tensors = {name: weight.contiguous()}
        if name in chosen:
            with naming(name):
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
    contents, size = [], 0
    for number, shard in enumerate(shards, 1):
        path = folder / str(number)
        path.touch()
        usual_mode = path.stat().st_mode  # safetensors makes its files private
        save_file(shard, path, {"format": "pt"})
        path.chmod(usual_mode)
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    places: dict[str, str] = {}
    for number, names in enumerate(contents, 1):
        file_name = SINGLE_FILE if len(contents) == 1 else f"model-{number:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        places |= dict.fromkeys(names, file_name)
    if len(contents) > 1:
        _write_json(folder / (SINGLE_FILE + INDEX_SUFFIX), {"metadata": {"total_size": size}, "weight_map": places})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _publish(path: Path, folder: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.rename(folder / path.name)
