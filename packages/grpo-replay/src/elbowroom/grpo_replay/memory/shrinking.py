"""Doing work again in less memory."""

import gc
import logging
import math
from collections.abc import Callable
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


def is_out_of_gpu_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


class ShrinkingSize:
    """A number of completions that halves each time memory runs out, and stays so."""

    def __init__(
        self, what: str, size: int | None = None, is_lack: Callable[[Exception], bool] = is_out_of_gpu_memory
    ) -> None:
        self.size, self._what, self._is_lack = size, what, is_lack
        self.first_resort: Callable[[], None] | None = None  # tried once, before any halving

    def attempt(self, work: Callable[[int], _Result], most: int) -> _Result:
        """`work` takes the size, which is `most` at most. It must start by dropping what a failed try left."""
        while True:
            size = min(self.size or most, most)
            try:
                return work(size)
            except Exception as error:
                if not self._is_lack(error) or (size <= 1 and self.first_resort is None):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the failed try's tensors
            if self.first_resort is not None:
                resort, self.first_resort = self.first_resort, None
                resort()
            else:
                self.size = math.ceil(size / 2)
                logger.warning(
                    "%s ran out of memory. From here on, it takes %d completions at once.", self._what, self.size
                )
