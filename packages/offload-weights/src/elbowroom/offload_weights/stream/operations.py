"""Handlers that run a PyTorch operator whose arguments include streamed tensors."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..private_api import TO_COPY, UNSAFE_VIEW, decompose, is_composite, schema_of, shares_storage
from ..tiers.backing import release_freed_memory
from . import piecewise
from .addresses import release_copies
from .binding import BoundTensor, flat, is_dense
from .window import Weight

aten = torch.ops.aten
_COMPARED_AT_ONCE = 2**20  # `torch.equal` reads this many elements at a time.
# These operators update running statistics in place, although their schemas do not say so.
_BATCH_NORMS = aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default

_Options = dict[str, Any]
_Handler = Callable[[Any, Any, _Options], Any]


@cache
def handler(func: Any) -> _Handler:
    """Choose the function that runs the operator `func` on streamed tensors."""
    general = _general_handler(func)
    if func in piecewise.HANDLERS:
        return partial(_prefer, piecewise.HANDLERS[func], general)
    is_foreach = func.overloadpacket.__name__.startswith(("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd"))
    # A `scalars` tensor has an element for each list entry, so such a call cannot be split.
    has_scalars = any(
        argument.name == "scalars" and str(argument.type) == "Tensor" for argument in schema_of(func).arguments
    )
    return partial(_one_by_one, general) if is_foreach and not has_scalars else general


def _prefer(special: _Handler, general: _Handler, func: Any, args: Any, kwargs: _Options) -> Any:
    result = special(func, args, kwargs)
    return general(func, args, kwargs) if result is NotImplemented else result


def _one_by_one(general: _Handler, func: Any, args: Any, kwargs: _Options) -> Any:
    """Run an operator on lists of tensors for one entry at a time, because all entries would not fit together."""
    if len(args[0]) <= 1 or any(type(arg) is list and len(arg) not in (0, len(args[0])) for arg in args):
        return general(func, args, kwargs)
    results = [
        func(*(arg[index : index + 1] if type(arg) is list else arg for arg in args), **kwargs)
        for index in range(len(args[0]))
    ]
    return [result for (result,) in results] if schema_of(func).returns else None


def _general_handler(func: Any) -> _Handler:
    name, arguments = func.overloadpacket.__name__, schema_of(func).arguments
    if func in _SPECIAL:
        return _SPECIAL[func]
    if torch.Tag.inplace_view in func.tags:
        return _refuse
    if schema_of(func).is_mutable or func in _BATCH_NORMS:
        return _edit
    if func.namespace != "aten":
        return _compute
    if arguments[0].alias_info is not None:
        # A composite such as `reshape` may return a view or a copy. It arrives undecomposed only in inference mode.
        return decompose if is_composite(func) else _view
    is_factory = name.endswith("_like") or name.startswith("new_")
    return _create if is_factory and any(argument.name == "device" for argument in arguments) else _compute


def _compute(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run an operator that only reads its weights, by loading them into the window. This is the general case."""
    streamed: list[BoundTensor] = []
    _map_streamed((args, tuple(kwargs.values())) if kwargs else args, streamed.append)
    window = streamed[0]._binding.weight.window
    bindings = [b for tensor in streamed if (b := tensor._binding).weight.window is window and b.stop > b.first]
    release_copies()
    with window.lock:
        loaded = window.fetch([(binding.weight, binding.first, binding.stop) for binding in bindings])
        views = {b: b.view_of(values, b.first) for b, values in zip(bindings, loaded, strict=True)}
        result = _call(func, args, kwargs, lambda arg: views[arg._binding] if arg._binding in views else arg.read())
        return _without_aliases(result, loaded)


