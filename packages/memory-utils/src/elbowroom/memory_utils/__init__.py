"""Recover from out-of-memory (OOM) errors without changing the result, and limit and measure memory use."""

from .batch_size import find_executable_batch_size, find_max_batch_size
from .budget.context import memory_budget
from .microbatch.batcher import MicroBatcher
from .oom import should_reduce_batch_size
from .release import clear_device_cache, release_memory
from .training.loop import TrainingBudget
from .training.trainer import budgeted
from .usage.available import available_memory
from .usage.tracking import track_memory

__all__ = [
    "MicroBatcher",
    "TrainingBudget",
    "available_memory",
    "budgeted",
    "clear_device_cache",
    "find_executable_batch_size",
    "find_max_batch_size",
    "memory_budget",
    "release_memory",
    "should_reduce_batch_size",
    "track_memory",
]
