"""A batch's rows, and pieces of it with the same structure."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_Change = Callable[[str, Any], Any]


class Batch:
    """Tuples and mappings hold fields. Tensors, arrays and lists hold rows. Anything else goes to every piece."""

    def __init__(self, data: Any) -> None:
        self._has_fields = _is_list_of_fields(data)
        lengths: dict[str, int] = {}
        self.inputs: list[tuple[Tensor, Tensor]] = []  # tensors in a graph, each with the leaf that stands for it

        def measure(path: str, rows: Any) -> Any:
            lengths[path] = len(rows)
            return [self._cut_off(each) for each in rows] if isinstance(rows, list) else self._cut_off(rows)

        self._data = self._map(data, measure)
        if not lengths:
            raise TypeError(f"The batch, a {type(data).__name__}, has no tensor or list to take rows from.")
        longest = max(lengths, key=lengths.__getitem__)
        self.rows = lengths[longest]
        for path, length in lengths.items():
            if length not in (1, self.rows):  # one row is broadcast, as position ids are
                raise ValueError(f"{path} has {length} rows, and {longest} has {self.rows}, so they cannot be split.")

    def piece(self, start: int, end: int) -> Any:
        return self._map(self._data, lambda _, rows: rows[start:end] if len(rows) == self.rows else rows)

    def _map(self, data: Any, change: _Change) -> Any:
        return list(_map(tuple(data), change, "batch")) if self._has_fields else _map(data, change, "batch")

    def _cut_off(self, value: Any) -> Any:
        """What made it is then run backward once, and not for each piece."""
        if not isinstance(value, Tensor) or not value.requires_grad:
            return value
        self.inputs.append((value, value.detach().requires_grad_()))
        return self.inputs[-1][1]


def _map(data: Any, change: _Change, path: str) -> Any:
    if isinstance(data, Mapping):
        if "num_items_in_batch" in data:
            raise ValueError("`num_items_in_batch` would divide each piece's loss twice. Leave it out of the batch.")
        fields = {key: _map(value, change, f"{path}[{key!r}]") for key, value in data.items()}
        if not isinstance(data, MutableMapping):
            return fields
        twin = copy.copy(data)
        for key, value in fields.items():
            twin[key] = value
        return twin
    if type(data) is tuple and data and all(isinstance(each, str) for each in data):  # as a `DataLoader` gives texts
        return change(path, data)
    if isinstance(data, tuple):
        parts = [_map(value, change, f"{path}[{index}]") for index, value in enumerate(data)]
        return data._make(parts) if hasattr(data, "_make") else tuple(parts)
    return change(path, data) if isinstance(data, list) or getattr(data, "ndim", 0) > 0 else data


def _is_list_of_fields(data: Any) -> bool:
    """A `DataLoader` gives `[inputs, targets]`, which is not a list of two examples."""
    if not isinstance(data, list) or not any(is_tensor := [isinstance(each, Tensor) for each in data]):
        return False
    if not all(is_tensor):
        return True
    if not all(each.ndim for each in data) or len({len(each) for each in data}) > 1:
        return False
    if len({(each.dtype, each.ndim) for each in data}) > 1:
        return True
    if data[0].ndim > 1:
        raise ValueError(
            f"The batch is a list of {len(data)} tensors of one length, which may be its fields or its examples. "
            "Give fields as `tuple(batch)`, and examples as `(batch,)` or in a mapping."
        )
    return False
