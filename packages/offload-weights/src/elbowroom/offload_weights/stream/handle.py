"""Putting a model on the stream, and taking it off again."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from ..files import StrPath
from ..sizes import byte_count
from ..tiers.backing import page_out, release_freed_memory
from ..tiers.cpu import CpuTier
from ..tiers.gpu import Gpu, GpuTier
from ..tiers.interface import Tier
from ..tiers.source import ALIGNMENT, Source
from ..tiers.stores import DiskStore, MemoryStore, Store
from .binding import flat
from .plan import CAST_DEPTH, DEPTH, Plan, make_plan, room_to_read_ahead, smallest_room
from .stats import Stats
from .survey import Candidate, Survey, survey
from .tensor import StreamedTensor, become
from .window import Weight, Window

logger = logging.getLogger("elbowroom.offload_weights")

Device = torch.device | str | int

_COPIED_AT_ONCE = 2**22  # elements
_handles: weakref.WeakKeyDictionary[nn.Module, "Handle"] = weakref.WeakKeyDictionary()


def stream_weights(
    model: nn.Module,
    *,
    budget: int | str,
    device: Device | None = None,
    offload_dir: StrPath | None = None,
    idle: Sequence[str] = (),
) -> "Handle":
    """Keep at most `budget` of the model on `device`, and bring the other weights there as they are used.

    Trainable parameters stay. If none is frozen, all are frozen until `remove()`. `device` is the model's own unless
    given. Weights wait in `offload_dir`, or by default in pinned memory for a GPU and in a temporary file for a CPU.
    `idle` names modules that are not expected to run, such as a vision tower in training on text. Their frozen weights
    take none of the budget. They still work, and pass the budget while they run.
    """
    found = survey(model, {}, idle=idle)
    place = execution_device(model, device)
    store = MemoryStore(pinned=True) if place.type == "cuda" and offload_dir is None else DiskStore(offload_dir)
    return Handle(model, found, byte_count("budget", budget), place, store)


def streaming_handle(model: nn.Module) -> "Handle | None":
    """The handle of a streamed model, of a part of one, or of one inside a wrapper such as peft's."""
    return next((_handles[module] for module in model.modules() if module in _handles), None)


def execution_device(model: nn.Module | None, device: Device | None) -> torch.device:
    if device is None:
        parameters = () if model is None else model.parameters()
        device = next((each.device for each in parameters if not each.is_meta), "cpu")
    place = torch.device(device)
    if place.type == "cpu":
        return torch.device("cpu")
    if place.type != "cuda":
        raise ValueError(f"Weights can be streamed to a CPU or a CUDA device, and not to {place}.")
    index = torch.cuda.current_device() if place.index is None and torch.cuda.is_available() else place.index
    if index is None or index >= torch.cuda.device_count():
        raise ValueError(f"There is no device {place} on this machine.")
    return torch.device("cuda", index)


def checked_plan(found: Survey, budget: int | None, depth: int = DEPTH) -> tuple[Plan, int]:
    """With no budget, it is the least that still reads ahead. Idle weights are no part of the plan."""
    items = [candidate.item for candidate in found.candidates if not candidate.is_idle]
    budget = found.fixed_bytes + room_to_read_ahead(items) if budget is None else budget
    if budget < (smallest := found.fixed_bytes + smallest_room(items)):
        raise ValueError(
            f"A budget of {budget} bytes is too small. The smallest that works is {smallest} bytes "
            f"({-(-smallest * 100 // 2**20) / 100}MiB): {found.fixed_bytes} for trainable parameters and buffers, and "
            "the rest for the largest module's weights."
        )
    return make_plan(items, budget - found.fixed_bytes, depth), budget


