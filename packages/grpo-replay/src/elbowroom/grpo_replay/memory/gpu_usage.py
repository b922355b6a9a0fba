"""What a process holds on a GPU beside PyTorch's allocator: CUDA's context, and the libraries' code and buffers."""

import os

import torch

USUAL_OVERHEAD = 768 * 2**20


def expected_overhead(device: torch.device) -> int:
    """Return the bytes to leave out of a budget. Libraries load as they are used, so it is at least the usual size."""
    return max((_process_bytes(device) or 0) - torch.cuda.memory_reserved(device), USUAL_OVERHEAD)


def peak_bytes(device: torch.device) -> int:
    """Return the allocator's peak plus the present overhead, which only grows.

    Where NVML does not list this process, the driver's figure is used, which counts other processes too.
    """
    if (held := _process_bytes(device)) is None:
        free, total = torch.cuda.mem_get_info(device)
        held = total - free
    return torch.cuda.max_memory_reserved(device) + max(held - torch.cuda.memory_reserved(device), 0)


def _process_bytes(device: torch.device) -> int | None:
    """Return this process's GPU memory from NVML.

    It is None with no NVIDIA driver, under WSL, or in a container that has its own process ids.
    """
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    except pynvml.NVMLError:
        return None
    return next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)
