"""Sorting of a model's tensors into those that can be streamed and those that must stay resident."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..tiers.source import Source
from .binding import BoundTensor, is_dense, span_numel
from .plan import SMALL, PlanItem


@dataclass(eq=False)
class Candidate:
    """A weight that can be streamed."""

    name: str
    parameters: list[Tensor]  # There are several if they were tied through their `data`.
    item: PlanItem
    source: Source | None  # This is set if the parameter does not hold the values itself.
    is_idle: bool  # An idle weight is always streamed, and no window space is planned for it.
    is_trainable: bool
    autocast_dtype: torch.dtype | None  # If this is set, the device gets only a copy in this dtype.
    is_oversized: bool = False  # It counts as idle, as it is too large for the window. Each use reads it afresh.

    @property
    def stored_bytes(self) -> int:
        """The room that it takes in a store when it is streamed."""
        if self.source is not None and not self.is_trainable:
            return 0
        return self.item.size + (self.parameters[0].numel() * self.parameters[0].itemsize if self.autocast_dtype else 0)


class Inventory(NamedTuple):
    """A model's tensors, sorted for streaming."""

    candidates: list[Candidate]
    fixed: list[Tensor]  # These parameters and buffers must stay resident.
    to_freeze: list[Tensor]
    sources: Mapping[int, Source]
    to_spill: dict[str, Tensor]  # The gradients of these parameters leave the device.

    @property
    def fixed_bytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for tensor in self.fixed)


def take_inventory(
    model: nn.Module,
    sources: Mapping[int, Source],
    freeze_all: bool = False,
    idle: Sequence[str] = (),
    trainable: bool = False,
    autocast_dtype: torch.dtype | None = None,
) -> Inventory:
    """Sort a model's tensors without changing the model.

    Args:
        model: The model.
        sources: The stored values of tensors that hold none themselves, by the tensor's `id`.
        freeze_all: Whether trainable parameters are frozen and streamed. They also are if no parameter is frozen.
        idle: The names of modules that are not expected to run.
        trainable: Whether trainable parameters are streamed as they are. Nothing is frozen then.
        autocast_dtype: The dtype in which the matrices among those are used.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Only a `torch.nn.Module` can be streamed, not a {type(model).__name__}.")
    if autocast_dtype is not None and not (trainable and autocast_dtype in (torch.bfloat16, torch.float16)):
        raise ValueError("`autocast_dtype` is `torch.bfloat16` or `torch.float16`, and needs `trainable=True`.")
    named = dict(model.named_parameters())
    for name, tensor in [*named.items(), *model.named_buffers()]:
        if isinstance(tensor, BoundTensor):
            raise ValueError(f"{name} is streamed already. Call `streaming_handle(model).remove()` first.")
        if nn.parameter.is_lazy(tensor) or (tensor.is_meta and id(tensor) not in sources):
            raise ValueError(f"{name} has no values, as it is lazy or on the meta device. See `load_streamed`.")
    # Integer parameters can never be trained, so they do not show that the user froze anything.
    has_frozen = any(not weight.requires_grad for weight in named.values() if weight.is_floating_point())
    freeze_all = not trainable and (freeze_all or not has_frozen)
    owners = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)

    movable = {
        name: parameter
        for name, parameter in named.items()
        if (freeze_all or trainable or not parameter.requires_grad)
        and (is_dense(parameter) if id(parameter) in sources else _is_plain(parameter))
        and parameter.numel()
        and not parameter.is_complex()
        and not any(isinstance(owner, nn.RNNBase) for owner in owners[id(parameter)])  # cuDNN needs all RNN weights.
    }
    others = [*(weight for name, weight in named.items() if name not in movable), *model.buffers()]
    candidates, idle_modules = [], _modules_under(model, idle)
    for names in _groups(movable, others, sources):
        is_trainable = trainable and any(movable[name].requires_grad for name in names)
        if is_trainable and len(names) > 1:  # Each of these has a gradient of its own, and updates the shared memory.
            continue
        tied: list[Tensor] = [movable.pop(name) for name in names]
        users = [owner for parameter in tied for owner in owners[id(parameter)]]
        is_embedding = all(isinstance(user, nn.Embedding) and user.max_norm is None for user in users)
        first, is_idle = tied[0], idle_modules.issuperset(users)
        is_autocast = is_trainable and first.ndim > 1 and first.dtype == torch.float32 and not is_embedding
        dtype = autocast_dtype if is_autocast else None
        size = first.numel() * (dtype or first.dtype).itemsize
        item = PlanItem(size, id(users[-1]), is_embedding and first.is_contiguous())
        candidates.append(Candidate(names[0], tied, item, sources.get(id(first)), is_idle, is_trainable, dtype))
    to_freeze: list[Tensor] = [weight for weight in named.values() if weight.requires_grad] if freeze_all else []
    to_spill: dict[str, Tensor] = {
        name: weight
        for name, weight in named.items()
        if trainable
        and weight.requires_grad
        and weight.is_floating_point()
        and weight.numel() * weight.itemsize > SMALL
        if id(weight) in sources or _is_plain(weight)
    }
    return Inventory(candidates, [*others, *movable.values()], to_freeze, sources, to_spill)


def _modules_under(model: nn.Module, names: Sequence[str]) -> set[nn.Module]:
    """Return the named modules and all of their descendants."""
    found: set[nn.Module] = set()
    for name in [names] if isinstance(names, str) else names:
        try:
            found.update(model.get_submodule(name).modules())
        except AttributeError:
            raise ValueError(f"`idle` has {name!r}, which is not a module of {type(model).__name__}.") from None
    return found


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and _has_memory(tensor) and is_dense(tensor) and not tensor.is_neg()


def _has_memory(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested) and tensor.numel() > 0


def _groups(movable: Mapping[str, Tensor], others: list[Tensor], sources: Mapping[int, Source]) -> list[list[str]]:
    """Group the names that share the same memory, in model order, and drop those that overlap any other tensor."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, tensor in movable.items():
        groups[name if id(tensor) in sources else (*_span(tensor), tensor.dtype)].append(name)
    spans = [(key[:3], key) for key in groups if isinstance(key, tuple)]
    spans += [(_span(tensor), ()) for tensor in others if id(tensor) not in sources and _has_memory(tensor)]
    furthest, furthest_key = ("", 0), None
    for (device, start, end), key in sorted(spans, key=lambda span: span[0]):
        if (device, start) < furthest:
            groups.pop(key, None)
            groups.pop(furthest_key, None)
        if (device, end) > furthest:
            furthest, furthest_key = (device, end), key
    return list(groups.values())


def _span(tensor: Tensor) -> tuple[str, int, int]:
    """Return a tensor's device and the range of addresses that it occupies."""
    start = tensor.data_ptr()
    return str(tensor.device), start, start + span_numel(tensor.shape, tensor.stride()) * tensor.itemsize
