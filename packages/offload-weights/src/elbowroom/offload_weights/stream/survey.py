"""Which of a model's parameters may be streamed, and what must stay."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..tiers.source import Source
from .binding import BoundTensor, is_dense, reach
from .plan import Item


@dataclass
class Candidate:
    name: str
    parameters: list[Tensor]  # several, if they were tied through their `data`
    item: Item
    source: Source | None  # if its values are not in the parameter
    is_idle: bool  # It always leaves the device, and the window has no room for it.


class Survey(NamedTuple):
    candidates: list[Candidate]
    fixed: list[Tensor]  # parameters and buffers that stay in any case
    to_freeze: list[Tensor]

    @property
    def fixed_bytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for tensor in self.fixed)


def survey(
    model: nn.Module, sources: Mapping[int, Source], freeze_all: bool = False, idle: Sequence[str] = ()
) -> Survey:
    """`sources` has, by `id`, the values of tensors that have none of their own. `idle` names modules."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Only a `torch.nn.Module` can be streamed, not a {type(model).__name__}.")
    named = dict(model.named_parameters())
    for name, tensor in [*named.items(), *model.named_buffers()]:
        if isinstance(tensor, BoundTensor):
            raise ValueError(f"{name} is streamed already. Call `streaming_handle(model).remove()` first.")
        if nn.parameter.is_lazy(tensor) or (tensor.is_meta and id(tensor) not in sources):
            raise ValueError(f"{name} has no values, as it is lazy or on the meta device. See `load_streamed`.")
    # What cannot be trained in any case says nothing of what the user means to train.
    freeze_all = freeze_all or all(each.requires_grad for each in named.values() if each.is_floating_point())
    owners = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)

    movable = {
        name: parameter
        for name, parameter in named.items()
        if (freeze_all or not parameter.requires_grad)
        and (is_dense(parameter) if id(parameter) in sources else _is_plain(parameter))
        and parameter.numel()
        and not parameter.is_complex()
        and not any(isinstance(owner, nn.RNNBase) for owner in owners[id(parameter)])  # cuDNN takes all of its at once
    }
    others = [*(each for name, each in named.items() if name not in movable), *model.buffers()]
    candidates, idle_modules = [], _modules_under(model, idle)
    for names in _groups(movable, others, sources):
        own: list[Tensor] = [movable.pop(name) for name in names]
        users = [owner for parameter in own for owner in owners[id(parameter)]]
        is_table = all(isinstance(user, nn.Embedding) and user.max_norm is None for user in users)
        item = Item(own[0].numel() * own[0].itemsize, id(users[-1]), is_table and own[0].is_contiguous())
        candidates.append(Candidate(names[0], own, item, sources.get(id(own[0])), idle_modules.issuperset(users)))
    to_freeze: list[Tensor] = [each for each in named.values() if each.requires_grad] if freeze_all else []
    return Survey(candidates, [*others, *movable.values()], to_freeze)


def _modules_under(model: nn.Module, names: Sequence[str]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for name in [names] if isinstance(names, str) else names:
        try:
            found.update(model.get_submodule(name).modules())
        except AttributeError:
            raise ValueError(f"`idle` has {name!r}, which is no module of {type(model).__name__}.") from None
    return found


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and _has_memory(tensor) and is_dense(tensor) and not tensor.is_neg()


def _has_memory(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested) and tensor.numel() > 0


def _groups(movable: Mapping[str, Tensor], others: list[Tensor], sources: Mapping[int, Source]) -> list[list[str]]:
    """Names with the same memory, in the model's order. Any that overlap something else are left out, and so stay."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, tensor in movable.items():
        groups[name if id(tensor) in sources else (*_span(tensor), tensor.dtype)].append(name)
    spans = [(key[:3], key) for key in groups if isinstance(key, tuple)]
    spans += [(_span(tensor), ()) for tensor in others if id(tensor) not in sources and _has_memory(tensor)]
    furthest, its_key = ("", 0), None
    for (device, start, end), key in sorted(spans, key=lambda each: each[0]):
        if (device, start) < furthest:
            groups.pop(key, None)
            groups.pop(its_key, None)
        if (device, end) > furthest:
            furthest, its_key = (device, end), key
    return list(groups.values())


def _span(tensor: Tensor) -> tuple[str, int, int]:
    start = tensor.data_ptr()
    return str(tensor.device), start, start + reach(tensor.shape, tensor.stride()) * tensor.itemsize