class Handle:
    """`stats` says what streaming holds and has done. `remove()` ends it, as does leaving a `with` block."""

    def __init__(
        self,
        model: nn.Module,
        found: Survey,
        budget: int | None,
        device: torch.device,
        store: Store,
        sources: Mapping[int, Source] | None = None,
    ) -> None:
        in_use = [each for each in found.candidates if not each.is_idle]
        is_cast = device.type == "cpu" and any(each.source and each.source.is_cast for each in in_use)
        plan, budget = checked_plan(found, budget, CAST_DEPTH if is_cast else DEPTH)
        kept = [each for index, each in enumerate(in_use) if index in plan.kept]
        passing = [each for index, each in enumerate(in_use) if index not in plan.kept]
        leaving = passing + [each for each in found.candidates if each.is_idle]
        resident = found.fixed_bytes + sum(each.item.size for each in kept)
        self.stats = Stats(budget, resident, sum(each.item.size for each in leaving), plan.window, peak_bytes=resident)
        # Every module knows the handle, as a wrapper such as peft's may go while the model inside it stays.
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._window = Window(device, store, self.stats)
        self._home = execution_device(None, None) if sources else next(model.parameters(), torch.empty(0)).device
        self._frozen, self._streamed = found.to_freeze, [each for own in leaving for each in own.parameters]
        self._on_remove: list[Callable[[], None]] = []

        with torch.inference_mode(False), torch.no_grad():
            # All is stored before the model changes, so that a full disk leaves it as it was.
            weights = [self._weight(candidate) for candidate in leaving]
            for parameter in self._frozen:
                parameter.requires_grad_(False)
            for candidate, weight in zip(leaving, weights, strict=True):
                for each in candidate.parameters:
                    become(each, StreamedTensor.of(weight, each.dtype, each.shape, each.stride(), 0))
            staying = [*([tensor] for tensor in found.fixed), *(candidate.parameters for candidate in kept)]
            for tensors in staying:
                _settle(tensors, (sources or {}).get(id(tensors[0])), device)
            for candidate in kept if leaving else ():
                _part_from_neighbours(candidate.parameters)
        in_order = [weight for weight, each in zip(weights, passing, strict=False) if not each.item.is_table]
        in_place = all(weight.source.is_usable_in_place for weight in in_order)  # or both ways would take room
        self._window.open(partial(_tier, device, plan.window, in_place), in_order)
        weakref.finalize(self, self._window.close).atexit = False
        _handles.update(dict.fromkeys(model.modules(), self))
        release_freed_memory()
        if self._frozen:
            logger.log(
                logging.WARNING if passing else logging.INFO,
                "No parameter was frozen, so all are frozen while the model is streamed. Adapters that are added "
                "from here on are trainable.",
            )
        elif passing and found.fixed_bytes > self.stats.streamed_bytes:
            logger.warning(
                "%d MiB of the model stay in memory, as they are trainable or buffers. To stream all weights, call "
                "`model.requires_grad_(False)` first.",
                found.fixed_bytes >> 20,
            )

    def remove(self) -> None:
        """Bring every weight back into memory, with its edits, on the device that the model was on."""
        modules = [module for each in self._modules if (module := each()) is not None and _handles.get(module) is self]
        model, waiting = (
            next(iter(modules), None),
            [each for each in self._streamed if isinstance(each, StreamedTensor)],
        )
        # Whoever has frozen the weights since, or added others to train, means these to stay frozen.
        trainable = {id(each) for each in (() if model is None else model.parameters()) if each.requires_grad}
        is_adapted = trainable - set(map(id, self._frozen)) or any(
            each._binding.weight.is_frozen_by_user for each in waiting
        )
        wholes: dict[Weight, Tensor] = {}
        with torch.inference_mode(False), torch.no_grad():
            for parameter in waiting:
                weight = parameter._binding.weight
                if weight not in wholes:
                    wholes[weight] = weight.source.read(self._home).to(weight.dtype)
                become(parameter, parameter._binding.view_of(wholes[weight], 0).data)
        self._window.close()
        for each in () if is_adapted else self._frozen:
            each.requires_grad_(each.is_floating_point() or each.is_complex())
        self._frozen, self._streamed = [], []
        while self._on_remove:
            self._on_remove.pop()()
        for module in modules:
            del _handles[module]
        if model is not None and self._home != self._window.device:
            nn.Module.to(model, self._home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _weight(self, candidate: Candidate) -> Weight:
        first, source = candidate.parameters[0], candidate.source
        if source is None or not first.is_contiguous():
            source = self._window.store.put(flat(first if source is None else _read_as(first, source, "cpu")))
        if type(first) is nn.Parameter and first.is_cpu and not first.untyped_storage().resizable():
            page_out(first)  # it may lie in a checkpoint's mapping, which other tensors keep alive
        return Weight(self._window, source, candidate.name)


def _read_as(tensor: Tensor, source: Source, device: torch.device | str) -> Tensor:
    """The source is in C order, and the result in the tensor's own."""
    values = source.read(device).view(tensor.shape).data
    return values if tensor.is_contiguous() else torch.empty_like(tensor, device=device).copy_(values)


def _settle(tensors: list[Tensor], source: Source | None, device: torch.device) -> None:
    """Onto the device for good. They share their memory."""
    first = tensors[0]
    if source is not None:
        trains = first.requires_grad
        become(first, _read_as(first, source, device))
        first.requires_grad_(trains)
    elif first.device != device and len(tensors) == 1:
        first.data = first.to(device)
        if first.grad is not None:
            first.grad.data = first.grad.to(device)
    elif first.device != device:
        values = flat(first).to(device)
        for tensor in tensors:
            tensor.data = values.as_strided(tensor.shape, tensor.stride())


def _part_from_neighbours(tensors: list[Tensor]) -> None:
    """A weight that stays would keep all of a buffer or a mapped file alive, with the weights that have left."""
    first, storage = tensors[0], tensors[0].untyped_storage()
    if not storage.resizable() or storage.nbytes() > first.nbytes + ALIGNMENT:
        lead = first.data_ptr() % ALIGNMENT // first.itemsize
        values = first.new_empty(lead + first.numel())[lead:]
        for new, old in zip(values.split(_COPIED_AT_ONCE), flat(first).split(_COPIED_AT_ONCE), strict=True):
            new.copy_(old)
            if first.is_cpu and not storage.resizable():  # or a large head would be held twice
                page_out(old)
        for tensor in tensors:
            tensor.data = values.as_strided(tensor.shape, tensor.stride())


def _tier(device: torch.device, room: int, in_place: bool) -> Tier:
    return CpuTier(room, in_place) if device.type == "cpu" else GpuTier(Gpu(device), room)
