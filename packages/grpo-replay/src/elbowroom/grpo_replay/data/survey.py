"""One pass over the data before the model loads, so that a bad row does not end a run hours into it."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..types import InputError, Row
from .feed import checked_rows, is_indexable

_LONGEST_KEPT = 64


@dataclass
class Survey:
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    has_chat: bool = False
    # By characters. Tokenizing every prompt would take minutes, and these are the ones that may not fit.
    longest_rows: list[Row] = field(default_factory=list)


def survey(datasets: Iterable[tuple[str, Any]]) -> Survey:
    """Check all rows of each named data set, or the first of a stream."""
    found = Survey()

    def rows() -> Iterator[Row]:
        for name, dataset in datasets:
            if isinstance(dataset, Iterator):
                raise InputError(f"`{name}` is an iterator, which can be read only once. Pass a list.")
            for row in islice(checked_rows(dataset, name), None if is_indexable(dataset) else 1):
                found.columns.update(dict.fromkeys(row))
                found.has_chat = found.has_chat or not isinstance(row["prompt"], str)
                yield row

    found.longest_rows = heapq.nlargest(_LONGEST_KEPT, rows(), key=lambda row: len(str(row["prompt"])))
    return found
