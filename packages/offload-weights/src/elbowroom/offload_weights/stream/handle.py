"""Starting and stopping the streaming of a model."""

import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..files import StrPath
from ..sizes import parse_bytes
from ..tiers.backing import page_out, release_freed_memory
from ..tiers.buffer import piece_memory, pieces
from ..tiers.cpu import CpuTier
from ..tiers.gpu import Gpu, GpuTier
from ..tiers.interface import Tier
from ..tiers.source import Source
from ..tiers.stores import DiskStore, MemoryStore, Store, misalignment_of
from .binding import flat
from .inventory import Candidate, Inventory, take_inventory
from .mutable import TrainableWeight, streamed_form
from .placement import checked_plan, divide, mark_oversized, pin_sources, training_store
from .plan import CAST_DEPTH, DEPTH, choose_resident
from .resident import copy_out_of_shared_storage, make_resident, read_as
from .saving import save_in_shards
from .spill import GradientSpill
from .stats import Stats
from .tensor import StreamedTensor, swap_in
from .window import Weight, Window

logger = logging.getLogger("elbowroom.offload_weights")

Device = torch.device | str | int

_handles: weakref.WeakKeyDictionary[nn.Module, "Handle"] = weakref.WeakKeyDictionary()


def stream_weights(
    model: nn.Module,
    *,
    budget: int | str | None,
    device: Device | None = None,
    offload_dir: StrPath | None = None,
    idle: Sequence[str] = (),
    trainable: bool = False,
    autocast_dtype: torch.dtype | None = None,
) -> "Handle":
    """Keep at most `budget` of a model on a device, and load its other weights there only while they are used.

    The model is changed in place. Its outputs and gradients stay bit-equal. Buffers stay resident. Unless `trainable`
    is set, so do trainable parameters, and if no parameter is frozen, all are frozen until the handle's `remove()`.

    Args:
        model: Any module whose tensors have values.
        budget: The most memory for parameters and buffers on `device`, in bytes or as text such as "2GiB". It includes
            the window that streamed weights pass through, but not activations or gradients. None keeps only
            a window, and a weight that is too large for that, such as a head, is read for each operation.
        device: The CPU or CUDA device to compute on. The default is the model's device.
        offload_dir: The folder for an unnamed file that holds the streamed weights. By default they are in pinned
            memory for a GPU, and in a temporary folder for a CPU.
        idle: The names of modules that are not expected to run, such as a vision tower in training on text. Their
            frozen weights take none of the budget. If they do run, they work but exceed the budget meanwhile.
        trainable: Whether trainable parameters are streamed too. Their gradients then leave the device during
            backward. For a GPU, all this goes to disk if host memory is short. Use it with `OffloadedOptimizer`.
        autocast_dtype: The dtype of the `torch.autocast` block that a `trainable` float32 model runs in. The device
            then gets its matrices only in that dtype, and their float32 values stay below.

    Returns:
        A handle with `stats` and `remove()`. As a context manager, it calls `remove()` at the end of the block.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.
        ValueError: If an argument is invalid, the model is already streamed or has meta tensors, or the budget is too
            small. In that case the message gives the smallest budget that works.
        OSError: If the weights cannot be written, such as on a full disk. The model is then unchanged.
        MemoryError: If host memory cannot be pinned.
    """
    inventory = take_inventory(model, {}, idle=idle, trainable=trainable, autocast_dtype=autocast_dtype)
    device = resolve_device(model, device)
    if budget is None:
        mark_oversized(inventory)
    if trainable:
        store = training_store(inventory, budget, device, offload_dir)
    else:
        store = MemoryStore(pinned=True) if device.type == "cuda" and offload_dir is None else DiskStore(offload_dir)
    return Handle(model, inventory, budget, device, store)


def streaming_handle(model: nn.Module) -> "Handle | None":
    """Find the handle of a streamed model.

    Args:
        model: A streamed model, one of its submodules, or a wrapper around it such as peft's.

    Returns:
        The handle, with `stats` and `remove()`, or None if the model is not streamed.
    """
    return next((_handles[module] for module in model.modules() if module in _handles), None)


def resolve_device(model: nn.Module | None, device: Device | None) -> torch.device:
    """Validate the device to compute on and give it an index. The default is the model's device, or the CPU."""
    if device is None:
        parameters = () if model is None else model.parameters()
        device = next((parameter.device for parameter in parameters if not parameter.is_meta), "cpu")
    resolved = torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"Weights can be streamed to a CPU or a CUDA device, and not to {resolved}.")
    index = torch.cuda.current_device() if resolved.index is None and torch.cuda.is_available() else resolved.index
    if index is None or index >= torch.cuda.device_count():
        raise ValueError(f"There is no device {resolved} on this machine.")
    return torch.device("cuda", index)


