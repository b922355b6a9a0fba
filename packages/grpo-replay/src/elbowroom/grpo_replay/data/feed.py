"""The order in which a run takes its rows."""

import random
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from ..config.settings import SourceSettings
from ..errors import InputError
from ..types import Row
from .mapped import without_resident_pages
from .pictures import READING_ERRORS
from .rows import check_row

_END: Any = object()


def is_indexable(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def checked_rows(dataset: Any, name: str) -> Iterator[Row]:
    """Yield a data set's rows, and raise `InputError` at an invalid one. Errors call the data set `name`."""
    if isinstance(dataset, str | Mapping) or not (is_indexable(dataset) or isinstance(dataset, Iterable)):
        hint = f" Choose one of its splits: {list(dataset)}." if hasattr(dataset, "num_rows") else ""
        raise InputError(f"`{name}` must be a data set or a list of rows, not {type(dataset).__name__}.{hint}")
    dataset = without_resident_pages(dataset)
    rows = dataset if isinstance(dataset, Iterable) else (dataset[index] for index in range(len(dataset)))
    remaining = iter(rows)
    for index in count():
        try:
            row = next(remaining, _END)
        except InputError:
            raise
        except READING_ERRORS as error:  # `datasets` decodes an image as its row is read.
            raise InputError(f"Row {index} of `{name}` cannot be read: {error}") from error
        if row is _END:
            break
        check_row(row, f"Row {index} of `{name}`")
        yield row
    if not index:
        raise InputError(f"`{name}` has no rows.")


class RowFeed:
    """An endless stream of training rows. The order of an epoch depends only on the seed and the epoch's number."""

    def __init__(self, dataset: Any, rows_per_batch: int, settings: SourceSettings) -> None:
        self._dataset = without_resident_pages(dataset)
        self._shuffle = settings.shuffle_dataset
        self._seed = settings.seed if settings.data_seed is None else settings.data_seed
        self._length = len(dataset) if is_indexable(dataset) else None
        # As in TRL, an epoch has only full batches. A data set smaller than one batch repeats to fill it.
        self.batches_per_epoch = None if self._length is None else max(self._length // rows_per_batch, 1)
        self._taken = 0
        self._rows = (row for epoch in count() for row in self._epoch(epoch, rows_per_batch))

    def take(self, rows: int, skips: Callable[[int], bool]) -> list[tuple[int, int | None, Row]]:
        """Return the next `rows` rows, each after its serial number and its index. `skips` is asked of each index."""
        taken: list[tuple[int, int | None, Row]] = []
        while len(taken) < rows:
            entry = next(self._rows)
            index = entry if isinstance(entry, int) else None
            if index is None or not skips(index):
                taken.append((self._taken, index, self._row(entry)))
            self._taken += 1
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._length, "rows_taken": self._taken}

    def load_state_dict(self, state: dict[str, Any], keep: Container[int] = ()) -> dict[int, Row]:
        """Skip from the start to a stored position, and return the rows whose serial numbers are in `keep`."""
        if state["rows"] != self._length:
            raise InputError(f"The checkpoint's run had {state['rows']} rows, and `train_dataset` has {self._length}.")
        self._taken = state["rows_taken"]
        return {serial: self._row(row) for serial, row in enumerate(islice(self._rows, self._taken)) if serial in keep}

    def _row(self, entry: Row | int) -> Row:
        return self._dataset[entry] if isinstance(entry, int) else entry

    def _epoch(self, epoch: int, rows_per_batch: int) -> Iterable[Row | int]:
        """Return an epoch's row indices, or the rows themselves for a streaming data set."""
        dataset = self._dataset
        if self.batches_per_epoch is None:
            if self._shuffle and hasattr(dataset, "shuffle"):
                dataset = dataset.shuffle(seed=self._seed + epoch)
            return checked_rows(dataset, "train_dataset")
        if not self._shuffle:  # Leftover rows start the next batch. If they were dropped, they would never be seen.
            return range(len(dataset))
        order = array("I", range(len(dataset)))  # An array takes 4 bytes a row, and a list takes 40.
        random.Random(f"{self._seed}/{epoch}").shuffle(order)
        del order[self.batches_per_epoch * rows_per_batch :]
        return order
