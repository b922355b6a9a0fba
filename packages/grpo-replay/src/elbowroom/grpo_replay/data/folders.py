"""Loading a split from a folder or the Hub. `datasets` finds the splits, and our readers parse CSV and JSON."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from .formats import DataFile, is_data_file
from .records import Record

logger = logging.getLogger(__name__)

_NOT_READING_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "sep")


@dataclass(frozen=True)
class SplitFiles:
    """The files of the splits that `split` names. It may be a slice or a sum, as in "train[:10%]+test"."""

    split: str
    by_split: Mapping[str, list[DataFile]]

    @property
    def files(self) -> list[DataFile]:
        return [file for files in self.by_split.values() for file in files]

    def records(self, prompt_columns: Collection[str]) -> Iterator[Record]:
        """Yield the records of the split, after applying any slices in its name."""

        def read(split: str) -> Iterator[Record]:
            return (record for file in self.by_split[split] for record in file.records(prompt_columns))

        if self.split in self.by_split:
            yield from read(self.split)
            return
        import datasets

        lengths = {split: sum(1 for _ in read(split)) for split in self.by_split}
        with _as_input_error(self.files[0].name, self.split):
            parts = datasets.ReadInstruction.from_spec(self.split).to_absolute(lengths)
        for part in parts:
            yield from islice(read(part.splitname), part.from_, part.to)


def text_files_in(folder: Path, split: str, config: str | None) -> SplitFiles | None:
    """Return a split's CSV or JSON files, to be read without the type guessing of `datasets`.

    Return None if the folder has another format, or declares features or options for reading its files.
    """
    if _is_saved_dataset(folder):
        return None
    import datasets

    with _as_input_error(str(folder), split):
        builder = datasets.load_dataset_builder(str(folder), config)
        defaults, named = type(builder.config)(), re.sub(r"\[.*?\]|\s", "", split).split("+")
        options = (field.name for field in fields(defaults) if field.name not in _NOT_READING_OPTIONS)
        has_options = any(getattr(builder.config, name) != getattr(defaults, name) for name in options)
        if builder.name not in ("csv", "json") or builder.info.features or has_options:
            return None
        paths = {str(name): paths for name, paths in builder.config.data_files.items()}
        _warn_of_unread_files(folder, {Path(path).resolve() for files in paths.values() for path in files})
        if split == "all":
            named = list(paths)
        if unknown := [name for name in named if name not in paths]:
            raise ValueError(f"it has no split {unknown[0]!r}, but {', '.join(paths)}.")
        manager = datasets.DownloadManager()
        by_split = {
            name: [
                DataFile(Path(unpacked), path, f".{builder.name}", is_in_folder=True)
                for path in paths[name]
                for unpacked in manager.iter_files(manager.extract(path))
            ]
            for name in named
        }
    return SplitFiles("+".join(named) if split == "all" else split, by_split)


def load_split(name: str, split: str, config: str | None) -> Any:
    """Load a split with `datasets`, from the Hub or a folder."""
    import datasets

    with _as_input_error(name, split):
        if not _is_saved_dataset(Path(name)):
            return datasets.load_dataset(name, config, split=split)
        dataset = datasets.load_from_disk(name)
        return dataset[split] if isinstance(dataset, Mapping) else dataset


def _warn_of_unread_files(folder: Path, in_splits: Collection[Path]) -> None:
    unread = [path.name for path in folder.iterdir() if is_data_file(path.name) and path.resolve() not in in_splits]
    if unread:
        logger.warning("%s has files whose name or format fits no split, so they are not read: %s", folder, unread)


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ("state.json", "dataset_dict.json"))


@contextmanager
def _as_input_error(name: str, split: str) -> Iterator[None]:
    """Turn any error from `datasets` into an `InputError` that names the data set and the split."""
    try:
        yield
    except Exception as error:  # datasets has no common class for a missing repository, split or network.
        raise InputError(f"Could not load the split {split!r} of {name!r}: {error}") from error
