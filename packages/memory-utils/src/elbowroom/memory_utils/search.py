"""`find_max_batch_size`."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from .oom import drop_locals, is_lack_of_memory
from .reach import parameters_in
from .release import clear_device_cache
from .rollback import Rollback
from .sizes import whole_number

logger = logging.getLogger("elbowroom.memory_utils")


def find_max_batch_size(
    probe: Callable[[int], object], starting_batch_size: int = 128, *, max_batch_size: int = 65536, margin: float = 0.0
) -> int:
    """The largest size at which `probe(size)` neither runs out of memory nor returns False, less a share of `margin`.

    It doubles until a size fails, and then halves the gap. The probes' gradients are taken back.
    """
    most = whole_number("max_batch_size", max_batch_size, 1)
    size = min(whole_number("starting_batch_size", starting_batch_size, 1), most)
    if not 0 <= margin < 1:
        raise ValueError(f"`margin` must be a share from 0 to under 1, not {margin!r}.")
    fits, fails = 0, most + 1
    while fails - fits > 1:
        if _try(probe, size):
            fits = size
        else:
            fails = size
        logger.info("A batch size of %d %s.", size, "fits" if fits == size else "does not fit")
        clear_device_cache(garbage_collection=True)  # so that no try depends on the one before
        size = min(2 * size, most) if fails > most else (fits + fails) // 2
    if not fits:
        raise RuntimeError("No executable batch size found, reached zero.")
    return max(int(round(fits * (1 - margin), 6)), 1)


def _try(probe: Callable[[int], object], size: int) -> bool:
    earlier = sys.exception()
    with Rollback(parameters_in([probe])) as gradients:
        try:
            result: Any = probe(size)
            is_boolean = isinstance(result, bool) or str(getattr(result, "dtype", "")).endswith("bool")
            return not (is_boolean and getattr(result, "ndim", 0) == 0) or bool(result)
        except Exception as error:
            if not is_lack_of_memory(error, earlier):
                raise
            drop_locals(error, earlier)
            if size == 1:
                raise RuntimeError("No executable batch size found, reached zero.") from error
            return False
        finally:
            gradients.undo()
