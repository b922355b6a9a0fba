"""Several projections as one step of autograd, which keeps less than its parts would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import backend_for, reference
from ..backends.interface import Backend
from ..ops import autocast
from .projection import Kept, Projection, Settings, Tensors

_COUNT = len(Tensors._fields)


def project(x: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
    """Each projection of `x`. Backward keeps `x` once."""
    return [out.view(*x.shape[:-1], out.shape[1]) for out in _apply(_Projections, x, projections, None)]


def gated_mlp(x: Tensor, gate: Projection, up: Projection, down: Projection, activation: str) -> Tensor:
    """`down(activation(gate(x)) * up(x))`. Of the four wide tensors inside, backward keeps two."""
    out: Tensor = _apply(_GatedMLP, x, (gate, up, down), activation)
    return out.view(*x.shape[:-1], out.shape[1])


def _apply(function: Any, x: Tensor, projections: Sequence[Projection], activation: str | None) -> Any:
    rows = autocast(x).reshape(-1, x.shape[-1])
    tensors = [tensor for projection in projections for tensor in projection.tensors]
    with torch.autocast(x.device.type, enabled=False):
        return function.apply([projection.settings for projection in projections], activation, rows, *tensors)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: list[Settings], _: None, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        outs, kept = zip(*(projection.forward(x) for projection in _projections(settings, tensors)), strict=True)
        needs_x = any(Tensors(*wanted).down for wanted in _split(ctx.needs_input_grad[3:], _COUNT))
        _save(ctx, settings, tensors, kept, x if needs_x else None)
        ctx.set_materialize_grads(False)  # an output may go unused
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        projections, kept, wanted, (x,) = _restore(ctx)
        with torch.autocast(projections[0].tensors.weight.device.type, enabled=False):
            return None, None, *_backward_of_shared_input(ctx, x, grads, projections, kept, wanted)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: list[Settings], activation: str, x: Tensor, *tensors: Any) -> Tensor:
        gate, up, down = _projections(settings, tensors)
        (gates, gate_kept), (ups, up_kept) = gate.forward(x), up.forward(x)
        out, down_kept = down.forward(_backend(x).gated(gates, ups, activation))
        _save(ctx, settings, tensors, (gate_kept, up_kept, down_kept), x, gates, ups)
        ctx.activation = activation
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        projections, kept, wanted, (x, gates, ups) = _restore(ctx)
        with torch.autocast(x.device.type, enabled=False):
            hidden = _backend(x).gated(gates, ups, ctx.activation) if Tensors(*wanted[2]).down else None
            hidden_grad, down_grads = projections[2].backward(grad, hidden, kept[2], True, wanted[2])
            assert hidden_grad is not None
            del hidden
            grads = _backend(x).gated_backward(hidden_grad.to(x.dtype), gates, ups, ctx.activation)
            del hidden_grad
            return None, None, *_backward_of_shared_input(ctx, x, grads, projections, kept, wanted), *down_grads


def _backward_of_shared_input(
    ctx: Any,
    x: Tensor | None,
    grads: Sequence[Tensor | None],
    projections: Sequence[Projection],
    kept: Sequence[Kept],
    wanted: Sequence[Sequence[bool]],
) -> list[Tensor | None]:
    """The gradient of `x`, then those of the tensors of the first projections: one for each of `grads`."""
    total: Tensor | None = None
    others: list[Tensor | None] = []
    for index, grad in enumerate(grads):
        if grad is None:
            others += [None] * _COUNT
            continue
        x_grad, own = projections[index].backward(grad, x, kept[index], ctx.needs_input_grad[2], wanted[index])
        total = x_grad if total is None or x_grad is None else total.add_(x_grad)
        others += own
    return [total, *others]


def _save(ctx: Any, settings: list[Settings], tensors: Sequence[Any], kept: Sequence[Kept], *others: Any) -> None:
    ctx.settings = settings
    ctx.save_for_backward(*tensors, *(tensor for each in kept for tensor in each), *others)


def _restore(ctx: Any) -> tuple[list[Projection], list[Kept], list[Any], Sequence[Any]]:
    saved, count = ctx.saved_tensors, len(ctx.settings)
    first_kept, first_other = count * _COUNT, count * (_COUNT + len(Kept._fields))
    kept = [Kept(*each) for each in _split(saved[first_kept:first_other], len(Kept._fields))]
    wanted = _split(ctx.needs_input_grad[3:], _COUNT)
    return _projections(ctx.settings, saved[:first_kept]), kept, wanted, saved[first_other:]


def _projections(settings: list[Settings], tensors: Sequence[Any]) -> list[Projection]:
    return [Projection(Tensors(*own), each) for own, each in zip(_split(tensors, _COUNT), settings, strict=True)]


def _split(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _backend(x: Tensor) -> Backend:
    return reference if x.dtype == torch.float64 else backend_for(x.device)
