"""A checkpoint's weights, with each FP8 one joined to its scales."""

import os
from typing import Any

import torch
from torch import Tensor

from ..layout import FP8_DTYPES, as_grid, float_scales, naming, settle_layout
from ..quantized import SCALE_SUFFIX, Quantized
from .config import WHOLE, read_layout
from .files import MODELOPT_CONFIG, Files, read_json
from .mxfp4 import CODES_SUFFIX, SCALES_SUFFIX, from_mxfp4

# For rounding activations and the KV cache, which stay wide here.
_UNUSED_PARTS = {"input_scale", "input_scale_ub", "output_scale", "activation_scale"}
_UNUSED_PARTS |= {"k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_bias", "v_bias"}
_UNUSED_OF_STACKS = ("proj_activation_scale", "proj_input_scale", "proj_output_scale")


class StoredWeights:
    def __init__(self, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
        self.files = Files(name_or_path, **hub_options)
        config = self.files.config
        settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if settings is None and (self.files.folder / MODELOPT_CONFIG).is_file():
            settings = {"quant_method": "modelopt"} | read_json(self.files.folder / MODELOPT_CONFIG)
        self.layout = None if settings is None else read_layout(settings)

        is_mxfp4 = self.layout is not None and self.layout.method == "mxfp4"
        packed = [name for name in self.files.names if is_mxfp4 and name.endswith(CODES_SUFFIX)]
        self._mxfp4 = {name.removesuffix(CODES_SUFFIX) for name in packed}
        self._scales = {name: scale for name in self.files.names if (scale := self._scale_name(name))}
        parts = {*self._scales.values(), *(f"{name}_zero_point" for name in self._scales)}
        parts |= {name + suffix for name in self._mxfp4 for suffix in (CODES_SUFFIX, SCALES_SUFFIX)}
        if self.layout is not None:
            parts |= {name for name in self.files.names if name.rpartition(".")[2] in _UNUSED_PARTS}
            parts |= {name for name in self.files.names if name.endswith(_UNUSED_OF_STACKS)}
        self.names = [name for name in self.files.names if name not in parts] + sorted(self._mxfp4)
        if self.layout is None and self._scales:
            raise ValueError(
                f"{next(iter(self._scales))}: it has scales, but {self.files.folder} has no `quantization_config` "
                "to give their block size."
            )

    def is_fp8(self, name: str) -> bool:
        return name in self._scales or name in self._mxfp4

    def read(self, name: str) -> Tensor | Quantized:
        with naming(name):
            if self.is_fp8(name):
                weight = self._read_mxfp4(name) if name in self._mxfp4 else self._read_fp8(name)
                if not float_scales(weight.grid).isfinite().all():
                    raise ValueError("it has scales that are NaN or infinite.")
                return weight
            tensor = self.files.read(name)
            if tensor.is_floating_point() and tensor.itemsize == 1:
                raise ValueError(f"it is {tensor.dtype}, and its scale `{name}{SCALE_SUFFIX}` is missing.")
            return tensor

    def _read_mxfp4(self, name: str) -> Quantized:
        if name + SCALES_SUFFIX not in self.files:
            raise ValueError(f"its scales `{name}{SCALES_SUFFIX}` are missing.")
        return from_mxfp4(self.files.read(name + CODES_SUFFIX), self.files.read(name + SCALES_SUFFIX))

    def _read_fp8(self, name: str) -> Quantized:
        assert self.layout is not None
        codes, scales = self.files.read(name), self.files.read(self._scales[name])
        if codes.dtype not in FP8_DTYPES:
            raise TypeError(f"it has scales, but is {codes.dtype}, not float8_e4m3fn or float8_e5m2.")
        if f"{name}_zero_point" in self.files and self.files.read(f"{name}_zero_point").float().any():
            raise ValueError("it has a zero point, and only symmetric FP8 is supported.")
        if self.layout.method == "modelopt" and codes.ndim == 2 and scales.shape[1::2] == (1, 1):
            scales = scales[:, 0, :, 0]  # A grid is stored as [rows, 1, columns, 1].
        if self.layout.method == "modelopt" and codes.ndim == 3 and self.layout.blocks == ((1, WHOLE),):
            # Stacked experts are [experts, inputs, outputs] there, with a scale for each output.
            grid, block = settle_layout(codes, scales.reshape(len(codes), 1, -1), (codes.shape[1], 1))
        else:
            declared = self.layout.block_of(codes.shape, as_grid(scales, codes.shape).shape) if scales.ndim else None
            grid, block = settle_layout(codes, scales, declared)
        return Quantized(codes, (grid if grid.dtype == torch.uint8 else grid.float()).contiguous(), block)

    def _scale_name(self, name: str) -> str | None:
        # An ordinary model may have a parameter that is merely called `<name>_scale`.
        suffixes = (SCALE_SUFFIX,) if self.layout is None else (SCALE_SUFFIX, "_scale", "_weight_scale")
        return next((name + suffix for suffix in suffixes if name + suffix in self.files), None)