def _multiply(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run `mm`. This is a fast path, because every linear layer calls it."""
    inputs, weight = args
    if type(inputs) is not Tensor or not weight.numel():
        return _compute(func, args, kwargs)
    binding = weight._binding
    release_copies()
    with binding.weight.window.lock:
        (values,) = binding.weight.window.fetch([(binding.weight, binding.first, binding.stop)])
        return torch.mm(inputs, binding.view_of(values, binding.first))


def _call(func: Any, args: Any, kwargs: _Options, change: Callable[[BoundTensor], Any] = BoundTensor.read) -> Any:
    """Call `func` with `change` applied to every streamed argument. By default they are read outside the window."""
    return func(*_map_streamed(args, change), **{name: _map_streamed(value, change) for name, value in kwargs.items()})


def _map_streamed(value: Any, change: Callable[[BoundTensor], Any]) -> Any:
    """Apply `change` to every streamed tensor in nested lists and tuples."""
    if type(value) in (list, tuple):
        return [_map_streamed(item, change) for item in value]
    return change(value) if isinstance(value, BoundTensor) else value


def _without_aliases(result: Any, loaded: list[Tensor]) -> Any:
    """Clone any result that shares the window's memory, which is soon reused. Some operators return their input."""
    if isinstance(result, Tensor):
        return result.clone() if any(shares_storage(result, values) for values in loaded) else result
    return type(result)([_without_aliases(x, loaded) for x in result]) if isinstance(result, list | tuple) else result


def _view(func: Any, args: Any, kwargs: _Options) -> Any:
    """Make a streamed view without reading any values. Using the view later reads only its part of the weight."""
    if not isinstance(base := args[0], BoundTensor):
        return _call(func, args, kwargs)
    result = _call(func, args, kwargs, _on_meta)
    metas = [result] if isinstance(result, Tensor) else result
    if any(meta.is_neg() or meta.is_conj() for meta in metas):
        return _call(func, args, kwargs)
    views = [_view_of(base, meta.dtype, meta.shape, meta.stride(), meta.storage_offset()) for meta in metas]
    return views[0] if isinstance(result, Tensor) else views


def _transpose(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run `t`. This is a fast path, because every linear layer calls it."""
    binding = args[0]._binding
    if len(binding.shape) != 2:
        return _view(func, args, kwargs)
    return _view_of(args[0], binding.dtype, binding.shape[::-1], binding.strides[::-1], binding.offset)


def _view_of(base: BoundTensor, *geometry: Any) -> BoundTensor:
    """Make a streamed view of `base` with the given dtype, shape, strides and offset."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return base.of(base._binding.weight, *geometry)
    with torch.inference_mode(base.is_inference()):  # A view is an inference tensor only if its base is.
        return base.of(base._binding.weight, *geometry)


def _on_meta(tensor: BoundTensor) -> Tensor:
    """Return a meta tensor with the same dtype, shape, strides and offset."""
    weight = tensor._binding.weight
    return tensor._binding.view_of(torch.empty(weight.numel, dtype=weight.dtype, device="meta"), 0)


def _create(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run a factory such as `zeros_like`, which needs a weight's shape or dtype but not its values."""
    if not isinstance(args[0], BoundTensor) or any(isinstance(arg, Tensor) for arg in args[1:]):
        return _compute(func, args, kwargs)
    return func(_on_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or args[0].device})


def _cast(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run `to`. A dtype cast that autograd may save, as under autocast, stays streamed and so holds no memory."""
    tensor, binding = args[0], args[0]._binding
    dtype: Any = kwargs.get("dtype")
    unchanged = {"device": tensor.device, "layout": torch.strided, "memory_format": torch.preserve_format}
    is_only_cast = all(kwargs.get(name) in (None, value) for name, value in (unchanged | {"pin_memory": False}).items())
    is_as_stored = binding.dtype == binding.weight.dtype == binding.weight.source.dtype and is_dense(tensor)
    may_be_lazy = is_only_cast and is_as_stored and dtype is not None and dtype.is_floating_point
    if may_be_lazy and (lazy := binding.weight.cast(dtype, tensor.requires_grad)) is not None:
        return tensor.of(lazy, dtype, binding.shape, binding.strides, binding.offset)
    fits = tensor.numel() * tensor.itemsize <= binding.weight.window.stats.window_bytes
    return _compute(func, args, kwargs) if fits else _call(func, args, kwargs)


def _clone(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run `clone` by reading into new memory, which needs no space in the window."""
    values = args[0].read()
    is_whole = values.untyped_storage().nbytes() == values.nbytes and is_dense(values)
    values = values if is_whole and not kwargs else func(values, **kwargs)
    if (clones := args[0]._binding.weight.window.clones) is None or not values.numel():
        return values
    release_freed_memory()  # Each earlier clone has left a hole in glibc's heap.
    weight = Weight(clones, clones.store.put(flat(values)), args[0]._binding.weight.name)
    return args[0].of(weight, values.dtype, values.shape, values.stride(), 0)


def _edit(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run an in-place operator on a copy, which then replaces the weight's source. So a failure changes nothing."""
    arguments = schema_of(func).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    targets: list[BoundTensor] = []
    for argument in arguments:
        is_statistic = argument.name.startswith("running_") and given.get("training")
        if is_statistic or (argument.alias_info is not None and argument.alias_info.is_write):
            _map_streamed(given.get(argument.name), targets.append)
    if not targets:
        return _call(func, args, kwargs) if func is aten.copy_.default else _compute(func, args, kwargs)
    copies = {weight: weight.read() for weight in {target._binding.weight for target in targets}}
    pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def materialize(tensor: BoundTensor) -> Tensor:
        copy = copies.get(tensor._binding.weight)
        values = tensor.read() if copy is None else tensor._binding.view_of(copy, 0)
        pairs[id(values)] = tensor, values
        return values

    result = _call(func, args, kwargs, materialize)
    if any(tensor.shape != values.shape for tensor, values in pairs.values()):
        _refuse(func, args, kwargs)
    for weight, copy in copies.items():
        weight.write(copy)
    if isinstance(result, tuple):
        return tuple(pairs.get(id(item), (item,))[0] for item in result)
    return pairs.get(id(result), (result,))[0]


def _refuse(func: Any, args: Any, kwargs: _Options) -> Any:
    raise NotImplementedError(
        f"`{func.overloadpacket.__name__}` would change a streamed weight's shape or storage in place, or share it. "
        "Assign to its `data`, or call the handle's `remove()` first."
    )


def _set(func: Any, args: Any, kwargs: _Options) -> Any:
    """Allow `set_` only from a weight to itself, which registering a parametrization does."""
    return args[0] if args[0] is args[1] else _refuse(func, args, kwargs)


def _look_up(func: Any, args: Any, kwargs: _Options) -> Any:
    """Run an embedding lookup or row indexing, and read only the requested rows."""
    table, indices = args[0], _row_indices(func, *args[1:])
    if indices is None or indices.dtype not in (torch.int32, torch.int64) or not _is_lookup_table(table):
        return _compute(func, args, kwargs)
    rows, positions = _map_streamed(indices, BoundTensor.read).cpu().unique(return_inverse=True)
    weight = table._binding.weight
    if len(rows) and (rows[0] < 0 or rows[-1] >= len(table)):
        if func is aten.index.Tensor:  # Indexing also accepts negative indices.
            return _compute(func, args, kwargs)
        raise IndexError(f"index out of range in self: {weight.name} has {len(table)} rows")
    values = weight.source.rows(table.numel() // len(table), rows.long()).to(table.device, table.dtype)
    weight.window.stats.loaded_bytes += values.nbytes
    weight.window.count_transfer(weight.source.stored_bytes(0, values.numel()))
    return values.index_select(0, positions.reshape(-1).to(table.device)).view(*indices.shape, *table.shape[1:])


def _row_indices(func: Any, first: Any, *others: Any) -> Any:
    """Return the row indices among a lookup's arguments, or None if it does not select whole rows."""
    if func is aten.index_select.default:
        return others[0] if first == 0 and others[0].ndim == 1 else None
    if func is aten.index.Tensor:
        return first[0] if len(first) == 1 else None
    return first


def _is_lookup_table(tensor: Tensor) -> bool:
    """Tell whether a tensor is a whole, contiguous streamed weight whose rows can be read one by one."""
    if not isinstance(tensor, BoundTensor) or tensor.ndim < 2 or not tensor.is_contiguous():
        return False
    weight = tensor._binding.weight
    return tensor.dtype == weight.dtype and tensor.numel() == weight.numel and len(weight.source.runs) == 1


def _equal(func: Any, args: Any, kwargs: _Options) -> Any:
    """Compare two tensors chunk by chunk, because loading both would need twice the space."""
    one, other = args
    if one.shape != other.shape or not (one.is_contiguous() and other.is_contiguous() and one.numel()):
        return one.shape == other.shape and _call(func, args, kwargs)
    parts = zip(one.view(-1).split(_COMPARED_AT_ONCE), other.view(-1).split(_COMPARED_AT_ONCE), strict=True)
    return all(_call(func, pair, kwargs) for pair in parts)


_SPECIAL: dict[Any, _Handler] = {
    aten.t.default: _transpose,
    aten.mm.default: _multiply,
    UNSAFE_VIEW: _view,
    TO_COPY: _cast,
    aten.clone.default: _clone,
    aten.embedding.default: _look_up,
    aten.index_select.default: _look_up,
    aten.index.Tensor: _look_up,
    aten.equal.default: _equal,
    aten.set_.source_Tensor: _set,
    aten.is_pinned.default: lambda *_: False,
    aten.record_stream.default: lambda *_: None,
    aten.is_same_size.default: lambda _, args, __: args[0].shape == args[1].shape,
}
