"""Holding the base model in less memory: quantized to FP8, or streamed to the device layer by layer."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..config.settings import MemorySettings
from ..config.sizes import size_text
from ..model.architecture import is_quantized, unwrapped
from ..model.forward.float32_head import exact_copy
from ..model.hardware import Hardware
from ..model.loading.spec import ModelSpec
from ..model.towers import tower_names
from ..model.weights import trainable
from .draft_sizes import DraftBytes
from .siblings import import_sibling

logger = logging.getLogger(__name__)

_NO_LIMIT = 2**62


class WeightLoader:
    """The `WeightHolder` that uses fp8-kernels and offload-weights.

    `weight_budget` is in bytes. It leaves `draft_bytes` of those to a draft, whose other sizes are in `draft`.
    """

    def __init__(
        self,
        settings: MemorySettings,
        hardware: Hardware,
        weight_budget: int | None,
        draft_bytes: int = 0,
        draft: DraftBytes | None = None,
    ) -> None:
        self._settings, self._device, self._draft_bytes, self._draft = settings, hardware.device, draft_bytes, draft
        self._weight_budget = weight_budget and weight_budget - draft_bytes - (draft.narrow_head if draft else 0)
        self.will_stream = weight_budget is not None
        self._for_training: dict[str, Any] = {}
        if self.will_stream and settings.trains_base:
            self._for_training = {"trainable": True, "autocast_dtype": hardware.mixed_dtype}
        self._fp8 = import_sibling("fp8_kernels", "`fp8`") if settings.fp8 else None
        is_limited = self.will_stream or (settings.memory_budget is not None and os.name == "posix")
        self._has_idle_towers = is_limited and not settings.loading.has_images
        # Under a CPU's budget offload-weights also loads, as `from_pretrained` holds the file beside the weights.
        self._reads_in_place = self.will_stream or (is_limited and self._device.type == "cpu")
        option = "`memory_budget`" if settings.weight_budget is None else "`weight_budget`"
        self._streaming = import_sibling("offload_weights", option) if is_limited else None

    def load(self, spec: ModelSpec) -> Any:
        """Load the base model in FP8 or for streaming. Return None if transformers should load it instead."""
        options = {key: value for key, value in spec.options.items() if key != "device_map"}
        options |= {"device": self._device, "model_class": spec.model_class}
        if hasattr(spec.model_class, "config_class") and "config" not in options:
            # Otherwise a missing head would start from random weights.
            options["architectures"] = [spec.model_class.__name__]
        if "quantization_config" in options:
            return None
        if self._fp8 is not None or spec.quantized_format == "fp8":
            fp8 = import_sibling("fp8_kernels", "An FP8 checkpoint")
            folder = offload_folder(self._settings) if self.will_stream else None
            return fp8.load_fp8_model(spec.name, offload_dir=folder, **options)
        towers = spec.towers if self._has_idle_towers else []
        if self._streaming is None or not (self._reads_in_place or towers) or not spec.can_read_in_place():
            return None
        options |= {"budget": self._weight_budget if self.will_stream else _NO_LIMIT}
        options["idle"] = [*towers, *(self._draft.head_modules if self._draft else ())]
        options |= self._for_training
        model = self._streaming.load_streamed(spec.name, offload_dir=self._settings.offload_dir, **options)
        if not (self.will_stream or towers):
            self._streaming.streaming_handle(model).remove()
        return model

    def quantize(self, model: Any) -> None:
        """Quantize a loaded model to FP8 in place, if `fp8` is set."""
        if self._fp8 is not None and not is_quantized(model):
            self._fp8.quantize_model(model)

    def leaves_on_host(self, model: Any) -> bool:
        """Tell whether only part of the model goes to the device. Then `stream` is what moves it."""
        return self.will_stream or bool(self._idle_modules(model) and not is_quantized(model))

    def stream(self, model: Any) -> None:
        """Start streaming the base model, and move idle towers off the device. Call it once the adapter is on."""
        streaming, idle = self._streaming, self._idle_modules(model)
        if streaming is None or not (self.will_stream or idle) or streaming.streaming_handle(model) is not None:
            return
        adapter = 0 if self._for_training else sum(weight.nbytes for weight in trainable(model).values())
        budget = _NO_LIMIT if self._weight_budget is None else self._weight_budget + adapter
        options = {"device": self._device, "offload_dir": self._settings.offload_dir, **self._for_training}
        streaming.stream_weights(unwrapped(model), budget=budget, idle=idle, **options)

    def head_copy(self, model: Any) -> Tensor | None:
        """Return the head's weight in its checkpoint's dtype, if a draft has taken its room in float32."""
        if self._draft is None or self._draft.head_dtype is None:
            return None
        copy = exact_copy(unwrapped(model).get_output_embeddings().weight, self._draft.head_dtype)
        if copy.dtype != self._draft.head_dtype:
            message = "The model's config says %s, and its head is stored in more bits. That takes %s over the budget."
            logger.warning(message, self._draft.head_dtype, size_text(self._draft.narrow_head))
        return copy

    def take_back_draft_bytes(self, model: Any) -> None:
        """Give the true weights the room of a draft that the engine turned out not to use."""
        if self._streaming is not None and self._draft_bytes:
            handle = self._streaming.streaming_handle(model)
            handle.set_budget(handle.stats.budget_bytes + self._draft_bytes)

    def saving(self, model: Any) -> AbstractContextManager[Any]:
        """Return the context in which a model whose trainable weights are streamed is saved without being held."""
        handle = self._streaming.streaming_handle(model) if self._streaming and self._for_training else None
        return nullcontext() if handle is None else handle.saving()

    def streamed_copy(self, model: Any) -> Any:
        """Return a frozen copy of a model with no adapter, whose weights are all streamed."""
        streaming, idle = import_sibling("offload_weights", "`offload_optimizer`"), self._idle_modules(model)
        return streaming.streamed_copy(model, offload_dir=self._settings.offload_dir, idle=idle)

    def _idle_modules(self, model: Any) -> list[str]:
        """Return the towers to keep off the device. A model that is spread over several devices keeps them."""
        is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        return tower_names(model) if self._has_idle_towers and not is_spread else []


def offload_folder(settings: MemorySettings) -> str:
    """Return the user's `offload_dir`, or the folder that streaming would choose, which avoids one in RAM."""
    return settings.offload_dir or str(import_sibling("offload_weights.tiers.place", "Streaming").default_folder())
