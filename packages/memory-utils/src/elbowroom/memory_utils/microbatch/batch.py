"""Split a batch by rows into micro-batches that have the same structure."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_Transform = Callable[[str, Any], Any]  # It takes a field's path, such as "batch['labels']", and the field's rows.


class Batch:
    """A user's batch, with the means to slice it by rows.

    Tuples and mappings hold fields. Tensors, arrays and lists hold rows. Any other value goes to every micro-batch.

    Attributes:
        rows: The number of rows.
        detached: A pair for every tensor of the batch that requires a gradient: the tensor, and the leaf that replaces
            it in micro-batches. So the graph behind the tensor runs backward once, not once per micro-batch.
    """

    def __init__(self, data: Any) -> None:
        self._is_list_of_fields = _is_list_of_fields(data)
        self.detached: list[tuple[Tensor, Tensor]] = []
        lengths: dict[str, int] = {}

        def measure_and_detach(path: str, rows: Any) -> Any:
            lengths[path] = len(rows)
            return [self._detach(row) for row in rows] if isinstance(rows, list) else self._detach(rows)

        self._data = self._map(data, measure_and_detach)
        if not lengths:
            raise TypeError(f"The batch, a {type(data).__name__}, has no tensor or list to take rows from.")
        longest = max(lengths, key=lengths.__getitem__)
        self.rows = lengths[longest]
        for path, length in lengths.items():
            if length not in (1, self.rows):  # A field with one row, such as position ids, is broadcast.
                raise ValueError(f"{path} has {length} rows, and {longest} has {self.rows}, so they cannot be split.")

    def slice(self, start: int, end: int) -> Any:
        """Return the micro-batch with the rows from `start` up to `end`."""
        return self._map(self._data, lambda _, rows: rows[start:end] if len(rows) == self.rows else rows)

    def _map(self, data: Any, transform: _Transform) -> Any:
        return list(_map_fields(tuple(data), transform)) if self._is_list_of_fields else _map_fields(data, transform)

    def _detach(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.requires_grad:
            return value
        self.detached.append((value, value.detach().requires_grad_()))
        return self.detached[-1][1]


def _map_fields(data: Any, transform: _Transform, path: str = "batch") -> Any:
    """Rebuild `data` with `transform` applied to every field that holds rows."""
    if isinstance(data, Mapping):
        if "num_items_in_batch" in data:
            raise ValueError("`num_items_in_batch` would divide each micro-batch's loss twice. Leave it out.")
        fields = {key: _map_fields(value, transform, f"{path}[{key!r}]") for key, value in data.items()}
        if not isinstance(data, MutableMapping):
            return fields
        clone = copy.copy(data)
        for key, value in fields.items():
            clone[key] = value
        return clone
    # A `DataLoader` collates a column of strings into a tuple.
    if type(data) is tuple and data and all(isinstance(value, str) for value in data):
        return transform(path, data)
    if isinstance(data, tuple):
        parts = [_map_fields(value, transform, f"{path}[{index}]") for index, value in enumerate(data)]
        return data._make(parts) if hasattr(data, "_make") else tuple(parts)
    return transform(path, data) if isinstance(data, list) or getattr(data, "ndim", 0) > 0 else data


def _is_list_of_fields(data: Any) -> bool:
    """Return whether `data` is a list of fields, like a `DataLoader`'s `[inputs, targets]`, and not of examples."""
    if not isinstance(data, list) or not any(is_tensor := [isinstance(value, Tensor) for value in data]):
        return False
    if not all(is_tensor):
        return True
    if not all(tensor.ndim for tensor in data) or len({len(tensor) for tensor in data}) > 1:
        return False
    if len({(tensor.dtype, tensor.ndim) for tensor in data}) > 1:
        return True
    if data[0].ndim > 1:
        raise ValueError(
            f"The batch is a list of {len(data)} tensors of equal length, which may be its fields or its examples. "
            "Pass fields as `tuple(batch)`, and examples as `(batch,)` or in a mapping."
        )
    return False
