"""A matrix in 4 or 8 bits, with PyTorch's own kernels for its product. Only drafts use it, so it may be inexact."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.private_api import int4_product, int8_product, pack_int4

_GROUP = 32  # In 4 bits, this many weights of a row share a scale and a zero point.
_BLOCK_WEIGHTS = 2**19  # This many weights are held in float32 at a time.


def has_int4_kernel(device: torch.device) -> bool:
    """Tell whether a device multiplies by 4-bit weights. A GPU needs Ampere. One that is only described has it."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return True


def low_bit_bytes(outputs: int, inputs: int, bits: int) -> int:
    """Return the size of a matrix. One whose shape the 4-bit kernels do not take has 8 bits."""
    if bits == 4 and _suits_kernels(outputs, inputs):
        return outputs * (inputs // 2 + 4 * inputs // _GROUP)
    return outputs * (inputs + 2)


def _suits_kernels(outputs: int, inputs: int) -> bool:
    return outputs % 16 == 0 and inputs % _GROUP == 0


class LowBitMatrix:
    """Computes about `rows @ weight.T`, for a `weight` of [outputs, inputs] that is rounded to the nearest."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        self._suits_kernels = _suits_kernels(*weight.shape)
        self._is_int4 = bits == 4 and self._suits_kernels
        rows, quantized = max(_BLOCK_WEIGHTS // weight.shape[1], 1), _in_4_bits if self._is_int4 else _in_8_bits
        codes = weight.new_empty(weight.shape, dtype=torch.int8)
        blocks = zip(weight.split(rows), codes.split(rows), strict=True)
        scales = torch.cat([quantized(block.float(), target) for block, target in blocks]).bfloat16()
        self._codes = pack_int4(codes) if self._is_int4 else codes
        self._scales = scales.transpose(0, 1).contiguous() if self._is_int4 else scales

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def __call__(self, rows: Tensor) -> Tensor:
        """Multiply [rows, inputs]. The result has their dtype."""
        if self._is_int4:
            return int4_product(_aligned_bfloat16(rows), self._codes, _GROUP, self._scales).to(rows.dtype)
        if rows.is_cpu and self._suits_kernels:
            return int8_product(_aligned_bfloat16(rows), self._codes, self._scales).to(rows.dtype)
        # CUDA's int8 kernel has one thread for each output, and no tensor cores. Scaling first keeps float16 in range.
        return F.linear(rows, self._codes * self._scales.to(rows.dtype)[:, None])


def _aligned_bfloat16(rows: Tensor) -> Tensor:
    """The kernels are vectorized only for bfloat16, and read whole vectors from aligned addresses."""
    return rows.to(torch.bfloat16, copy=bool(rows.storage_offset())).contiguous()


def _in_8_bits(weight: Tensor, codes: Tensor) -> Tensor:
    """Fill in the codes, and return each row's scale."""
    scales = (weight.abs().amax(1) / 127).clamp_(min=1e-12).bfloat16()
    codes.copy_((weight / scales[:, None]).round_().clamp_(-127, 127))
    return scales


def _in_4_bits(weight: Tensor, codes: Tensor) -> Tensor:
    """Fill in the codes, and return [rows, groups, 2]. A weight is then `(code - 8) * scale + zero`."""
    groups = weight.reshape(len(weight), -1, _GROUP)
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((highest - lowest) / 15).clamp_(min=1e-12).bfloat16()
    zeros = (lowest + 8 * scales).bfloat16()
    codes.copy_((groups - zeros).div_(scales).round_().add_(8).clamp_(0, 15).flatten(1))
    return torch.cat([scales, zeros], -1)
