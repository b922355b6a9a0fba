"""Which scale belongs to which weight. Blocks tile the last two dimensions, and the last block is the short one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Block = tuple[int, int]  # rows, columns

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # byte b stands for 2 ** (b - 127)
E4M3_MAX = 448.0
USUAL_BLOCK = 128


def checked_block(block_size: Sequence[int]) -> Block:
    if not (
        isinstance(block_size, (tuple, list))
        and len(block_size) == 2
        and all(isinstance(size, int) and not isinstance(size, bool) and size > 0 for size in block_size)
    ):
        raise ValueError(f"`block_size` must be two positive integers, rows and columns, not {block_size!r}.")
    return block_size[0], block_size[1]


def pieces(size: int, piece: int) -> int:
    """How many pieces it takes to cover `size`."""
    return (size + piece - 1) // piece


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], pieces(shape[-2], block[0]), pieces(shape[-1], block[1]))


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
        raise TypeError(f"`{name}` must be one of {names}, not {dtype}.")


def check_matrix(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(tensor).__name__}.")
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.ndim not in (2, 3):
        raise ValueError(f"`{name}` must be a matrix or a 3-D stack of them, and has the shape {list(tensor.shape)}.")


def settle_layout(codes: Tensor, scales: Tensor | None, block_size: Sequence[int] | None) -> tuple[Tensor, Block]:
    """Check a weight against its scales. Gives a view of them as a grid with the weight's rank, and its block."""
    check_matrix("W", codes, FP8_DTYPES)
    if not isinstance(scales, Tensor):
        raise ValueError(f"`scale_inv` is missing: an FP8 weight needs a tensor of scales, not {scales!r}.")
    check_dtype("scale_inv", scales.dtype, WIDE_DTYPES + EXPONENT_DTYPES)
    if scales.device != codes.device:
        raise ValueError(f"`W` is on {codes.device}, and `scale_inv` is on {scales.device}.")
    grid = as_grid(scales, codes.shape)
    if grid.dtype == torch.float8_e8m0fnu:
        grid = grid.view(torch.uint8)

    if block_size is None or scales.ndim == 0:
        block = _infer(codes.shape, grid.shape, -2), _infer(codes.shape, grid.shape, -1)
    else:
        block = checked_block(block_size)
        if tuple(grid.shape) != grid_shape(codes.shape, block):
            raise ValueError(
                f"`scale_inv` has the shape {list(scales.shape)}, but a weight of {list(codes.shape)} with "
                f"`block_size` {block} needs {list(grid_shape(codes.shape, block))}."
            )
    return grid, block


def as_grid(scales: Tensor, shape: Sequence[int]) -> Tensor:
    stack = tuple(shape[:-2])
    if scales.ndim == len(shape) and tuple(scales.shape[:-2]) == stack:
        return scales
    if scales.numel() == 1:
        return scales.reshape(()).expand(*stack, 1, 1)
    if tuple(scales.shape) in (stack, (*stack, 1)):  # one for each matrix
        return scales.reshape(*stack, 1, 1)
    if tuple(scales.shape) == tuple(shape[:-1]):  # one for each row
        return scales.unsqueeze(-1)
    raise ValueError(
        f"`scale_inv` has the shape {list(scales.shape)}, which no `block_size` fits to a weight of {list(shape)}."
    )


def _infer(shape: Sequence[int], grid: Sequence[int], dim: int) -> int:
    size, count = shape[dim], grid[dim]
    if count == 1:
        return max(size, 1)
    if count == pieces(size, USUAL_BLOCK):
        return USUAL_BLOCK
    if 0 < count <= size and size % count == 0 and is_power_of_two(size // count):
        return size // count
    raise ValueError(
        f"`scale_inv` has the shape {list(grid)}, which does not tell the blocks of a weight of {list(shape)}: "
        f"{count} scales for {size} {'rows' if dim == -2 else 'columns'}. Pass `block_size`."
    )


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def float_scales(grid: Tensor) -> Tensor:
    return (grid.view(torch.float8_e8m0fnu) if grid.dtype == torch.uint8 else grid).float()


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a tensor's name in front of what is wrong with it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


def is_fp8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in FP8_DTYPES
