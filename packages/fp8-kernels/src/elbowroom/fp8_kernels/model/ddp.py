"""DistributedDataParallel sends every weight from the first rank as it starts, and gloo cannot send FP8."""

import logging
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import nn

from ..layers.storage import fp8_weights
from ..private_api import DDP_IGNORE_ATTRIBUTE
from ..quantized import SCALE_SUFFIX

logger = logging.getLogger(__name__)


class _IgnoredUnderGloo:
    """DDP reads it once, as it wraps the model or a PeftModel around it."""

    def __init__(self, names: list[str], given: Iterable[str]) -> None:
        self.names, self.given = names, list(given)

    def __iter__(self) -> Iterator[str]:
        yield from self.given
        if dist.is_available() and dist.is_initialized() and dist.get_backend() != "nccl":
            logger.warning("gloo cannot send FP8 weights, so every rank has to hold the same ones already.")
            yield from self.names


def prepare_for_ddp(model: nn.Module) -> None:
    """Call it whenever the model's FP8 weights have changed."""
    # peft may wrap the model later, and a stack of experts once for each of its weights.
    names = [
        f"{prefix}{path.removesuffix(name)}{'base_layer.' * depth}{name}{suffix}"
        for path, _, name in fp8_weights(model)
        for prefix in ("", "base_model.model.")
        for depth in range(3)
        for suffix in ("", SCALE_SUFFIX)
    ]
    earlier = vars(model).pop(DDP_IGNORE_ATTRIBUTE, ())
    given = earlier.given if isinstance(earlier, _IgnoredUnderGloo) else earlier
    if names or given:
        vars(model)[DDP_IGNORE_ATTRIBUTE] = _IgnoredUnderGloo(names, given) if names else given
