"""Data for environments that give the prompt themselves. Its rows need no `prompt`, and there need be no rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..data.feed import is_indexable
from ..data.mapped import without_resident_pages
from ..data.rows import EMPTY_CHAT


def with_empty_prompts(dataset: Any) -> Any:
    """Return a view of a data set in which a row without a prompt has an empty chat. Anything else stays as it is."""
    if isinstance(dataset, str | Mapping | Iterator) or not (is_indexable(dataset) or isinstance(dataset, Iterable)):
        return dataset
    if isinstance(dataset, list | tuple):
        return list(map(_filled, dataset))
    return (_Indexed if is_indexable(dataset) else _Stream)(without_resident_pages(dataset))


class _Stream:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return map(_filled, self._dataset)

    def shuffle(self, seed: int) -> "_Stream":
        return _Stream(self._dataset.shuffle(seed=seed)) if hasattr(self._dataset, "shuffle") else self


class _Indexed:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.cache_version = dataset, getattr(dataset, "cache_version", None)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return _filled(self._dataset[index])

    def __iter__(self) -> Iterator[Any]:
        dataset = self._dataset
        return map(_filled, dataset) if isinstance(dataset, Iterable) else map(self.__getitem__, range(len(self)))


def _filled(row: Any) -> Any:
    return {**row, "prompt": EMPTY_CHAT} if isinstance(row, Mapping) and row.get("prompt") is None else row
