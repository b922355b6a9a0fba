"""A base model's stored tensors, with the values that they had in training: dequantized, or rounded as they were."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..memory.siblings import import_sibling
from ..model.loading.quantization import Quantization, quantized_format
from .tensor_files import Layout, TensorFiles

_BLOCK_VALUES = 2**22
_FOUR_BIT_STATE = ".quant_state.bitsandbytes__"


class BaseWeights:
    """Reads a checkpoint, whose `quantization` may be FP8 or bitsandbytes'. Dequantized tensors count as `dtype`.

    Attributes:
        layouts: Each weight's, by its stored name. Scales are not among them.
    """

    def __init__(self, folder: Path, quantization: Quantization, dtype: torch.dtype) -> None:
        self._files = TensorFiles(folder)
        self.layouts, self._dtype = dict(self._files.layouts), dtype
        self._whole: dict[str, Callable[[], Tensor]] = {}  # These cannot be read by rows.
        if quantized_format(quantization) == "fp8":
            self._find_fp8(folder)
        elif quantization.get("quant_method") == "bitsandbytes":
            self._find_bitsandbytes()
        elif quantization:
            method = quantization["quant_method"]
            raise InputError(f"Weights that {method} has quantized cannot be merged. Give the unquantized base.")

    def read(self, name: str) -> Tensor:
        return self._whole[name]() if name in self._whole else self._files.read(name)

    def blocks(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Yield a tensor's rows, a few million values at a time."""
        shape, whole = self.layouts[name].shape, self.read(name) if name in self._whole else None
        count = max(_BLOCK_VALUES // max(math.prod(shape[1:]), 1), 1)
        for rows in (slice(start, start + count) for start in range(0, shape[0] if shape else 1, count)):
            yield rows, self._files.read(name, rows) if whole is None else torch.atleast_1d(whole)[rows]

    def replace(self, name: str, values: Tensor) -> None:
        """Use `values` in place of a stored tensor."""
        self.layouts[name], self._whole[name] = self.layouts[name]._replace(shape=tuple(values.shape)), lambda: values

    def duplicate(self, source: str, name: str) -> None:
        """Add a tensor with the values that `source` has now."""
        self.layouts[name] = self.layouts[source]
        self._files.add_alias(source, name)
        if source in self._whole:
            self._whole[name] = self._whole[source]

    def round_with(self, name: str, rounding: Callable[[Tensor], Tensor]) -> None:
        """Pass a stored tensor through `rounding` when it is read."""
        self._whole[name] = lambda: rounding(self._files.read(name))

    def _find_fp8(self, folder: Path) -> None:
        import_sibling("fp8_kernels", "An FP8 checkpoint")
        stored = import_sibling("fp8_kernels.checkpoint.weights", "An FP8 checkpoint").StoredWeights(folder)
        self.layouts = {name: self.layouts[name] for name in stored.names if name in self.layouts}
        for name in filter(stored.is_fp8, stored.names):
            shape = self.layouts[name].shape if name in self.layouts else tuple(stored.read(name).codes.shape)
            self.layouts[name] = Layout(shape, self._dtype)
            self._whole[name] = partial(stored.read_unquantized, name, torch.float32)

    def _find_bitsandbytes(self) -> None:
        files = self._files
        for key in list(self.layouts):
            if _FOUR_BIT_STATE in key:
                name, state = key.partition(_FOUR_BIT_STATE)[0], json.loads(files.read(key).numpy().tobytes())
                parts = [part for part in files.layouts if part.startswith(f"{name}.")]
                shape, read = tuple(state["shape"]), partial(self._read_4_bit, name, parts)
            elif key.endswith(".SCB"):
                name, parts = f"{key.removesuffix('SCB')}weight", [key, f"{key.removesuffix('SCB')}weight_format"]
                shape, read = files.layouts[name].shape, partial(self._read_8_bit, name, key)
            else:
                continue
            self.layouts = {kept: layout for kept, layout in self.layouts.items() if kept not in parts}
            self.layouts[name], self._whole[name] = Layout(shape, self._dtype), read

    def _read_4_bit(self, name: str, parts: list[str]) -> Tensor:
        stored = {part.removeprefix(f"{name}."): self._files.read(part) for part in parts}
        state = _bitsandbytes().QuantState.from_dict(stored, torch.device("cpu"))
        values: Tensor = _bitsandbytes().dequantize_4bit(self._files.read(name), state)
        return values.view(state.shape)

    def _read_8_bit(self, name: str, scales: str) -> Tensor:
        return self._files.read(name).float().mul_(self._files.read(scales)[:, None] / 127)


def rounded_to_fp8(weight: Tensor, block: tuple[int, int]) -> Tensor:
    fp8 = import_sibling("fp8_kernels", "An adapter that was trained with `fp8`")
    rounded: Tensor = fp8.dequantize_fp8(*fp8.quantize_fp8(weight, block), torch.float32, block_size=block)
    return rounded


def rounded_by_bitsandbytes(weight: Tensor, settings: Quantization, dtype: torch.dtype, transposes: bool) -> Tensor:
    """Return the values that bitsandbytes holds for a weight that was loaded in `dtype`. It `transposes` a Conv1D's."""
    weight = (weight.T if transposes else weight).to(dtype).contiguous()
    rounded = _in_4_bits(weight, settings) if settings.get("load_in_4bit") else _in_8_bits(weight)
    return rounded.T if transposes else rounded


def _in_4_bits(weight: Tensor, settings: Quantization) -> Tensor:
    """Round a weight in place. Given all of it at once, bitsandbytes would take ten times its size."""
    bnb, pieces = _bitsandbytes(), weight.view(1, -1).split(_BLOCK_VALUES, 1)
    quant_type = settings.get("bnb_4bit_quant_type", "fp4")
    codes, states = zip(*(bnb.quantize_4bit(piece, quant_type=quant_type) for piece in pieces), strict=True)
    if settings.get("bnb_4bit_use_double_quant"):  # The scales are quantized too, around their mean.
        scales = torch.cat([state.absmax for state in states])
        scales = (
            bnb.dequantize_blockwise(*bnb.quantize_blockwise(scales - scales.mean(), blocksize=256)) + scales.mean()
        )
        for state, part in zip(states, scales.split([len(state.absmax) for state in states]), strict=True):
            state.absmax = part
    for piece, packed, state in zip(pieces, codes, states, strict=True):
        piece.copy_(bnb.dequantize_4bit(packed, state).view_as(piece))
    return weight


def _in_8_bits(weight: Tensor) -> Tensor:
    codes, scales, _ = _bitsandbytes().int8_vectorwise_quant(weight.half())
    rounded: Tensor = codes.float().mul_(scales[:, None] / 127)
    return rounded


def _bitsandbytes() -> Any:
    if find_spec("bitsandbytes") is None:
        raise InputError("Merging an adapter from a QLoRA run needs bitsandbytes: pip install bitsandbytes")
    from bitsandbytes import functional

    return functional
