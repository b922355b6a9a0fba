"""Checkpoint tensors that have not been read. transformers builds a model from them by its usual rules.

Its renaming, tying and casting all apply. Joining or splitting tensors, as it does for experts, only produces a new
list of ranges in the shards. Any other conversion runs on the real values, and its result goes to the store.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import private_api
from ..tiers.source import Source
from ..tiers.stores import Store

aten = torch.ops.aten
_MAX_RUNS = 4096  # With more runs than this, a stored copy is faster to read.
_COMPARED_AT_ONCE = 2**20  # `torch.equal` reads this many elements at a time.
_MIN_STORED_BYTES = 2**16  # Smaller results stay in memory.


class LazyTensor(Tensor):
    """A contiguous CPU tensor without memory, whose values are in `source`. Converted values go to `store`."""

    source: Source
    store: Store
    __torch_function__ = private_api.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, source: Source, shape: Sequence[int], store: Store) -> "LazyTensor":
        tensor = private_api.make_wrapper_subclass(cls, shape, dtype=source.dtype, device=torch.device("cpu"))
        tensor.source, tensor.store = source, store
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _without_reading(func, args, kwargs)
        return _run_on_values(func, args, kwargs) if result is None else result

    def read(self) -> Tensor:
        """Return the values as a plain CPU tensor."""
        return self.source.read("cpu").view(self.shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor(size={tuple(self.shape)}, dtype={self.dtype})"


def _without_reading(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator without loading whole tensors, or return None if that is not possible."""
    if func in (aten.cat.default, aten.stack.default):
        return _lazy_concatenation(func, *args)
    if func is aten.equal.default and all(isinstance(arg, LazyTensor) for arg in args):
        return _equal(*args)
    if not args or not isinstance(tensor := args[0], LazyTensor):
        return None
    if func in (private_api.TO_COPY, aten.clone.default):
        dtype, is_same_device = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") in (None, tensor.device)
        # Two casts in a row round twice, so they cannot be merged into one.
        is_lazy = is_same_device and (dtype == tensor.dtype or not tensor.source.is_cast)
        return LazyTensor.of(Source(tensor.source.runs, dtype), tensor.shape, tensor.store) if is_lazy else None
    if func.is_view or func is private_api.UNSAFE_VIEW:
        result = func(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), *args[1:], **kwargs)
        parts = [_lazy_view(tensor, meta) for meta in private_api.tree_leaves(result)]
        if all(part is not None for part in parts):
            return parts[0] if isinstance(result, Tensor) else parts
    return None


def _lazy_view(tensor: LazyTensor, meta: Tensor) -> LazyTensor | None:
    """Return the view of `tensor` that `meta` describes, or None if it changes the dtype or is too fragmented."""
    outer = next(count for count in range(meta.ndim + 1) if _is_inner_contiguous(meta, count))
    starts, length = [int(meta.storage_offset())], math.prod(meta.shape[outer:])
    if meta.dtype != tensor.dtype or math.prod(meta.shape[:outer]) > _MAX_RUNS or (outer and length == 1):
        return None
    for size, step in zip(meta.shape[:outer], meta.stride(), strict=False):
        starts = [start + index * step for start in starts for index in range(size)]
    runs = [run for start in starts for run in tensor.source.runs_in(start, start + length)]
    return LazyTensor.of(Source(runs, tensor.dtype), meta.shape, tensor.store)


def _is_inner_contiguous(meta: Tensor, outer: int) -> bool:
    """Tell whether the dimensions after the first `outer` ones are contiguous."""
    return meta.as_strided(meta.shape[outer:], meta.stride()[outer:], 0).is_contiguous()


def _lazy_concatenation(func: Any, tensors: Sequence[Any], dim: int = 0) -> LazyTensor | None:
    """Run `cat` or `stack` by interleaving runs, or return None if the inputs do not allow that."""
    if not all(isinstance(part, LazyTensor) and part.dtype == tensors[0].dtype and part.numel() for part in tensors):
        return None
    shape = func([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
    outer, sources = math.prod(shape[: dim % len(shape)]), [tensor.source for tensor in tensors]
    if outer * len(tensors) > _MAX_RUNS:
        return None
    runs = [
        run
        for index in range(outer)
        for source in sources
        for run in source.runs_in(index * source.numel // outer, (index + 1) * source.numel // outer)
    ]
    return LazyTensor.of(Source(runs, tensors[0].dtype), shape, tensors[0].store)


def _equal(one: LazyTensor, other: LazyTensor) -> bool:
    """Compare two lazy tensors chunk by chunk."""
    spans = [(first, min(first + _COMPARED_AT_ONCE, one.numel())) for first in range(0, one.numel(), _COMPARED_AT_ONCE)]
    return one.shape == other.shape and all(
        torch.equal(one.source.read("cpu", *span), other.source.read("cpu", *span)) for span in spans
    )


def _run_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Read the arguments, run the operator, and put edited tensors and large results in the store."""
    store = next(leaf for leaf in private_api.tree_leaves((args, kwargs)) if isinstance(leaf, LazyTensor)).store
    real_args, real_kwargs = private_api.tree_map_only(LazyTensor, LazyTensor.read, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if private_api.schema_of(func).is_mutable:
        if not isinstance(args[0], LazyTensor):
            return result
        if real_args[0].shape == args[0].shape and torch.equal(real_args[0], args[0].read()):
            return args[0]  # Some models set a padding row to the zeros that it has already.
        if private_api.is_view(args[0]) or real_args[0].shape != args[0].shape:
            raise NotImplementedError(f"transformers edits part of a weight with {func} as it loads this model.")
        args[0].source = store.put(real_args[0].view(-1))
        return args[0]

    def stored(tensor: Tensor) -> Tensor:
        if tensor.nbytes < _MIN_STORED_BYTES and not func.is_view:
            return tensor
        return LazyTensor.of(store.put(tensor.contiguous().view(-1)), tensor.shape, store)

    return private_api.tree_map_only(Tensor, stored, result)
