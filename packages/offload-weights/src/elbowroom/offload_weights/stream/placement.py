"""Applying a plan to an inventory: which weights stay on the device, and which store takes the others."""

import os

import torch

from ..files import StrPath
from ..sizes import parse_bytes
from ..tiers.place import available_host_memory
from ..tiers.source import Source
from ..tiers.stores import MemoryStore, Store, store_below
from .inventory import Candidate, Inventory
from .plan import DEPTH, Plan, make_plan, min_budget, min_prefetch_budget

# A machine's ranks together pin at most this share of its free memory. Offloaded activations may take half of it.
_PINNED_SHARE = 0.4


def checked_plan(inventory: Inventory, budget: int | str | None, depth: int = DEPTH) -> tuple[Plan, int]:
    """Return the plan and the budget in bytes, or raise `ValueError` if the budget is too small.

    A budget of None means the smallest that allows full prefetching. Idle weights are not part of the plan.
    """
    items = [candidate.item for candidate in inventory.candidates if not candidate.is_idle]
    budget = inventory.fixed_bytes + min_prefetch_budget(items) if budget is None else parse_bytes("budget", budget)
    if budget < (smallest := inventory.fixed_bytes + min_budget(items)):
        raise ValueError(
            f"A budget of {budget} bytes is too small. The smallest that works is {smallest} bytes "
            f"({-(-smallest * 100 // 2**20) / 100}MiB): {inventory.fixed_bytes} for trainable parameters and buffers, "
            "and the rest for the largest module's weights."
        )
    return make_plan(items, budget - inventory.fixed_bytes, depth), budget


def mark_oversized(inventory: Inventory) -> None:
    """Take out of the plan the few weights that are far larger than the rest, and would otherwise stay resident."""
    plan, _ = checked_plan(inventory, None)
    plain, _, cached = divide(inventory, plan)
    for weight in plain + cached:
        if 0 < plan.window < weight.item.size:
            weight.is_idle = weight.is_oversized = True


def training_store(
    inventory: Inventory, budget: int | str | None, device: torch.device, offload_dir: StrPath | None
) -> Store:
    """Choose a store that has room for the weights that are streamed and for the gradients."""
    plan, _ = checked_plan(inventory, budget)
    size = sum(weight.stored_bytes for weight in divide(inventory, plan)[1])
    size += sum(parameter.numel() * parameter.itemsize for parameter in inventory.to_spill.values())
    return store_below(device, offload_dir, size, "The streamed weights and the gradients")


def pin_sources(streamed: list[Candidate]) -> None:
    """Copy frozen weights from their files to pinned memory, in their stored dtypes, as far as the host has room."""
    store, room = (
        MemoryStore(pinned=True),
        (available_host_memory() or 0) * _PINNED_SHARE / int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )
    for weight in streamed:
        if weight.source is None or weight.is_trainable or weight.item.is_embedding:
            continue
        stored = weight.source.narrowest()
        if (size := stored.numel * stored.dtype.itemsize) <= room:
            try:
                weight.source, room = Source([store.copy_of(stored)], weight.source.dtype), room - size
            except MemoryError:  # The system limits pinned memory, and the files serve as well.
                return


def divide(inventory: Inventory, plan: Plan) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
    """Return the weights that stay plain tensors, those that go to the store, and those of them that are cached.

    A resident weight that has an autocast dtype is cached: it is in the store, and the device keeps its cast copy.
    """
    active = [weight for weight in inventory.candidates if not weight.is_idle]
    resident = [weight for index, weight in enumerate(active) if index in plan.kept]
    offloaded = [weight for index, weight in enumerate(active) if index not in plan.kept or weight.autocast_dtype]
    offloaded += [weight for weight in inventory.candidates if weight.is_idle]
    plain = [weight for weight in resident if not weight.autocast_dtype]
    return plain, offloaded, [weight for weight in resident if weight.autocast_dtype]
