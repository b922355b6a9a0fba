"""Listing a checkpoint's tensors with their sizes and quantization errors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..layout import Block, prefix_errors
from ..quantized import Quantized
from .conversion import tensors_to_quantize
from .weights import StoredWeights


class Entry(NamedTuple):
    """One tensor of a checkpoint.

    Attributes:
        fp8_bytes: The size in FP8 including scales, or the stored size if the tensor stays unquantized.
        block: The block size, or None if the tensor stays unquantized.
        error: The norm of the quantization error divided by the norm of the weight.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored_bytes: int
    fp8_bytes: int
    block: Block | None
    error: float | None


def inspect_checkpoint(
    stored: StoredWeights, original: StoredWeights | None, block: Block, skip: Sequence[str], trust_remote_code: bool
) -> Iterator[Entry]:
    """Yield an entry for every tensor.

    An unquantized checkpoint is quantized in memory to measure the errors. An FP8 checkpoint is compared with
    `original`, or its errors are estimated if that is None.
    """
    selected = set() if stored.layout else tensors_to_quantize(stored, skip, trust_remote_code)[0]
    for name in tqdm(sorted(stored.names, key=_natural_key), "Reading", unit=" tensors", leave=False):
        weight = stored.read(name)
        if isinstance(weight, Quantized):
            size = weight.codes.nbytes + weight.grid.nbytes
            error = _expected_error(weight) if original is None else _error(weight, _original(original, name, weight))
            yield Entry(name, weight.codes.shape, weight.codes.dtype, size, size, weight.block, error)
        elif name in selected:
            with prefix_errors(name):
                probe = Quantized.of(weight, block)
            size = probe.codes.nbytes + probe.grid.nbytes
            yield Entry(name, weight.shape, weight.dtype, weight.nbytes, size, block, _error(probe, weight))
        else:
            yield Entry(name, weight.shape, weight.dtype, weight.nbytes, weight.nbytes, None, None)


def _natural_key(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def _original(original: StoredWeights, name: str, like: Quantized) -> Tensor:
    weight = original.read_unquantized(name, torch.float32) if name in original.files else None
    if weight is None or weight.shape != like.codes.shape:
        raise ValueError(f"{name}: {original.files.folder} has no such tensor with the shape {list(like.codes.shape)}.")
    return weight


def _error(weight: Quantized, original: Tensor) -> float:
    return _relative_norm(weight.dequantized(torch.float32).sub_(original), original.float())


def _expected_error(weight: Quantized) -> float:
    """Estimate the relative error. Rounding is uniform over a gap between codes, so its RMS is gap / sqrt(12)."""
    limits = torch.finfo(weight.codes.dtype)
    exponent_bits = 0x78 if weight.codes.dtype == torch.float8_e4m3fn else 0x7C
    # Clearing a code's fraction gives the power of two below it. The gap between codes is `eps` times that power.
    powers = (weight.codes.view(torch.uint8) & exponent_bits).view(weight.codes.dtype)
    gaps = weight._replace(codes=powers).dequantized(torch.float32).mul_(limits.eps)
    return _relative_norm(gaps, weight.dequantized(torch.float32)) / math.sqrt(12)


def _relative_norm(error: Tensor, weight: Tensor) -> float:
    return float(error.norm() / weight.norm().clamp(min=torch.finfo(torch.float32).tiny))
