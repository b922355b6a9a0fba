"""This process's place among the ranks, and its device. torch is imported only by the functions that need it."""

import atexit
import os
import sys
from datetime import timedelta
from functools import cache
from typing import Any

from ..errors import InputError


def world() -> tuple[int, int]:
    """Return this process's rank and the world size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def default_device(use_cpu: bool) -> Any:
    """Return the `torch.device` that this rank trains on. It starts no process group."""
    import torch

    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", local_rank() if world()[1] > 1 else torch.cuda.current_device())


def join_process_group(device: Any, timeout: int) -> Any:
    """Start the default process group unless it is running, and return a gloo group of all ranks.

    `timeout` is the seconds that a rank waits for the others.
    """
    import torch
    import torch.distributed as dist

    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if "MASTER_ADDR" not in os.environ:
            raise InputError(f"WORLD_SIZE is {world()[1]}, and there is no MASTER_ADDR. Start the run with torchrun.")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        atexit.register(_gloo_group.cache_clear)
    return _gloo_group(dist.group.WORLD, timeout)


@cache
def _gloo_group(everyone: Any, timeout: int) -> Any:
    import torch.distributed as dist

    return (
        everyone if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
    )
