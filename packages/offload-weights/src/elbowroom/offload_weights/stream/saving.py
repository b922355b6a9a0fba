"""Running transformers' `save_pretrained` on a streamed model, without holding the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..files import StrPath
from ..tiers.stores import DiskStore
from .window import Window

_SHARDS, _SMALLEST_SHARD = 16, 2**26
_ENTRY_FILES = "model.safetensors", "model.safetensors.index.json"


def save_in_shards(save: Callable[..., Any], window: Window, size: int, save_directory: StrPath, **options: Any) -> Any:
    """Call `save` with small shards, as it holds each one whole. `size` is the model's, in bytes."""
    folder = Path(save_directory)
    before = _entry_files(folder)
    # transformers first copies all stacked experts into the checkpoint's layout. Those copies go to disk.
    window.clones = Window.unscheduled(window.device, DiskStore(folder))
    try:
        result = save(save_directory, **{"max_shard_size": max(size // _SHARDS, _SMALLEST_SHARD)} | options)
    finally:
        window.clones = None
    # transformers leaves an earlier save's single file beside new shards, and would load that in their place.
    after = _entry_files(folder)
    for path, _ in before & after if after - before else ():
        path.unlink()
    return result


def _entry_files(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for name in _ENTRY_FILES if (path := folder / name).exists()}
