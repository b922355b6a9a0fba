"""Retrying with a smaller batch after running out of memory (OOM)."""

import gc
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_OOM_WORDS = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc|alloc_failed", re.IGNORECASE)


def is_gpu_oom(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def is_any_oom(error: Exception) -> bool:
    """Tell an OOM on any device. A CPU's allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OOM_WORDS.search(str(error)))


@dataclass
class OomRetry:
    """A batch size, in completions, that halves after each OOM and then stays there.

    Attributes:
        task: What the log calls the task, such as "A rollout".
        size: The present limit, or None for no limit.
        is_oom: Tells which errors to retry.
        first_resort: Another way to save memory, which is tried once before any halving.
    """

    task: str
    size: int | None = None
    is_oom: Callable[[Exception], bool] = is_gpu_oom
    first_resort: Callable[[], None] | None = None

    def run(self, attempt: Callable[[int], _Result], max_size: int) -> _Result:
        """Call `attempt` with a batch size until it fits. It must start by dropping what a failed try left."""
        while True:
            size = min(self.size or max_size, max_size)
            try:
                return attempt(size)
            except Exception as error:
                if not self.is_oom(error) or (size <= 1 and self.first_resort is None):
                    raise
            gc.collect()  # This is outside the handler, whose traceback holds the failed try's tensors.
            if self.first_resort is not None:
                resort, self.first_resort = self.first_resort, None
                resort()
            else:
                self.size = math.ceil(size / 2)
                logger.warning(
                    "%s ran out of memory. From here on, it takes %d completions at once.", self.task, self.size
                )
