"""Autograd functions that fuse several projections, and save less for backward than separate layers would.

Autograd only tracks tensors that are direct arguments, so all projections' `Tensors` are passed as one flat list.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import backend_for, reference
from ..ops import autocast
from .projection import Projection, Saved, Settings, Tensors

_TENSOR_COUNT = len(Tensors._fields)


def project(x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    """Apply each projection to `x`, saving `x` only once for backward."""
    return [out.view(*x.shape[:-1], out.shape[1]) for out in _apply(_Projections, x, projections, None)]


def gated_mlp(x: Tensor, gate_up_down: Sequence[Projection], activation: str) -> Tensor:
    """Compute `down(activation(gate(x)) * up(x))`, saving two of its four intermediate tensors for backward."""
    out: Tensor = _apply(_GatedMLP, x, gate_up_down, activation)
    return out.view(*x.shape[:-1], out.shape[1])


def _apply(function: Any, x: Tensor, projections: Sequence[Projection], activation: str | None) -> Any:
    """Flatten `x` to rows and the projections to tensors, and call an autograd function with autocast off."""
    rows = autocast(x).reshape(-1, x.shape[-1])
    tensors = [tensor for projection in projections for tensor in projection.tensors]
    with torch.autocast(x.device.type, enabled=False):
        return function.apply([projection.settings for projection in projections], activation, rows, *tensors)


class _Projections(torch.autograd.Function):
    """Several projections of the same input."""

    @staticmethod
    def forward(ctx: Any, settings: list[Settings], _: None, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        outs, saved = zip(*(projection.forward(x) for projection in _projections(settings, tensors)), strict=True)
        needs_x = any(needs_grad.down for needs_grad in _group(ctx.needs_input_grad[3:]))
        _save(ctx, settings, tensors, saved, x if needs_x else None)
        ctx.set_materialize_grads(False)  # Some outputs may be unused.
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        projections, saved, needs_grad, (x,) = _restore(ctx)
        with torch.autocast(projections[0].tensors.weight.device.type, enabled=False):
            return None, None, *_shared_backward(ctx.needs_input_grad[2], x, grads, projections, saved, needs_grad)


class _GatedMLP(torch.autograd.Function):
    """A gated MLP that recomputes its activation and product in backward."""

    @staticmethod
    def forward(ctx: Any, settings: list[Settings], activation: str, x: Tensor, *tensors: Any) -> Tensor:
        gate, up, down = _projections(settings, tensors)
        (gates, gate_saved), (ups, up_saved) = gate.forward(x), up.forward(x)
        out, down_saved = down.forward(_backend(x).gated(gates, ups, activation))
        _save(ctx, settings, tensors, (gate_saved, up_saved, down_saved), x, gates, ups)
        ctx.activation = activation
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        projections, saved, needs_grad, (x, gates, ups) = _restore(ctx)
        with torch.autocast(x.device.type, enabled=False):
            hidden = _backend(x).gated(gates, ups, ctx.activation) if needs_grad[2].down else None
            hidden_grad, down_grads = projections[2].backward(grad, hidden, saved[2], True, needs_grad[2])
            assert hidden_grad is not None
            del hidden
            grads = _backend(x).gated_backward(hidden_grad.to(x.dtype), gates, ups, ctx.activation)
            del hidden_grad
            gate_up_grads = _shared_backward(ctx.needs_input_grad[2], x, grads, projections, saved, needs_grad)
            return None, None, *gate_up_grads, *down_grads


def _shared_backward(
    needs_x_grad: bool,
    x: Tensor | None,
    grads: Sequence[Tensor | None],
    projections: Sequence[Projection],
    saved: Sequence[Saved],
    needs_grad: Sequence[Tensors],
) -> list[Tensor | None]:
    """Return the gradient of `x`, followed by the tensor gradients of the first `len(grads)` projections."""
    total: Tensor | None = None
    others: list[Tensor | None] = []
    for index, grad in enumerate(grads):
        if grad is None:
            others += [None] * _TENSOR_COUNT
            continue
        x_grad, tensor_grads = projections[index].backward(grad, x, saved[index], needs_x_grad, needs_grad[index])
        total = x_grad if total is None or x_grad is None else total.add_(x_grad)
        others += tensor_grads
    return [total, *others]


def _save(ctx: Any, settings: list[Settings], tensors: Sequence[Any], saved: Sequence[Saved], *others: Any) -> None:
    ctx.settings = settings
    ctx.save_for_backward(*tensors, *(tensor for group in saved for tensor in group), *others)


def _restore(ctx: Any) -> tuple[list[Projection], list[Saved], list[Tensors], Sequence[Any]]:
    """Undo `_save`. Return the projections, their `Saved` tensors, their needs-grad flags and the other tensors."""
    flat, count = ctx.saved_tensors, len(ctx.settings)
    first_saved, first_other = count * _TENSOR_COUNT, count * (_TENSOR_COUNT + len(Saved._fields))
    saved = _group(flat[first_saved:first_other], Saved)
    needs_grad = _group(ctx.needs_input_grad[3:])
    return _projections(ctx.settings, flat[:first_saved]), saved, needs_grad, flat[first_other:]


def _projections(settings: list[Settings], tensors: Sequence[Any]) -> list[Projection]:
    return list(map(Projection, _group(tensors), settings))


def _group(values: Sequence[Any], record: Any = Tensors) -> list[Any]:
    """Split a flat list into consecutive named tuples of the type `record`."""
    size = len(record._fields)
    return [record(*values[start : start + size]) for start in range(0, len(values), size)]


def _backend(x: Tensor) -> ModuleType:
    return reference if x.dtype == torch.float64 else backend_for(x.device)
