"""`available_memory`: how much more the process can allocate."""

import psutil
import torch

from ..budget.context import active_budget, used_bytes
from ..devices import Device, resolve_device
from . import cgroups


def available_memory(device: Device = "cpu") -> int:
    """Return how many more bytes this process can allocate on a device.

    Args:
        device: The device to query.

    Returns:
        The free memory of the device in bytes, capped by any active `memory_budget`. On the CPU it is also capped by
        the container's cgroup limits, and the page cache counts as free. On a GPU, the unused blocks in PyTorch's
        cache count as free.

    Raises:
        ValueError: If the device does not exist on this machine.
    """
    device = resolve_device(device)
    if device.type == "cpu":
        free, cached = min([int(psutil.virtual_memory().available), *cgroups.headrooms()]), 0
    elif device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    else:
        module = torch.get_device_module(device)
        free, cached = module.mem_get_info(device)[0], module.memory_reserved(device) - module.memory_allocated(device)
    if (budget := active_budget(device)) is not None:
        free = min(free, budget - used_bytes(device))
    return max(free + cached, 0)
