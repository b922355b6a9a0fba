"""Reading a checkpoint's weights, with each FP8 weight joined to its scales."""

import os
from typing import Any

import torch
from torch import Tensor

from ..layout import FP8_DTYPES, as_grid, float_scales, prefix_errors, validate_layout
from ..quantized import SCALE_SUFFIX, Quantized
from .config import FULL_SIDE, read_layout
from .files import MODELOPT_CONFIG, CheckpointFiles, read_json
from .mxfp4 import CODES_SUFFIX, SCALES_SUFFIX, from_mxfp4

# These tensors quantize activations and the KV cache, which stay unquantized here.
_UNUSED_PARTS = {"input_scale", "input_scale_ub", "output_scale", "activation_scale"}
_UNUSED_PARTS |= {"k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_bias", "v_bias"}
_UNUSED_OF_STACKS = ("proj_activation_scale", "proj_input_scale", "proj_output_scale")


class StoredWeights:
    """The weights of a checkpoint in any supported format.

    Attributes:
        files: The raw files.
        layout: The FP8 layout, or None for an unquantized checkpoint.
        names: The names of the weights, without their scales and other quantization tensors.
    """

    def __init__(self, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
        self.files = CheckpointFiles(name_or_path, **hub_options)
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
        """Read and validate a weight. An FP8 weight comes with its scales."""
        with prefix_errors(name):
            if self.is_fp8(name):
                weight = self._read_mxfp4(name) if name in self._mxfp4 else self._read_fp8(name)
                if not float_scales(weight.grid).isfinite().all():
                    raise ValueError("it has scales that are NaN or infinite.")
                return weight
            tensor = self.files.read(name)
            if tensor.is_floating_point() and tensor.itemsize == 1:
                raise ValueError(f"it is {tensor.dtype}, and its scale `{name}{SCALE_SUFFIX}` is missing.")
            return tensor

    def read_unquantized(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a weight, dequantizing it to `dtype` if it is FP8. Other weights keep their dtype."""
        weight = self.read(name)
        return weight.dequantized(dtype) if isinstance(weight, Quantized) else weight

    def _read_mxfp4(self, name: str) -> Quantized:
        if name + SCALES_SUFFIX not in self.files:
            raise ValueError(f"its scales `{name}{SCALES_SUFFIX}` are missing.")
        return from_mxfp4(self.files.read(name + CODES_SUFFIX), self.files.read(name + SCALES_SUFFIX))

    def _read_fp8(self, name: str) -> Quantized:
        """Read an FP8 weight, and normalize its scales to a contiguous grid."""
        assert self.layout is not None
        codes, scales = self.files.read(name), self.files.read(self._scales[name])
        if codes.dtype not in FP8_DTYPES:
            raise TypeError(f"it has scales, but is {codes.dtype}, not float8_e4m3fn or float8_e5m2.")
        if f"{name}_zero_point" in self.files and self.files.read(f"{name}_zero_point").float().any():
            raise ValueError("it has a zero point, but only symmetric FP8 is supported.")
        if self.layout.method == "modelopt" and codes.ndim == 2 and scales.shape[1::2] == (1, 1):
            scales = scales[:, 0, :, 0]  # ModelOpt stores a grid as [rows, 1, columns, 1].
        if self.layout.method == "modelopt" and codes.ndim == 3 and self.layout.blocks == ((1, FULL_SIDE),):
            # ModelOpt stacks experts as [experts, inputs, outputs], with one scale per output.
            grid, block = validate_layout(codes, scales.reshape(len(codes), 1, -1), (codes.shape[1], 1))
        else:
            declared = self.layout.block_of(codes.shape, as_grid(scales, codes.shape).shape) if scales.ndim else None
            grid, block = validate_layout(codes, scales, declared)
        return Quantized(codes, (grid if grid.dtype == torch.uint8 else grid.float()).contiguous(), block)

    def _scale_name(self, name: str) -> str | None:
        """Return the name of the tensor that holds a weight's scales, or None if there is none."""
        # An unquantized model may have a parameter that is merely called `<name>_scale`.
        suffixes = (SCALE_SUFFIX,) if self.layout is None else (SCALE_SUFFIX, "_scale", "_weight_scale")
        return next((name + suffix for suffix in suffixes if name + suffix in self.files), None)
