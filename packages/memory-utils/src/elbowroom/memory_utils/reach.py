"""The parameters that a call can be seen to reach."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_DEPTH = 3  # a lambda, its trainer, and that one's model
_WIDTH = 64  # items of a container. A longer one holds data


def parameters_in(roots: Iterable[object]) -> list[Tensor]:
    tensors = (each for holder in holders_in(roots) for each in _tensors(holder))
    return list(
        {id(each): each for each in tensors if each.requires_grad and each.is_leaf and not each.is_inference()}.values()
    )


def holders_in(roots: Iterable[object]) -> Iterator[object]:
    """Tensors, modules and optimisers: given, or in containers, attributes, closures and named globals."""
    seen: dict[int, object] = {}
    level = list(roots)
    for _ in range(_DEPTH + 1):
        level, current = [], level
        for each in current:
            kind = type(each)  # as `isinstance` would run a proxy's code
            if id(each) in seen or issubclass(kind, str | int | float | type | ModuleType):
                continue
            seen[id(each)] = each
            if issubclass(kind, Tensor | nn.Module | torch.optim.Optimizer):
                yield each
            else:
                level.extend(_members(each))


def _tensors(holder: Any) -> Iterable[Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    return [holder] if isinstance(holder, Tensor) else (own for group in holder.param_groups for own in group["params"])


def _members(holder: Any) -> Iterator[object]:
    kind = type(holder)
    if kind is FunctionType:
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from (holder.__globals__.get(name) for name in _names(holder.__code__))
        yield from holder.__defaults__ or ()
    elif kind is MethodType:
        yield from (holder.__self__, holder.__func__)
    elif kind is partial:
        yield from (holder.func, *holder.args, *holder.keywords.values())
    elif issubclass(kind, dict):
        yield from islice(dict.values(holder), _WIDTH)
    elif issubclass(kind, list | tuple):
        yield from islice(holder, _WIDTH)
    else:
        slots = [name for own in kind.__mro__ if "__slots__" in vars(own) for name in vars(own)]
        for name in slots:
            if type(inspect.getattr_static(kind, name)) is MemberDescriptorType:
                yield getattr(holder, name, None)
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(holder, "__dict__").values())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
