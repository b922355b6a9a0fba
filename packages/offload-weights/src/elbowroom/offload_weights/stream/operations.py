"""Running an operation that has streamed tensors among its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .addresses import release_copies
from .binding import BoundTensor, is_dense

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COMPARED_AT_ONCE = 2**20  # elements
# They update their statistics, and do not say so.
_BATCH_NORMS = aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default

_Options = dict[str, Any]
_Handler = Callable[[Any, Any, _Options], Any]


@cache
def handler(func: Any) -> _Handler:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    if func in _SPECIAL:
        return _SPECIAL[func]
    if torch.Tag.inplace_view in func.tags:
        return _refuse
    if func._schema.is_mutable or func in _BATCH_NORMS:
        return _edit
    if func.namespace != "aten":
        return _compute
    if arguments[0].alias_info is not None:
        return _decompose if func.has_kernel_for_dispatch_key(_COMPOSITE) else _view
    is_factory = name.endswith("_like") or name.startswith("new_")
    return _create if is_factory and any(each.name == "device" for each in arguments) else _compute


def _compute(func: Any, args: Any, kwargs: _Options) -> Any:
    """The general way, for an operation that only reads its weights."""
    found: list[BoundTensor] = []
    _replace((args, tuple(kwargs.values())) if kwargs else args, found.append)
    window = found[0]._binding.weight.window
    own = [each for tensor in found if (each := tensor._binding).weight.window is window and each.last > each.first]
    release_copies()
    with window.lock:
        brought = window.bring([(each.weight, each.first, each.last) for each in own])
        views = {each: each.view_of(values, each.first) for each, values in zip(own, brought, strict=True)}
        result = _call(func, args, kwargs, lambda each: views[each._binding] if each._binding in views else each.read())
        return _apart(result, brought)


def _multiply(func: Any, args: Any, kwargs: _Options) -> Any:
    """Every linear layer's second step, so it has a short cut."""
    inputs, weight = args
    if type(inputs) is not Tensor or not weight.numel():
        return _compute(func, args, kwargs)
    own = weight._binding
    release_copies()
    with own.weight.window.lock:
        (values,) = own.weight.window.bring([(own.weight, own.first, own.last)])
        return torch.mm(inputs, own.view_of(values, own.first))


def _call(func: Any, args: Any, kwargs: _Options, change: Callable[[BoundTensor], Any]) -> Any:
    return func(*_replace(args, change), **{name: _replace(value, change) for name, value in kwargs.items()})


def _replace(value: Any, change: Callable[[BoundTensor], Any]) -> Any:
    if type(value) in (list, tuple):
        return [_replace(each, change) for each in value]
    return change(value) if isinstance(value, BoundTensor) else value


def _apart(result: Any, brought: list[Tensor]) -> Any:
    """Some operations return their input and do not say so, and the window's memory is soon used again."""
    if isinstance(result, Tensor):
        return result.clone() if any(torch._C._is_alias_of(result, each) for each in brought) else result  # type: ignore[attr-defined]
    return type(result)([_apart(each, brought) for each in result]) if isinstance(result, list | tuple) else result


def _view(func: Any, args: Any, kwargs: _Options) -> Any:
    """It reads nothing, and a use of it reads only its own part."""
    if not isinstance(base := args[0], BoundTensor):
        return _call(func, args, kwargs, BoundTensor.read)
    result = _call(func, args, kwargs, _outline)
    outlines = [result] if isinstance(result, Tensor) else result
    if any(each.is_neg() or each.is_conj() for each in outlines):
        return _call(func, args, kwargs, BoundTensor.read)
    views = [_view_of(base, each.dtype, each.shape, each.stride(), each.storage_offset()) for each in outlines]
    return views[0] if isinstance(result, Tensor) else views


def _transpose(func: Any, args: Any, kwargs: _Options) -> Any:
    """Every linear layer's first step, so it has a short cut."""
    own = args[0]._binding
    if len(own.shape) != 2:
        return _view(func, args, kwargs)
    return _view_of(args[0], own.dtype, own.shape[::-1], own.strides[::-1], own.offset)


def _view_of(base: BoundTensor, *geometry: Any) -> BoundTensor:
    if base.is_inference() == torch.is_inference_mode_enabled():
        return base.of(base._binding.weight, *geometry)
    with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
        return base.of(base._binding.weight, *geometry)


def _outline(tensor: BoundTensor) -> Tensor:
    weight = tensor._binding.weight
    return tensor._binding.view_of(torch.empty(weight.source.numel, dtype=weight.dtype, device="meta"), 0)


def _decompose(func: Any, args: Any, kwargs: _Options) -> Any:
    """Such as `reshape`, which may be a view or a copy. They only come here whole in inference mode."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def _create(func: Any, args: Any, kwargs: _Options) -> Any:
    """It takes a weight's shape or dtype, and not its values."""
    if not isinstance(args[0], BoundTensor) or any(isinstance(each, Tensor) for each in args[1:]):
        return _compute(func, args, kwargs)
    return func(_outline(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or args[0].device})


