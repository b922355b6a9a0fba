"""Find the modules, optimizers and parameters that a function call can reach, without running it."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_MAX_DEPTH = 3  # This is enough to go from a lambda to a trainer, and on to the trainer's model.
_MAX_ITEMS = 64  # A longer container most likely holds data, so only its first items are searched.


def reachable_parameters(roots: Iterable[object]) -> list[Tensor]:
    """Return the distinct trainable leaf tensors that can be reached from `roots`."""
    tensors = {id(tensor): tensor for holder in reachable_holders(roots) for tensor in _tensors(holder)}
    return [leaf for leaf in tensors.values() if leaf.requires_grad and leaf.is_leaf and not leaf.is_inference()]


def reachable_holders(roots: Iterable[object]) -> Iterator[object]:
    """Yield the tensors, modules and optimizers among `roots`, or in their items, attributes, closures and globals."""
    seen: dict[int, object] = {}
    next_level = list(roots)
    for _ in range(_MAX_DEPTH + 1):
        level, next_level = next_level, []
        for value in level:
            value_type = type(value)  # `isinstance` would run the code of a proxy object.
            if id(value) in seen or issubclass(value_type, str | int | float | type | ModuleType):
                continue
            seen[id(value)] = value
            if issubclass(value_type, Tensor | nn.Module | torch.optim.Optimizer):
                yield value
            else:
                next_level.extend(_members(value))


def _tensors(holder: Any) -> Iterable[Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    if isinstance(holder, Tensor):
        return [holder]
    return (parameter for group in holder.param_groups for parameter in group["params"])


def _members(value: Any) -> Iterator[object]:
    """Yield the objects that `value` refers to directly, without evaluating properties."""
    value_type = type(value)
    if value_type is FunctionType:
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable may not be assigned yet.
                yield cell.cell_contents
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        yield from value.__defaults__ or ()
    elif value_type is MethodType:
        yield from (value.__self__, value.__func__)
    elif value_type is partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(value_type, dict):
        yield from islice(dict.values(value), _MAX_ITEMS)
    elif issubclass(value_type, list | tuple):
        yield from islice(value, _MAX_ITEMS)
    else:
        slots = [name for base in value_type.__mro__ if "__slots__" in vars(base) for name in vars(base)]
        for name in slots:
            if type(inspect.getattr_static(value_type, name)) is MemberDescriptorType:
                yield getattr(value, name, None)
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
