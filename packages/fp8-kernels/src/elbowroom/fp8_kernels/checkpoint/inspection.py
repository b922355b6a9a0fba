"""What a checkpoint holds, and what FP8 costs each of its layers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..layout import Block, naming
from ..quantized import Quantized
from .conversion import tensors_to_quantize
from .weights import StoredWeights


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored_bytes: int
    fp8_bytes: int  # with scales. As stored, for a tensor that stays wide
    block: Block | None  # None for a tensor that stays wide
    error: float | None  # the error's norm over the weight's


def survey(
    stored: StoredWeights, original: StoredWeights | None, block: Block, skip: Sequence[str], trust_remote_code: bool
) -> Iterator[Entry]:
    """An ordinary checkpoint is quantized on trial. An FP8 one is compared with `original`, or else estimated."""
    chosen = set() if stored.layout else tensors_to_quantize(stored, skip, trust_remote_code)[0]
    for name in tqdm(sorted(stored.names, key=_natural), "Reading", unit=" tensors", leave=False):
        weight = stored.read(name)
        if isinstance(weight, Quantized):
            size = weight.codes.nbytes + weight.grid.nbytes
            error = _expected_error(weight) if original is None else _error(weight, _original(original, name, weight))
            yield Entry(name, weight.codes.shape, weight.codes.dtype, size, size, weight.block, error)
        elif name in chosen:
            with naming(name):
                trial = Quantized.of(weight, block)
            size = trial.codes.nbytes + trial.grid.nbytes
            yield Entry(name, weight.shape, weight.dtype, weight.nbytes, size, block, _error(trial, weight))
        else:
            yield Entry(name, weight.shape, weight.dtype, weight.nbytes, weight.nbytes, None, None)


def _natural(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def _original(original: StoredWeights, name: str, like: Quantized) -> Tensor:
    weight = original.read(name) if name in original.files else None
    weight = weight.dequantized(torch.float32) if isinstance(weight, Quantized) else weight
    if weight is None or weight.shape != like.codes.shape:
        raise ValueError(f"{name}: {original.files.folder} has no such tensor of {list(like.codes.shape)}.")
    return weight


def _error(weight: Quantized, original: Tensor) -> float:
    return _ratio(weight.dequantized(torch.float32).sub_(original), original.float())


def _expected_error(weight: Quantized) -> float:
    """Rounding spreads evenly over the gap between codes, so its deviation is that gap over the root of 12."""
    limits = torch.finfo(weight.codes.dtype)
    exponent_bits = 0x78 if weight.codes.dtype == torch.float8_e4m3fn else 0x7C
    # A code without its fraction is the power of two below it. The gap there is `eps` times that.
    powers = (weight.codes.view(torch.uint8) & exponent_bits).view(weight.codes.dtype)
    gaps = weight._replace(codes=powers).dequantized(torch.float32).mul_(limits.eps)
    return _ratio(gaps, weight.dequantized(torch.float32)) / math.sqrt(12)


def _ratio(error: Tensor, weight: Tensor) -> float:
    return float(error.norm() / weight.norm().clamp(min=torch.finfo(torch.float32).tiny))
