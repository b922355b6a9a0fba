"""Converting gpt-oss's MXFP4 experts to FP8. This is exact, because e4m3 holds every 4-bit value."""

import torch
from torch import Tensor

from ..quantized import Quantized

CODES_SUFFIX, SCALES_SUFFIX = "_blocks", "_scales"
MXFP4_BLOCK = (32, 1)  # The model holds [experts, inputs, outputs], and 32 inputs share a scale.

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # These are e2m1's values. The fourth bit is the sign.


def from_mxfp4(packed: Tensor, scales: Tensor) -> Quantized:
    """Unpack MXFP4 experts to FP8 codes of shape [experts, inputs, outputs], keeping their scales.

    `packed` is [experts, outputs, blocks, 16], with two weights per byte and the low four bits first.
    `scales` is [experts, outputs, blocks], in e8m0.
    """
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    if (packed.dtype, scales.dtype) != (torch.uint8, torch.uint8):
        raise TypeError(f"MXFP4's blocks and scales must be uint8, but are {packed.dtype} and {scales.dtype}.")
    if scales.ndim != 3 or packed.shape != (*scales.shape, 16):
        raise ValueError(f"its MXFP4 blocks of {list(packed.shape)} do not fit their scales of {list(scales.shape)}.")
    values = torch.tensor([*_MAGNITUDES, *(-size for size in _MAGNITUDES)]).to(torch.float8_e4m3fn).view(torch.uint8)
    # This table maps a packed byte to its two FP8 codes, viewed as one int16.
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int16)[:, 0]
    experts, outputs, blocks = scales.shape
    codes = torch.empty(experts, blocks * 32, outputs, dtype=torch.uint8)
    for expert in range(experts):  # Go one by one, because int32 indices take four times the memory.
        codes[expert] = pairs.index_select(0, packed[expert].flatten().int()).view(torch.uint8).view(outputs, -1).T
    return Quantized(codes.view(torch.float8_e4m3fn), scales.mT.contiguous(), MXFP4_BLOCK)
