"""Turning activation checkpointing and offloading on and off. Neither changes a gradient."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from .siblings import import_sibling

_ON_DEVICE = 16 * 2**20  # This many bytes of the latest activations are not offloaded.


class Activations:
    """How one model saves memory on its activations. Both ways start on.

    Attributes:
        checkpoints: Whether activations are recomputed. It is always False for a model that cannot do so.
        offloads: Whether saved activations leave the device.
    """

    def __init__(self, model: nn.Module, offload_dir: str | os.PathLike[str] | None) -> None:
        # peft's wrappers pass these calls on to the model inside.
        self._model: Any = model
        self.can_checkpoint = bool(getattr(model, "supports_gradient_checkpointing", False))
        self.checkpoints, self.offloads, self._has_enabled = self.can_checkpoint, True, False
        offloader = import_sibling("offload_activations").OffloadActivations
        self._offloader = offloader(offload_dir=offload_dir, device_budget=_ON_DEVICE)

    @property
    def may_stop_checkpointing(self) -> bool:
        """Whether checkpointing is on only to save memory here, and not because the user asked for it."""
        return self._has_enabled

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that left the device in the latest `saving` block."""
        return int(self._offloader.stats.offloaded_bytes)

    def saving(self) -> AbstractContextManager[Any]:
        """Return the context for one forward and backward pass."""
        if self.checkpoints and not any(vars(part).get("gradient_checkpointing") for part in self._model.modules()):
            self._switch("enable", {"use_reentrant": False})
            self._has_enabled = True
        elif not self.checkpoints:
            self.restore()
        self._offloader.stats.reset()
        return self._offloader if self.offloads else nullcontext()

    def restore(self) -> None:
        """Leave the model's checkpointing as the user had it."""
        if self._has_enabled:
            self._switch("disable")
            self._has_enabled = False

    def _switch(self, verb: str, *arguments: Any) -> None:
        newer = getattr(self._model, f"activation_checkpointing_{verb}", None)  # transformers 5.27 has this name.
        (newer or getattr(self._model, f"gradient_checkpointing_{verb}"))(*arguments)
