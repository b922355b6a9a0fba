"""Linear layers with an FP8 weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layout import Block, grid_shape, validate_block
from ..ops import product
from ..quantized import Quantized
from .storage import FP8Module


class _FP8Matrix(FP8Module):
    """The members that all layers with a single FP8 `weight` share."""

    weight: Tensor
    weight_scale_inv: Tensor

    @property
    def block_size(self) -> Block:
        """The (rows, columns) of the weight that share a scale."""
        return self.block_sizes["weight"]

    def dequantize(self) -> Tensor:
        """Dequantize the weight, leaving the layer unchanged.

        Returns:
            A new tensor with the shape of `weight`, in `compute_dtype`.
        """
        return self.quantized("weight").dequantized(self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """The FP8 weight. Its presence makes peft call `dequantize`, so DoRA does not use the raw FP8 values."""
        return self.weight


class FP8Linear(_FP8Matrix, nn.Linear):
    """An `nn.Linear` with a frozen FP8 weight and one scale per block.

    A new layer holds zeros, for `load_state_dict` to fill. Use `from_linear` to quantize an existing layer.
    `to(dtype)` casts the bias, and leaves the weight and its scales unchanged.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        bias: Whether the layer has a bias.
        device: The device of the parameters.
        dtype: The dtype of the bias, of adapters and of `dequantize()`. The default is torch's default dtype.
        block_size: The (rows, columns) of the weight that share a scale.

    Attributes:
        weight: The FP8 values, of shape [out_features, in_features].
        weight_scale_inv: The scales, of shape [ceil(out_features / rows), ceil(in_features / columns)].
        quantize_input: Set this to True to round the input to FP8 too, as in `fp8_linear`.

    Raises:
        ValueError: If `block_size` is not two positive integers.
    """

    wide_class = nn.Linear
    quantize_input = False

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
        block = validate_block(block_size)
        codes = torch.zeros(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        grid = torch.ones(grid_shape(codes.shape, block), dtype=torch.float32, device=device)
        self.hold(self, "weight", Quantized(codes, grid, block))
        zero_bias = nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", zero_bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, block_size: Sequence[int] = (128, 128)) -> "FP8Linear":
        """Make a quantized copy of a linear layer.

        Args:
            linear: The layer to copy. It is not changed.
            block_size: The (rows, columns) of the weight that share a scale.

        Returns:
            A new layer on the same device, which shares the bias of `linear`.

        Raises:
            TypeError: If the weight is not float16, bfloat16, float32 or float64.
            ValueError: If the weight has non-finite values, or `block_size` is invalid.
        """
        weight = Quantized.of(linear.weight, validate_block(block_size))
        layer = cls(linear.in_features, linear.out_features, False, "meta", linear.weight.dtype)
        layer.hold(layer, "weight", weight)
        layer.bias = linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        """Compute `input @ weight.T + bias` with `fp8_linear`'s kernels.

        Args:
            input: A float tensor of shape [..., in_features].

        Returns:
            A tensor of shape [..., out_features].

        Raises:
            TypeError: If `input` is not float16, bfloat16, float32 or float64.
            ValueError: If `input` has the wrong width or device, or the weight requires a gradient.
        """
        operands = input, self.weight, self.weight_scale_inv, self.bias, self.block_size
        return product(*operands, transpose=True, quantize_input=self.quantize_input)


class FP8Conv1D(_FP8Matrix):
    """A mixin for GPT-2's `Conv1D`, a linear layer whose weight has the shape [inputs, outputs]."""

    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.weight_scale_inv, self.bias, self.block_size, transpose=False)
