"""The layout of an FP8 weight, and the checks for it.

These terms are used throughout the package:

- The *codes* are the FP8 values of a weight: one matrix, or a 3-D stack of matrices.
- A *block* is a (rows, columns) tile of codes that share a scale. Blocks tile the last two dimensions. If a side does
  not divide its dimension, the last block is shorter.
- The *grid* holds one scale per block, and has as many dimensions as the codes.

The value of a weight is its code times the scale of its block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Block = tuple[int, int]  # A block's size is (rows, columns).

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # The byte b means 2 ** (b - 127).
E4M3_MAX = 448.0
STANDARD_BLOCK_SIDE = 128


def validate_block(block_size: Sequence[int]) -> Block:
    """Return `block_size` as a tuple. Raise ValueError unless it is two positive integers."""
    if not (
        isinstance(block_size, (tuple, list))
        and len(block_size) == 2
        and all(isinstance(size, int) and not isinstance(size, bool) and size > 0 for size in block_size)
    ):
        raise ValueError(f"`block_size` must be two positive integers, rows and columns, not {block_size!r}.")
    return block_size[0], block_size[1]


def ceil_div(size: int, divisor: int) -> int:
    """Divide and round up."""
    return (size + divisor - 1) // divisor


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the scales for a weight of this shape and block size."""
    return (*shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1]))


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    """Raise TypeError unless the dtype of the argument `name` is allowed."""
    if dtype not in allowed:
        names = ", ".join(str(option).removeprefix("torch.") for option in allowed)
        raise TypeError(f"`{name}` must be one of {names}, not {dtype}.")


def check_matrix(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """Raise unless the argument `name` is a 2-D or 3-D tensor with one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}.")
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.ndim not in (2, 3):
        raise ValueError(f"`{name}` must be a matrix or a 3-D stack of them, but has the shape {list(tensor.shape)}.")


def validate_layout(codes: Tensor, scales: Tensor | None, block_size: Sequence[int] | None) -> tuple[Tensor, Block]:
    """Check that scales fit a weight. Return them viewed as a grid, with the given or inferred block size."""
    check_matrix("W", codes, FP8_DTYPES)
    if not isinstance(scales, Tensor):
        raise ValueError(f"`scale_inv` is missing: an FP8 weight needs a tensor of scales, not {scales!r}.")
    check_dtype("scale_inv", scales.dtype, COMPUTE_DTYPES + EXPONENT_DTYPES)
    if scales.device != codes.device:
        raise ValueError(f"`W` is on {codes.device}, but `scale_inv` is on {scales.device}.")
    grid = as_grid(scales, codes.shape)
    if grid.dtype == torch.float8_e8m0fnu:
        grid = grid.view(torch.uint8)

    if block_size is None or scales.ndim == 0:
        block = _infer_side(codes.shape, grid.shape, -2), _infer_side(codes.shape, grid.shape, -1)
    else:
        block = validate_block(block_size)
        if tuple(grid.shape) != grid_shape(codes.shape, block):
            raise ValueError(
                f"`scale_inv` has the shape {list(scales.shape)}, but a weight of {list(codes.shape)} with "
                f"`block_size` {block} needs {list(grid_shape(codes.shape, block))}."
            )
    return grid, block


def as_grid(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """View per-tensor, per-matrix, per-row or per-block scales with as many dimensions as a weight of `shape`."""
    stack = tuple(shape[:-2])
    if scales.ndim == len(shape) and tuple(scales.shape[:-2]) == stack:
        return scales
    if scales.numel() == 1:
        return scales.reshape(()).expand(*stack, 1, 1)
    if tuple(scales.shape) in (stack, (*stack, 1)):  # There is one scale per matrix.
        return scales.reshape(*stack, 1, 1)
    if tuple(scales.shape) == tuple(shape[:-1]):  # There is one scale per row.
        return scales.unsqueeze(-1)
    raise ValueError(
        f"`scale_inv` has the shape {list(scales.shape)}, but no `block_size` gives that for a weight of {list(shape)}."
    )


def _infer_side(shape: Sequence[int], grid: Sequence[int], dim: int) -> int:
    """Infer the block's side along `dim` from the number of scales, by the rules in `dequantize_fp8`."""
    size, count = shape[dim], grid[dim]
    if count == 1:
        return max(size, 1)
    if count == ceil_div(size, STANDARD_BLOCK_SIDE):
        return STANDARD_BLOCK_SIDE
    if 0 < count <= size and size % count == 0 and is_power_of_two(size // count):
        return size // count
    raise ValueError(
        f"`scale_inv` has the shape {list(grid)}, so the block size of a {list(shape)} weight is unknown: "
        f"{count} scales for {size} {'rows' if dim == -2 else 'columns'}. Pass `block_size`."
    )


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def float_scales(grid: Tensor) -> Tensor:
    """Convert scales to float32. uint8 scales are read as e8m0 exponents."""
    return (grid.view(torch.float8_e8m0fnu) if grid.dtype == torch.uint8 else grid).float()


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Put `name` in front of the message of any TypeError or ValueError that is raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


def is_fp8(tensor: object) -> bool:
    """Return whether the object is a tensor with an FP8 dtype."""
    return isinstance(tensor, Tensor) and tensor.dtype in FP8_DTYPES
