"""The command line's data: checked rows from a file, a folder or the hub."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..types import InputError
from .formats import Records, is_data_file, read_records
from .prompts import check_row


class PlacedRow(dict[str, Any]):
    """A row that knows where it came from, for errors."""

    where: str


@dataclass(frozen=True)
class RowShape:
    """How a record becomes a row."""

    prompt_column: str | None = None
    as_chat: bool = False
    system_prompt: str | None = None

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return (self.prompt_column.strip().lower(),) if self.prompt_column else ("prompt", "messages")


def load_rows(source: str, shape: RowShape, split: str = "train", config: str | None = None) -> list[PlacedRow]:
    """`split` and `config` choose within a hub data set or a folder."""
    path = Path(source).expanduser()
    if path.is_file():
        records = read_records(path, shape.prompt_columns)
    elif is_data_file(source) or (source.startswith((".", "/", "~")) and not path.is_dir()):
        raise InputError(f"There is no file {source}.")
    else:
        records = _dataset_records(str(path) if path.is_dir() else source, split, config)
    rows = [_row(record, where, shape) for where, record in records]
    if not rows:
        raise InputError(f"{source} has no rows.")
    return rows


def _dataset_records(name: str, split: str, config: str | None) -> Records:
    import datasets

    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            dataset = dataset[split] if isinstance(dataset, Mapping) else dataset
        else:
            dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # datasets has no common class for a missing repository, split or network
        raise InputError(f"Could not load the split {split!r} of {name!r}: {error}") from error
    return ((f"{name} ({split}), row {number}", record) for number, record in enumerate(dataset, 1))


def _row(record: Any, where: str, shape: RowShape) -> PlacedRow:
    if not isinstance(record, Mapping):
        raise InputError(f"{where}: a row must be an object with a prompt, not {type(record).__name__}.")
    # A column answers to its own name and to its lower-case one, whichever a reward asks for.
    row = {name.strip().lower(): value for name, value in record.items()} | dict(record)
    column = next((name for name in shape.prompt_columns if name in row), None)
    if column is None:
        raise InputError(
            f"{where}: there is no `{shape.prompt_columns[0]}` among the columns {list(record)}. "
            "Name the column with --prompt-column."
        )
    spellings = [name for name in record if name.strip().lower() == column]
    if len(spellings) > 1:
        raise InputError(f"{where}: {spellings} could each be the prompt. Remove all but one.")
    prompt = _messages_from_text(row[column], where)
    row = {name: value for name, value in row.items() if name not in (column, *spellings)} | {"prompt": prompt}
    check_row(row, where)

    if isinstance(prompt, str) and (shape.as_chat or shape.system_prompt):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list):
        if prompt[-1]["role"] == "assistant":
            raise InputError(f"{where}: the chat ends with the assistant's turn, which the model is to write.")
        if shape.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": shape.system_prompt}, *prompt]
    placed = PlacedRow(row, prompt=prompt)
    placed.where = where
    return placed


def _messages_from_text(prompt: Any, where: str) -> Any:
    """A table's cell can hold a chat only as JSON."""
    opening = "".join(prompt[:60].split()) if isinstance(prompt, str) else ""
    if not opening.replace("'", '"').startswith(('[{"role":', '[{"content":')):
        return prompt
    try:
        return json.loads(prompt)
    except ValueError as error:
        raise InputError(f"{where}: the prompt looks like chat messages, but is not valid JSON: {error}.") from None
