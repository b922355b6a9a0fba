"""Where a model's weights, gradients and optimizer state are kept. offload-weights moves them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..release import clear_device_cache
from .siblings import import_sibling

_MODEL_SHARE = 0.5  # Nothing is streamed if the model fits in this share of the free memory.
# A trainable weight has a gradient and Adam's two moments. All count twice, as they cannot leave the device later.
_COPIES_IN_TRAINING = 8
_TRAINABLE_SHARE = 0.15  # Trainable weights are streamed if they take more than this share of it.
_STATE_SHARE = 0.1  # The optimizer's state is offloaded if it takes more than this share of it.
_PIECES_BYTES = 16 * 2**20  # Spilled gradients pass through this much memory, which is not a tensor's.


class Weights:
    """Loads and streams the models of one run on `device`.

    Attributes:
        package: The offload-weights package.
        model: The model that trains, once it is attached.
        can_stream_trainable: Whether the optimizer is known to be one that `OffloadedOptimizer` wraps.
        autocast_dtype: The dtype that the model runs in under autocast, or None.
        offloads_optimizer: Whether `offloaded` has wrapped an optimizer.
    """

    def __init__(self, device: torch.device, offload_dir: str | os.PathLike[str] | None) -> None:
        self.package, self._device, self._offload_dir = import_sibling("offload_weights"), device, offload_dir
        self.model: Any = None
        self.can_stream_trainable, self.offloads_optimizer = True, False
        self.autocast_dtype: torch.dtype | None = None
        self._lean: dict[Any, int] = {}  # This has the budget that each handle began with.
        self._free = 0

    def load(self, name: str | os.PathLike[str], trainable: bool, free: int, **options: Any) -> Any:
        """Load a transformers model. Unless it fits easily in `free` bytes, the device gets only a window."""
        model = self.package.load_streamed(name, **self._options(trainable=False), **options)  # This reads little.
        size = sum(weight.nbytes for weight in model.parameters()) * (_COPIES_IN_TRAINING if trainable else 1)
        if size <= _MODEL_SHARE * free or (trainable and not self.can_stream_trainable):
            self._stop_streaming(model)
            return model.requires_grad_(trainable)
        if trainable:
            del model
            clear_device_cache(garbage_collection=True)
            model = self.package.load_streamed(name, **self._options(trainable=True), **options)
        return self._noted(model)

    def stream(self, model: nn.Module, free: int) -> bool:
        """Stream a model that is not streamed yet, and return whether that was so. `free` is the room for all of it."""
        if self.package.streaming_handle(model) is not None:
            self._noted(model)
            return False
        trainable = _trainable_bytes(model)
        has_frozen = any(not weight.requires_grad for weight in model.parameters() if weight.is_floating_point())
        streams_trainable = self.can_stream_trainable and (not has_frozen or trainable > _TRAINABLE_SHARE * free)
        if not (has_frozen or streams_trainable):
            return False
        self.package.stream_weights(model, **self._options(streams_trainable and trainable > 0))
        self._noted(model)
        return True

    def attach(self, model: nn.Module, free: int) -> None:
        """Take the model that trains. If it fits easily in `free` bytes it is made resident, and otherwise streamed."""
        self.model, self._free = model, free
        if self.fits_easily(model, free) or not (self.stream(model, free) or self.handle):
            self._stop_streaming(model)

    def fits_easily(self, model: nn.Module, free: int) -> bool:
        size = sum(weight.nbytes for weight in model.parameters())
        return size + (_COPIES_IN_TRAINING - 1) * _trainable_bytes(model) <= _MODEL_SHARE * free

    def stream_after_all(self) -> bool:
        """Stream the frozen weights of a model that seemed to fit, and return whether there were any."""
        self.can_stream_trainable = self.offloads_optimizer  # The optimizer has been made by now.
        return self.stream(self.model, self._free)

    def offloaded(self, optimizer: Any) -> Any:
        """Return the optimizer, or a wrapper that offloads its state if that is large or the weights are streamed."""
        if isinstance(optimizer, self.package.OffloadedOptimizer):
            self.offloads_optimizer = True
            return optimizer
        is_large = self.handle is not None and 2 * _trainable_bytes(self.model) > _STATE_SHARE * self._free
        if not (self.streams_trainable or (is_large and self.can_offload(optimizer))):
            return optimizer
        # Master weights would change the result of a run in half precision.
        optimizer = self.package.OffloadedOptimizer(optimizer, offload_dir=self._offload_dir, master_weights=False)
        self.offloads_optimizer = True
        return optimizer

    def can_offload(self, optimizer: Any) -> bool:
        supported = import_sibling("offload_weights.optimizer").ELEMENTWISE
        return type(optimizer) in (*supported, self.package.OffloadedOptimizer)

    @property
    def handle(self) -> Any:
        return None if self.model is None else self.package.streaming_handle(self.model)

    @property
    def streams_trainable(self) -> bool:
        return any(weight.requires_grad and hasattr(weight, "is_streamed") for weight in self.model.parameters())

    @property
    def unguarded_bytes(self) -> int:
        """What streaming may add to a CPU's RSS without allocating a tensor: mapped files, and pieces in transit."""
        return sum(handle.stats.window_bytes for handle in self._lean) + _PIECES_BYTES * self.offloads_optimizer

    @property
    def streamed_bytes(self) -> int:
        """The size of the weights that are streamed whole. Of a table that is only looked up in, rows are read."""
        if self.handle is None:
            return 0
        tables, others = set[Any](), set[Any]()
        for module in self.model.modules():
            (tables if isinstance(module, nn.Embedding) else others).update(module.parameters(recurse=False))
        looked_up = sum(table.nbytes for table in tables - others if hasattr(table, "is_streamed"))
        return max(int(self.handle.stats.streamed_bytes - looked_up), 0)

    @property
    def extra_bytes(self) -> int:
        """The room that the model's weights have beyond what streaming began with."""
        return 0 if self.handle is None else int(self.handle.stats.budget_bytes - self._lean[self.handle])

    @extra_bytes.setter
    def extra_bytes(self, size: int) -> None:
        if self.handle is not None:
            self.handle.set_budget(self._lean[self.handle] + size)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Free the extra resident weights, and let `save_pretrained` write a streamed model without holding it."""
        extra, self.extra_bytes = self.extra_bytes, 0
        try:
            with self.handle.saving() if self.handle else nullcontext():
                yield
        finally:
            self.extra_bytes = extra

    def load_saved(self, folder: str) -> None:
        """Copy the weights of a saved transformers model into the model, a piece at a time."""
        options = {"model_class": type(self.model), "config": self.model.config, "dtype": self.model.dtype}
        saved = self.package.load_streamed(folder, budget=None, idle=[""], offload_dir=self._offload_dir, **options)
        self.model.load_state_dict(saved.state_dict())

    def _options(self, trainable: bool) -> dict[str, Any]:
        options = {"budget": None, "device": self._device, "offload_dir": self._offload_dir, "trainable": trainable}
        return options | {"autocast_dtype": self.autocast_dtype if trainable else None}

    def _noted(self, model: Any) -> Any:
        if (handle := self.package.streaming_handle(model)) not in self._lean:
            self._lean[handle] = handle.stats.budget_bytes
        return model

    def _stop_streaming(self, model: nn.Module) -> None:
        """Put the whole model on the device."""
        if (handle := self.package.streaming_handle(model)) is not None:
            trains = [(weight, weight.requires_grad) for weight in model.parameters()]
            handle.remove()
            for weight, requires_grad in trains:
                weight.requires_grad_(requires_grad)
            self._lean.pop(handle, None)
        if not getattr(model, "is_quantized", False):
            model.to(self._device)


def _trainable_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
