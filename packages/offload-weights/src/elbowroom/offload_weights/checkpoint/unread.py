"""A checkpoint's tensor that has not been read. transformers loads a model from these, with its own rules.

So its renamings, ties and dtypes all apply, and where it joins or splits tensors, as it does experts, the result is
only a list of places in the shards. Any other conversion is carried out, and its result goes to the store.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..tiers.source import Source
from ..tiers.stores import Store

aten = torch.ops.aten
_MOST_RUNS = 4096  # past this, a copy is quicker to read than the pieces
_COMPARED_AT_ONCE = 2**20  # elements
_WORTH_STORING = 2**16  # bytes


class Unread(Tensor):
    """Always contiguous."""

    _unread: tuple[Source, Store]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, source: Source, shape: Sequence[int], store: Store) -> "Unread":
        tensor: Unread = Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=torch.device("cpu"))
        tensor._unread = source, store
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _without_reading(func, args, kwargs)
        return _carry_out(func, args, kwargs) if result is None else result

    def read(self) -> Tensor:
        return self._unread[0].read("cpu").view(self.shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Unread(size={tuple(self.shape)}, dtype={self.dtype})"


def _without_reading(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in (aten.cat.default, aten.stack.default):
        return _joined(func, *args)
    if func is aten.equal.default and all(isinstance(each, Unread) for each in args):
        return _equal(*args)
    if not args or not isinstance(tensor := args[0], Unread):
        return None
    source, store = tensor._unread
    if func in (aten._to_copy.default, aten.clone.default):
        dtype, is_here = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") in (None, tensor.device)
        is_one_cast = dtype == tensor.dtype or not source.is_cast
        return Unread.of(Source(source.runs, dtype), tensor.shape, store) if is_here and is_one_cast else None
    if func.is_view or func is aten._unsafe_view.default:
        result = func(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), *args[1:], **kwargs)
        parts = [_part(tensor, outline) for outline in tree_leaves(result)]
        if all(part is not None for part in parts):
            return parts[0] if isinstance(result, Tensor) else parts
    return None


def _part(tensor: Unread, outline: Tensor) -> Unread | None:
    source, store = tensor._unread
    outer = next(count for count in range(outline.ndim + 1) if _is_one_block(outline, count))
    if outline.dtype != tensor.dtype or math.prod(outline.shape[:outer]) > _MOST_RUNS:
        return None
    starts, length = [int(outline.storage_offset())], math.prod(outline.shape[outer:])
    if outer and length == 1:
        return None
    for size, step in zip(outline.shape[:outer], outline.stride(), strict=False):
        starts = [start + index * step for start in starts for index in range(size)]
    runs = [run for start in starts for run in source.runs_in(start, start + length)]
    return Unread.of(Source(runs, source.dtype), outline.shape, store)


def _is_one_block(outline: Tensor, outer: int) -> bool:
    return outline.as_strided(outline.shape[outer:], outline.stride()[outer:], 0).is_contiguous()


def _joined(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Unread | None:
    if not all(isinstance(each, Unread) and each.dtype == tensors[0].dtype and each.numel() for each in tensors):
        return None
    shape = func([torch.empty(each.shape, device="meta") for each in tensors], dim).shape
    outer, sources = math.prod(shape[: dim % len(shape)]), [vars(each)["_unread"][0] for each in tensors]
    if outer * len(tensors) > _MOST_RUNS:
        return None
    runs = [
        run
        for index in range(outer)
        for source in sources
        for run in source.runs_in(index * source.numel // outer, (index + 1) * source.numel // outer)
    ]
    return Unread.of(Source(runs, tensors[0].dtype), shape, vars(tensors[0])["_unread"][1])


def _equal(one: Unread, other: Unread) -> bool:
    spans = [(first, min(first + _COMPARED_AT_ONCE, one.numel())) for first in range(0, one.numel(), _COMPARED_AT_ONCE)]
    return one.shape == other.shape and all(
        torch.equal(one._unread[0].read("cpu", *span), other._unread[0].read("cpu", *span)) for span in spans
    )


def _carry_out(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    store = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Unread))._unread[1]
    real_args, real_kwargs = tree_map_only(Unread, Unread.read, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if func._schema.is_mutable:
        if not isinstance(args[0], Unread):
            return result
        if real_args[0].shape == args[0].shape and torch.equal(real_args[0], args[0].read()):
            return args[0]  # Some models set a padding row to the zeros that it has already.
        if args[0]._base is not None or real_args[0].shape != args[0].shape:
            raise NotImplementedError(f"transformers edits part of a weight with {func} as it loads this model.")
        args[0]._unread = store.put(real_args[0].view(-1)), store
        return args[0]

    def stored(tensor: Tensor) -> Tensor:
        if tensor.nbytes < _WORTH_STORING and not func.is_view:
            return tensor
        return Unread.of(store.put(tensor.contiguous().view(-1)), tensor.shape, store)

    return tree_map_only(Tensor, stored, result)
