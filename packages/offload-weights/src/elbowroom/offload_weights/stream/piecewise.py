"""Operators that never hold a whole streamed tensor: those that accumulate, clip and load gradients and weights.

A handler here returns `NotImplemented` for arguments that it does not cover, and the general handler runs instead.
"""

from typing import Any

import torch
from torch import Tensor

from ..tiers.buffer import pieces
from .binding import BoundTensor, flat, is_dense
from .gradient import Gradient
from .mutable import MutableWeight
from .window import Weight

aten = torch.ops.aten


def whole_weight(tensor: Any) -> Weight | None:
    """Return the weight that `tensor` views in full, or None if it is not streamed or views only a part."""
    return tensor._binding.weight if isinstance(tensor, BoundTensor) and tensor.is_whole() else None


def has_same_layout(one: Tensor, other: Tensor) -> bool:
    """Tell whether two tensors are dense, and have their elements in the same order in memory."""
    if one.shape != other.shape or one.layout != torch.strided or other.layout != torch.strided:
        return False
    steps = zip(one.shape, one.stride(), other.stride(), strict=True)
    return is_dense(one) and all(size == 1 or step == other_step for size, step, other_step in steps)


def read_piece(dense: Tensor, first: int, stop: int) -> Tensor:
    """Return elements `first:stop` of a plain or streamed tensor, in memory order, on the CPU. They may be a view."""
    if (weight := whole_weight(dense)) is not None:
        return weight.read_piece(first, stop)
    piece = flat(dense)[first:stop]
    return (piece.read() if isinstance(piece, BoundTensor) else piece).cpu()


def write_piece(dense: Tensor, first: int, values: Tensor) -> None:
    """Overwrite a plain or streamed tensor's elements from `first` on, in memory order."""
    if isinstance(weight := whole_weight(dense), MutableWeight):
        weight.write_piece(first, values.to(dense.dtype))
        return
    target = flat(dense)[first : first + len(values)]
    if type(target) is not Tensor or not target.is_cpu or target.data_ptr() != values.data_ptr():
        target.copy_(values)


def _add(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target, other = args
    if not isinstance(gradient := whole_weight(target), Gradient) or kwargs or type(other) is not Tensor:
        return NotImplemented
    if (other.shape, other.dtype, other.device, other.layout) != (
        target.shape,
        target.dtype,
        target.device,
        target.layout,
    ):
        return NotImplemented
    gradient.add(flat(other if has_same_layout(target, other) else torch.empty_like(target).copy_(other)))
    return target


def _scale(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target, factor = args
    if type(factor) is Tensor and factor.ndim == 0 and factor.is_floating_point():
        factor = factor.to("cpu", copy=True)
    elif not isinstance(factor, int | float):
        return NotImplemented
    if not isinstance(gradient := whole_weight(target), Gradient):
        return NotImplemented
    operation = torch.mul if func.overloadpacket is aten.mul_ else torch.div
    gradient.transform(lambda values: operation(values, factor))
    return target


def _zero(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(gradient := whole_weight(args[0]), Gradient):
        return NotImplemented
    gradient.zero()
    return args[0]


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target, source = args[:2]
    is_writable = not isinstance(target, BoundTensor) or isinstance(whole_weight(target), MutableWeight)
    is_readable = not isinstance(source, BoundTensor) or source.is_whole()
    if not (is_writable and is_readable and isinstance(source, Tensor) and has_same_layout(target, source)):
        return NotImplemented
    if target.is_meta or source.is_meta:
        return NotImplemented
    for first, stop in pieces(target.numel()):
        write_piece(target, first, read_piece(source, first, stop))
    return target


def _norm(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Take the norm of a whole gradient as the norm of its pieces' norms."""
    tensor, order = args[0], args[1] if len(args) > 1 else 2
    if not isinstance(gradient := whole_weight(tensor), Gradient) or len(args) > 2 or order <= 0:
        return NotImplemented
    dtype = kwargs.get("dtype") or tensor.dtype
    wide = torch.promote_types(dtype, torch.float32)
    norms = [func(gradient.read_piece(*piece), order, dtype=wide) for piece in pieces(gradient.numel)]
    return func(torch.stack(norms), order).to(tensor.device, dtype)


HANDLERS = {
    aten.add_.Tensor: _add,
    aten.mul_.Tensor: _scale,
    aten.mul_.Scalar: _scale,
    aten.div_.Tensor: _scale,
    aten.div_.Scalar: _scale,
    aten.zero_.default: _zero,
    aten.copy_.default: _copy,
    aten.linalg_vector_norm.default: _norm,
}
