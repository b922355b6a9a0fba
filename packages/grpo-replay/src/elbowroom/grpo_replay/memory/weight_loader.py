"""Holding the frozen weights in less memory: quantized to FP8, or streamed to the device layer by layer."""

import os
from typing import Any

import torch

from ..config.settings import MemorySettings
from ..model.architecture import is_quantized, unwrapped
from ..model.loading.spec import ModelSpec
from ..model.towers import tower_names
from .siblings import import_sibling

_NO_LIMIT = 2**62


class WeightLoader:
    """The `WeightHolder` that uses fp8-kernels and offload-weights. `weight_budget` is in bytes."""

    def __init__(self, settings: MemorySettings, device: torch.device, weight_budget: int | None) -> None:
        self._settings, self._device, self._weight_budget = settings, device, weight_budget
        self.will_stream = weight_budget is not None
        self._fp8 = import_sibling("fp8_kernels", "`fp8`") if settings.fp8 else None
        is_limited = self.will_stream or (settings.memory_budget is not None and os.name == "posix")
        self._has_idle_towers = is_limited and not settings.loading.has_images
        # Under a CPU's budget offload-weights also loads, as `from_pretrained` holds the file beside the weights.
        self._reads_in_place = self.will_stream or (is_limited and device.type == "cpu")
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
            folder = self._offload_dir() if self.will_stream else None
            return fp8.load_fp8_model(spec.name, offload_dir=folder, **options)
        towers = spec.towers if self._has_idle_towers else []
        if self._streaming is None or not (self._reads_in_place or towers) or not spec.can_read_in_place():
            return None
        options |= {"budget": self._weight_budget if self.will_stream else _NO_LIMIT, "idle": towers}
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
        """Start streaming the frozen weights, and move idle towers off the device. Call it once the adapter is on."""
        streaming, idle = self._streaming, self._idle_modules(model)
        if streaming is None or not (self.will_stream or idle) or streaming.streaming_handle(model) is not None:
            return
        trainable = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        budget = _NO_LIMIT if self._weight_budget is None else self._weight_budget + trainable
        streaming.stream_weights(
            unwrapped(model), budget=budget, device=self._device, offload_dir=self._settings.offload_dir, idle=idle
        )

    def _idle_modules(self, model: Any) -> list[str]:
        """Return the towers to keep off the device. A model that is spread over several devices keeps them."""
        is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        return tower_names(model) if self._has_idle_towers and not is_spread else []

    def _offload_dir(self) -> str:
        """Return the folder that streaming itself would choose, which avoids one in RAM."""
        place = import_sibling("offload_weights.tiers.place", "Streaming")
        return self._settings.offload_dir or str(place.default_folder())
