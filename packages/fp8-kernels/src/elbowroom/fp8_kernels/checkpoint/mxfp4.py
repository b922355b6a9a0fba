"""gpt-oss's MXFP4 experts as FP8 ones. e4m3 has every 4-bit value, and the scales stay, so no weight changes."""

import torch
from torch import Tensor

from ..quantized import Quantized

CODES_SUFFIX, SCALES_SUFFIX = "_blocks", "_scales"
MXFP4_BLOCK = (32, 1)  # The model holds [experts, inputs, outputs], and 32 inputs have one scale.

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of e2m1. The fourth bit is the sign


def from_mxfp4(packed: Tensor, scales: Tensor) -> Quantized:
    """`packed` is [experts, outputs, blocks, 16], two weights a byte and the low half first.

    `scales` is [experts, outputs, blocks], in e8m0.
    """
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    if (packed.dtype, scales.dtype) != (torch.uint8, torch.uint8):
        raise TypeError(f"MXFP4's blocks and scales are uint8, and these are {packed.dtype} and {scales.dtype}.")
    if scales.ndim != 3 or packed.shape != (*scales.shape, 16):
        raise ValueError(f"its MXFP4 blocks of {list(packed.shape)} do not fit their scales of {list(scales.shape)}.")
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)]).to(torch.float8_e4m3fn).view(torch.uint8)
    # For each byte, its two codes as one number.
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int16)[:, 0]
    experts, outputs, blocks = scales.shape
    codes = torch.empty(experts, blocks * 32, outputs, dtype=torch.uint8)
    for expert in range(experts):  # One at a time, as the indices take four times the room.
        codes[expert] = pairs.index_select(0, packed[expert].flatten().int()).view(torch.uint8).view(outputs, -1).T
    return Quantized(codes.view(torch.float8_e4m3fn), scales.mT.contiguous(), MXFP4_BLOCK)
