"""Linear layers with an FP8 weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layout import Block, checked_block, grid_shape
from ..ops import product
from ..quantized import Quantized
from .storage import FP8Module


class _FP8Matrix(FP8Module):
    weight: Tensor
    weight_scale_inv: Tensor

    @property
    def block_size(self) -> Block:
        return self.block_sizes["weight"]

    def dequantize(self) -> Tensor:
        """The weight in `compute_dtype`."""
        return self.quantized("weight").dequantized(self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """peft calls `dequantize` on a layer that has this. Otherwise DoRA would read the codes as weights."""
        return self.weight


class FP8Linear(_FP8Matrix, nn.Linear):
    """`nn.Linear` with a frozen FP8 `weight`, and a `weight_scale_inv` for each block of it.

    A new one holds zeros, for `load_state_dict` to fill. `dtype` is that of the bias and of adapters.
    `to(dtype)` leaves the weight and its scales as they are.
    """

    wide_class = nn.Linear
    quantize_input = False  # as in `fp8_linear`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        block_size: Sequence[int] = (128, 128),
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.block_sizes, self.compute_dtype = {}, dtype or torch.get_default_dtype()
        block = checked_block(block_size)
        codes = torch.zeros(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        grid = torch.ones(grid_shape(codes.shape, block), dtype=torch.float32, device=device)
        self.hold(self, "weight", Quantized(codes, grid, block))
        offsets = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", offsets)

    @classmethod
    def from_linear(cls, linear: nn.Linear, block_size: Sequence[int] = (128, 128)) -> "FP8Linear":
        """A quantized copy, which shares the bias."""
        weight = Quantized.of(linear.weight, checked_block(block_size))
        layer = cls(linear.in_features, linear.out_features, False, "meta", linear.weight.dtype)
        layer.hold(layer, "weight", weight)
        layer.bias = linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        operands = input, self.weight, self.weight_scale_inv, self.bias, self.block_sizes["weight"]
        return product(*operands, transpose=True, quantize_input=self.quantize_input)


class FP8Conv1D(_FP8Matrix):
    """For GPT-2's `Conv1D`: a linear layer whose weight is [inputs, outputs]."""

    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.weight_scale_inv, self.bias, self.block_size, transpose=False)