def _cast(func: Any, args: Any, kwargs: _Options) -> Any:
    """Where autograd may save a cast, as under autocast, that is streamed too."""
    tensor, own, dtype = args[0], args[0]._binding, kwargs.get("dtype")
    unchanged = {"device": tensor.device, "layout": torch.strided, "memory_format": torch.preserve_format}
    is_only_cast = all(kwargs.get(name) in (None, value) for name, value in (unchanged | {"pin_memory": False}).items())
    is_as_stored = own.dtype == own.weight.dtype == own.weight.source.dtype and is_dense(tensor)
    if torch.is_grad_enabled() and is_only_cast and is_as_stored and dtype is not None and dtype.is_floating_point:
        return tensor.of(own.weight.cast(dtype), dtype, own.shape, own.strides, own.offset)
    fits = tensor.numel() * tensor.itemsize <= own.weight.window.stats.window_bytes
    return _compute(func, args, kwargs) if fits else _call(func, args, kwargs, BoundTensor.read)


def _clone(func: Any, args: Any, kwargs: _Options) -> Any:
    """It needs no room in the window."""
    values = args[0].read()
    is_whole = values.untyped_storage().nbytes() == values.nbytes and is_dense(values)
    return values if is_whole and not kwargs else func(values, **kwargs)


def _edit(func: Any, args: Any, kwargs: _Options) -> Any:
    """It runs on a copy, which then becomes the weight's source. So a failure changes nothing."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    targets: list[BoundTensor] = []
    for argument in func._schema.arguments:
        is_statistic = argument.name.startswith("running_") and given.get("training")
        if is_statistic or (argument.alias_info is not None and argument.alias_info.is_write):
            _replace(given.get(argument.name), targets.append)
    if not targets:
        return (
            _call(func, args, kwargs, BoundTensor.read) if func is aten.copy_.default else _compute(func, args, kwargs)
        )
    wholes = {weight: weight.read() for weight in {each._binding.weight for each in targets}}
    pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def real(tensor: BoundTensor) -> Tensor:
        whole = wholes.get(tensor._binding.weight)
        values = tensor.read() if whole is None else tensor._binding.view_of(whole, 0)
        pairs[id(values)] = tensor, values
        return values

    result = _call(func, args, kwargs, real)
    if any(tensor.shape != values.shape for tensor, values in pairs.values()):
        _refuse(func, args, kwargs)
    for weight, whole in wholes.items():
        weight.write(whole)
    if isinstance(result, tuple):
        return tuple(pairs.get(id(each), (each,))[0] for each in result)
    return pairs.get(id(result), (result,))[0]


def _refuse(func: Any, args: Any, kwargs: _Options) -> Any:
    raise NotImplementedError(
        f"`{func.overloadpacket.__name__}` would change a streamed weight's shape or storage in place, or share it. "
        "Assign to its `data`, or call the handle's `remove()` first."
    )


def _set(func: Any, args: Any, kwargs: _Options) -> Any:
    """Registering a parametrization sets a weight to itself."""
    return args[0] if args[0] is args[1] else _refuse(func, args, kwargs)


def _look_up(func: Any, args: Any, kwargs: _Options) -> Any:
    """Only the rows that are asked for are read."""
    table, indices = args[0], _row_indices(func, *args[1:])
    if indices is None or indices.dtype not in (torch.int32, torch.int64) or not _is_table(table):
        return _compute(func, args, kwargs)
    rows, places = _replace(indices, BoundTensor.read).cpu().unique(return_inverse=True)
    weight = table._binding.weight
    if len(rows) and (rows[0] < 0 or rows[-1] >= len(table)):
        if func is aten.index.Tensor:  # which also counts from the end
            return _compute(func, args, kwargs)
        raise IndexError(f"index out of range in self: {weight.name} has {len(table)} rows")
    found = weight.source.rows(table.numel() // len(table), rows.long()).to(table.device, table.dtype)
    weight.window.stats.loaded_bytes += found.nbytes
    return found.index_select(0, places.reshape(-1).to(table.device)).view(*indices.shape, *table.shape[1:])


def _row_indices(func: Any, first: Any, *others: Any) -> Any:
    if func is aten.index_select.default:
        return others[0] if first == 0 and others[0].ndim == 1 else None
    if func is aten.index.Tensor:
        return first[0] if len(first) == 1 else None
    return first


def _is_table(tensor: Tensor) -> bool:
    if not isinstance(tensor, BoundTensor) or tensor.ndim < 2 or not tensor.is_contiguous():
        return False
    weight = tensor._binding.weight
    return tensor.dtype == weight.dtype and tensor.numel() == weight.source.numel and len(weight.source.runs) == 1


def _equal(func: Any, args: Any, kwargs: _Options) -> Any:
    """A piece at a time, as both at once would need twice the room."""
    one, other = args
    if one.shape != other.shape or not (one.is_contiguous() and other.is_contiguous() and one.numel()):
        return one.shape == other.shape and _call(func, args, kwargs, BoundTensor.read)
    parts = zip(one.view(-1).split(_COMPARED_AT_ONCE), other.view(-1).split(_COMPARED_AT_ONCE), strict=True)
    return all(_call(func, pair, kwargs, BoundTensor.read) for pair in parts)


_SPECIAL: dict[Any, _Handler] = {
    aten.t.default: _transpose,
    aten.mm.default: _multiply,
    aten._unsafe_view.default: _view,
    aten._to_copy.default: _cast,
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
