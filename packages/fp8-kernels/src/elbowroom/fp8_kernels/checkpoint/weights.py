"""A checkpoint's weights, with each FP8 one joined to its scales."""

import os
from typing import Any

import torch
from torch import Tensor

from ..layout import FP8_DTYPES, as_grid, float_scales, naming, settle_layout
from ..quantized import SCALE_SUFFIX, Quantized
from .config import read_layout
from .files import Files

# For rounding activations and the cache, which stay wide here.
_UNUSED_PARTS = ("input_scale", "input_scale_ub", "output_scale", "activation_scale", "k_scale", "v_scale", "kv_scale")


class StoredWeights:
    def __init__(self, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
        self.files = Files(name_or_path, **hub_options)
        config = self.files.config
        settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        self.layout = None if settings is None else read_layout(settings)

        self._scales = {name: scale for name in self.files.names if (scale := self._scale_name(name))}
        parts = {*self._scales.values(), *(f"{name}_zero_point" for name in self._scales)}
        if self.layout is not None:
            parts |= {name for name in self.files.names if name.rpartition(".")[2] in _UNUSED_PARTS}
            parts |= {name for name in self.files.names if name.endswith("proj_activation_scale")}  # of stacked experts
        self.names = [name for name in self.files.names if name not in parts]
        if self.layout is None and self._scales:
            raise ValueError(
                f"{next(iter(self._scales))}: it has scales, but {self.files.folder} has no `quantization_config` "
                "to give their block size."
            )

    def is_fp8(self, name: str) -> bool:
        return name in self._scales

    def read(self, name: str) -> Tensor | Quantized:
        with naming(name):
            weight = self.files.read(name)
            if name not in self._scales:
                if weight.is_floating_point() and weight.itemsize == 1:
                    raise ValueError(f"it is {weight.dtype}, and its scale `{name}{SCALE_SUFFIX}` is missing.")
                return weight
            if weight.dtype not in FP8_DTYPES:
                raise TypeError(f"it has scales, but is {weight.dtype}, not float8_e4m3fn or float8_e5m2.")
            if f"{name}_zero_point" in self.files and self.files.read(f"{name}_zero_point").float().any():
                raise ValueError("it has a zero point, and only symmetric FP8 is supported.")
            assert self.layout is not None
            scales = self.files.read(self._scales[name])
            declared = self.layout.block_of(weight.shape, as_grid(scales, weight.shape).shape) if scales.ndim else None
            grid, block = settle_layout(weight, scales, declared)
            if not float_scales(grid).isfinite().all():
                raise ValueError("it has scales that are NaN or infinite.")
            return Quantized(weight, (grid if grid.dtype == torch.uint8 else grid.float()).contiguous(), block)

    def _scale_name(self, name: str) -> str | None:
        # An ordinary model may have a parameter that is merely called `<name>_scale`.
        suffixes = (SCALE_SUFFIX,) if self.layout is None else (SCALE_SUFFIX, "_scale")
        return next((name + suffix for suffix in suffixes if name + suffix in self.files), None)
