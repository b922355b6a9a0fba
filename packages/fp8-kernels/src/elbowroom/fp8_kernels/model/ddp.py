"""Support for DistributedDataParallel, which broadcasts all weights at its start. gloo cannot send FP8 tensors."""

import logging
from collections.abc import Iterable, Iterator

import torch.distributed as dist
from torch import nn

from ..layers.storage import fp8_weights
from ..private_api import DDP_IGNORE_ATTRIBUTE
from ..quantized import SCALE_SUFFIX

logger = logging.getLogger(__name__)


class _IgnoredUnderGloo:
    """The names that DDP must not broadcast. They depend on the backend in use when DDP wraps the model."""

    def __init__(self, names: list[str], user_names: Iterable[str]) -> None:
        self.names, self.user_names = names, list(user_names)

    def __iter__(self) -> Iterator[str]:
        yield from self.user_names
        if dist.is_available() and dist.is_initialized() and dist.get_backend() != "nccl":
            logger.warning("gloo cannot send FP8 weights, so every rank must already hold the same ones.")
            yield from self.names


def prepare_for_ddp(model: nn.Module) -> None:
    """Tell DDP to skip the model's FP8 weights under gloo. Call this whenever the set of FP8 weights changes."""
    # peft may wrap the model later. It wraps an experts module once per adapted weight, so up to twice.
    names = [
        f"{prefix}{path.removesuffix(name)}{'base_layer.' * depth}{name}{suffix}"
        for path, _, name in fp8_weights(model)
        for prefix in ("", "base_model.model.")
        for depth in range(3)
        for suffix in ("", SCALE_SUFFIX)
    ]
    previous = vars(model).pop(DDP_IGNORE_ATTRIBUTE, ())
    user_names = previous.user_names if isinstance(previous, _IgnoredUnderGloo) else previous
    if names or user_names:
        vars(model)[DDP_IGNORE_ATTRIBUTE] = _IgnoredUnderGloo(names, user_names) if names else user_names