class Handle:
    """Controls the streaming of one model. Get it from `stream_weights` or `streaming_handle`.

    As a context manager, it calls `remove()` at the end of the block.

    Attributes:
        stats: How the budget is divided, and what has been loaded.
    """

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        budget: int | str | None,
        device: torch.device,
        store: Store,
        pins: bool = False,
    ) -> None:
        frozen = [weight for weight in inventory.candidates if not weight.is_idle and not weight.is_trainable]
        is_cast = device.type == "cpu" and any(weight.source and weight.source.is_cast for weight in frozen)
        plan, budget = checked_plan(inventory, budget, CAST_DEPTH if is_cast else DEPTH)
        kept, offloaded, cached = divide(inventory, plan)
        streamed = [weight for weight in offloaded if not weight.is_idle and weight not in cached]
        if pins:
            pin_sources(streamed)
        resident = inventory.fixed_bytes + sum(weight.item.size for weight in kept + cached)
        streamed_bytes = sum(weight.item.size for weight in offloaded if weight not in cached)
        self.stats = Stats(budget, resident, streamed_bytes, plan.window, peak_bytes=resident)
        # Every module maps to the handle, because a wrapper such as peft's may be dropped before the model inside it.
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._window = Window(device, store, self.stats)
        first = next(model.parameters(), torch.empty(0))
        self._original_device = torch.device("cpu") if inventory.sources else first.device
        self._frozen = inventory.to_freeze
        self._streamed = [parameter for weight in offloaded for parameter in weight.parameters]
        self._hooks: list[RemovableHandle] = []
        self._first_budget = budget

        with torch.inference_mode(False), torch.no_grad():
            # Every weight is stored before the model changes, so that a full disk leaves the model as it was.
            weights = {candidate: self._store(candidate) for candidate in offloaded}
            self._spill = GradientSpill(inventory.to_spill, device, store, self.stats) if inventory.to_spill else None
            for parameter in self._frozen:
                parameter.requires_grad_(False)
            for candidate, weight in weights.items():
                for tensor in candidate.parameters:
                    new = StreamedTensor.of(weight, tensor.dtype, tensor.shape, tensor.stride(), 0)
                    swap_in(tensor, new.requires_grad_(candidate.is_trainable))
            for tensors in [[tensor] for tensor in inventory.fixed] + [candidate.parameters for candidate in kept]:
                make_resident(tensors, inventory.sources.get(id(tensors[0])), device)
            if offloaded:
                for candidate in kept:
                    copy_out_of_shared_storage(candidate.parameters)
            if self._spill is not None:
                self._spill.start()
        self._always_cached = [streamed_form(weights[candidate]) for candidate in cached]
        self._cacheable = [(candidate.item, streamed_form(weights[candidate])) for candidate in streamed]
        in_order = [weight for item, weight in self._cacheable if not item.is_embedding]
        oversized = [(weight.item, streamed_form(weights[weight])) for weight in offloaded if weight.is_oversized]
        self._cacheable, self._cached_bytes = oversized + self._cacheable, 0
        self._window.cache(self._always_cached)
        self._window.oversized = {weight.number for _, weight in oversized}
        # Mapping some weights and copying others would need the window's space twice.
        in_place = all(weight.source.is_usable_in_place for weight in in_order)
        self._window.open(partial(_make_tier, device, plan.window, in_place), in_order)
        weakref.finalize(self, self._window.close).atexit = False
        _handles.update(dict.fromkeys(model.modules(), self))
        release_freed_memory()
        if self._frozen and not inventory.sources:  # `load_streamed` is known to return a frozen model.
            message = "No parameter was frozen, so all are frozen while streaming. Adapters added later are trainable."
            logger.log(logging.WARNING if streamed else logging.INFO, message)
        elif streamed and not self._frozen and self._spill is None and inventory.fixed_bytes > streamed_bytes:
            logger.warning(
                "%d MiB of the model stay in memory, as they are trainable or buffers. To stream all weights, call "
                "`model.requires_grad_(False)` first.",
                inventory.fixed_bytes >> 20,
            )

    def set_budget(self, budget: int | str) -> None:
        """Change the budget, so that more or fewer weights stay on the device. Results do not change.

        Args:
            budget: The new budget, in bytes or as text such as "2GiB". It cannot be below the first budget.

        Raises:
            ValueError: If the budget is invalid, or below the first one.
        """
        if (budget := parse_bytes("budget", budget)) < self._first_budget:
            raise ValueError(f"The budget cannot fall below the {self._first_budget} bytes that streaming began with.")
        items = [item for item, _ in self._cacheable]
        indices = [index for index, item in enumerate(items) if not item.is_embedding]  # Lookups read only some rows.
        chosen = choose_resident(items, indices, budget - self._first_budget)
        self._window.cache(self._always_cached + [self._cacheable[index][1] for index in chosen])
        growth = sum(items[index].size for index in chosen) - self._cached_bytes
        self._cached_bytes += growth
        self.stats.budget_bytes = budget
        self.stats.resident_bytes += growth
        self.stats.streamed_bytes -= growth
        self.stats.peak_bytes = max(self.stats.peak_bytes, self.stats.resident_bytes)
        release_freed_memory()

    @contextmanager
    def counting_as(self, label: str) -> Iterator[None]:
        """Inside this context, count what the calling thread moves in `stats.link_bytes[label]`.

        Args:
            label: Any name. What is moved outside of such a context counts under "".
        """
        labels, thread = self._window.labels, threading.get_ident()
        outer, labels[thread] = labels.get(thread, ""), label
        try:
            yield
        finally:
            labels[thread] = outer

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside this context, the model's `save_pretrained` holds only about a sixteenth of the model at a time.

        It writes small shards, and deletes the single file of an earlier save in that folder, which would hide them.
        """
        model: Any = self._modules[0]()
        is_peft = hasattr(type(model), "get_base_model")  # peft saves only the adapter.
        if is_replaced := hasattr(model, "save_pretrained") and not (is_peft or "save_pretrained" in vars(model)):
            size = sum(weight.nbytes for weight in model.parameters())
            vars(model)["save_pretrained"] = partial(save_in_shards, model.save_pretrained, self._window, size)
        try:
            yield
        finally:
            if is_replaced:
                del vars(model)["save_pretrained"]

    def remove(self) -> None:
        """Stop streaming, and load every weight back, with its edits, onto the device that the model was on.

        Parameters that streaming froze become trainable again, unless you have since frozen them yourself or added
        trainable parameters such as adapters. Calling it again does nothing.
        """
        modules = [module for ref in self._modules if (module := ref()) is not None and _handles.get(module) is self]
        streamed = [parameter for parameter in self._streamed if isinstance(parameter, StreamedTensor)]
        # If the user has frozen the weights since, or has added trainable ones, the weights should stay frozen.
        trainable = {id(weight) for weight in modules[0].parameters() if weight.requires_grad} if modules else set()
        has_adapters = trainable - set(map(id, self._frozen))
        stay_frozen = has_adapters or any(parameter._binding.weight.is_frozen_by_user for parameter in streamed)
        values: dict[Weight, Tensor] = {}
        with torch.inference_mode(False), torch.no_grad():
            if self._spill is not None:
                self._spill.stop()
            for parameter in streamed:
                weight = parameter._binding.weight
                if weight not in values:
                    values[weight] = weight.source.read(self._original_device).to(weight.dtype)
                plain = parameter._binding.view_of(values[weight], 0).data
                swap_in(parameter, plain.requires_grad_(parameter.requires_grad))
        self._window.close()
        if not stay_frozen:
            for frozen in self._frozen:
                frozen.requires_grad_(frozen.is_floating_point() or frozen.is_complex())
        self._frozen, self._streamed, self._always_cached, self._cacheable = [], [], [], []
        while self._hooks:
            self._hooks.pop().remove()
        for module in modules:
            del _handles[module]
        if modules and self._original_device != self._window.device:
            nn.Module.to(modules[0], self._original_device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _store(self, candidate: Candidate) -> Weight:
        """Make the `Weight` for a candidate, and copy its values to the store unless a file already has them."""
        first, source = candidate.parameters[0], candidate.source
        values = None
        if source is None or not first.is_contiguous():
            values = flat(first if source is None else read_as(first, source, "cpu"))
        if candidate.is_trainable:
            weight: Weight = self._store_trainable(candidate, values)
        else:
            source = self._window.store.put(values) if values is not None else cast(Source, source)
            weight = Weight(self._window, source, candidate.name)
        if type(first) is nn.Parameter and first.is_cpu and not first.untyped_storage().resizable():
            page_out(first)  # It may be in a memory-mapped checkpoint that other tensors keep alive.
        return weight

    def _store_trainable(self, candidate: Candidate, values: Tensor | None) -> TrainableWeight:
        """Copy a trainable weight to the store, from `values` or else from its file, which is never written to."""
        first, source = candidate.parameters[0], cast(Source, candidate.source)
        misalignment = source.misalignment if values is None else misalignment_of(values)
        weight = TrainableWeight(
            self._window, candidate.name, first.numel(), first.dtype, misalignment, candidate.autocast_dtype
        )
        for start, stop in pieces(weight.numel):
            if values is None:
                weight.write_piece(start, source.copy_to(piece_memory(stop - start, source.dtype), start))
            else:
                weight.write_piece(start, values[start:stop])
        return weight


def _make_tier(device: torch.device, capacity: int, in_place: bool) -> Tier:
    return CpuTier(capacity, in_place) if device.type == "cpu" else GpuTier(Gpu(device), capacity)
