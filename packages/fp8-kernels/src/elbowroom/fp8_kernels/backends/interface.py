"""What a back end provides."""

from typing import Protocol

from torch import Tensor

from ..layout import Block


class Backend(Protocol):
    def quantize(self, weight: Tensor, block: Block, codes: Tensor, grid: Tensor) -> None:
        """Fill `codes` and `grid`, which are contiguous. A block that is not finite gets a scale that is not."""

    def dequantize(self, codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
        """Fill `out`, which is contiguous."""

    def matmul(
        self, x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool
    ) -> Tensor:
        """`x @ weight.T + bias` if `transpose`, or else `x @ weight + bias`. The result is contiguous."""

    def fp8_matmul(self, x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
        """`x @ weight.T + bias`, with each row of `x` first rounded to FP8, in blocks of `INPUT_BLOCK`."""

    def gated(self, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        """`activation(gate) * up`, for contiguous tensors of one shape."""

    def gated_backward(self, grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
        """The gradients of `gate` and `up`."""
