"""`available_memory`."""

import psutil
import torch

from ..budget.context import budget_in_force, held
from ..devices import Device, resolve
from . import cgroups


def available_memory(device: Device = "cpu") -> int:
    """Bytes that the process can still take there, within its container's limit and any `memory_budget`."""
    place = resolve(device)
    if place.type == "cpu":
        free, cached = min([int(psutil.virtual_memory().available), *cgroups.rooms()]), 0
    elif place.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    else:
        module = torch.get_device_module(place)
        free, cached = module.mem_get_info(place)[0], module.memory_reserved(place) - module.memory_allocated(place)
    if (budget := budget_in_force(place)) is not None:
        free = min(free, budget - held(place))
    return max(free + cached, 0)
