"""Parsing a checkpoint's `quantization_config`, for every supported FP8 format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..layout import STANDARD_BLOCK_SIDE, Block, grid_shape, prefix_errors, validate_block
from .mxfp4 import MXFP4_BLOCK

FULL_SIDE = 2**62  # A block side of this size covers the entire dimension.
_PER_TENSOR, _PER_ROW = (FULL_SIDE, FULL_SIDE), (1, FULL_SIDE)


@dataclass(frozen=True)
class StoredLayout:
    """A checkpoint's quantization method, and every block size that its config declares.

    The config's lists of unquantized modules are not needed, because a tensor's dtype shows whether it is FP8.
    """

    method: str
    blocks: tuple[Block, ...]

    def block_of(self, shape: Sequence[int], grid: Sequence[int]) -> Block:
        """Return the declared block size that gives a weight of `shape` scales of the shape `grid`."""
        fitting = [block for block in self.blocks if grid_shape(shape, block) == tuple(grid)]
        if not fitting:
            raise ValueError(
                f"its scales have the shape {list(grid)}, which does not fit a weight of {list(shape)} with "
                f"the config's layout: {self}."
            )
        if len({(min(rows, shape[-2]), min(columns, shape[-1])) for rows, columns in fitting}) > 1:
            raise ValueError(f"its scales fit more than one of the config's block sizes: {fitting}.")
        rows, columns = fitting[0]
        return (shape[-2] if rows == FULL_SIDE else rows), (shape[-1] if columns == FULL_SIDE else columns)

    @property
    def block_to_save(self) -> Block:
        """The block size for saving the model again. A side that spans a whole dimension becomes 128."""
        rows, columns = (STANDARD_BLOCK_SIDE if side == FULL_SIDE else side for side in self.blocks[0])
        return rows, columns

    def __str__(self) -> str:
        names = {_PER_TENSOR: "a scale for each tensor", _PER_ROW: "a scale for each row"}
        return f"{self.method}, " + " or ".join(names.get(b, f"blocks of {b[0]}x{b[1]}") for b in self.blocks)


def read_layout(settings: Any) -> StoredLayout:
    """Parse a `quantization_config`. Raise ValueError if it is not a supported FP8 format."""
    with prefix_errors("quantization_config"):
        if not isinstance(settings, Mapping):
            raise ValueError(f"it must be an object, not {settings!r}.")
        method, block = str(settings.get("quant_method")).lower(), settings.get("weight_block_size")
        if settings.get("expert_dtype", "fp8") != "fp8":
            raise ValueError(f"experts in {settings['expert_dtype']} are not supported.")
        if method == "fp8":
            return StoredLayout(method, (_PER_TENSOR, _PER_ROW) if block is None else (validate_block(block),))
        if method == "mxfp8":
            return StoredLayout(method, (validate_block(block or (1, 32)),))
        if method == "fbgemm_fp8":
            return StoredLayout(method, (_PER_ROW,))
        if method == "compressed-tensors":
            return StoredLayout(method, _compressed_tensors_blocks(settings))
        if method.startswith("modelopt") or (method == "none" and {"quant_algo", "quantization"} & settings.keys()):
            return StoredLayout("modelopt", _modelopt_blocks(settings.get("quantization") or settings))
        if method == "mxfp4":
            return StoredLayout(method, (MXFP4_BLOCK,))
        supported = "fp8, mxfp8, fbgemm_fp8, compressed-tensors, modelopt or mxfp4"
        raise ValueError(f"`quant_method` is {method!r}, not {supported}.")


def _modelopt_blocks(settings: Any) -> tuple[Block, ...]:
    """Return the block size of an NVIDIA ModelOpt config."""
    if not isinstance(settings, Mapping):
        raise ValueError(f"`quantization` must be an object, not {settings!r}.")
    algorithm, size = str(settings.get("quant_algo")).upper(), settings.get("group_size")
    blocks = {
        "FP8": _PER_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": _PER_ROW,
        "FP8_PB_WO": (size or STANDARD_BLOCK_SIDE,) * 2,
        "MXFP8": (1, size or 32),
    }
    if algorithm not in blocks:
        raise ValueError(f"ModelOpt's `quant_algo` is {algorithm}, not one of {', '.join(blocks)}.")
    return (validate_block(blocks[algorithm]),)


def _compressed_tensors_blocks(settings: Mapping[str, Any]) -> tuple[Block, ...]:
    """Return the distinct block sizes of a compressed-tensors config."""
    if settings.get("transform_config"):
        raise ValueError("weights that are rotated by a `transform_config` are not supported.")
    blocks = []
    for name, group in (settings.get("config_groups") or {}).items():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if not weights:
            continue
        if (weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True)) != ("float", 8, True):
            raise ValueError(f"{name} has {weights.get('num_bits')}-bit {weights.get('type')}s, not symmetric FP8.")
        strategy, structure = weights.get("strategy"), weights.get("block_structure")
        if isinstance(structure, str):  # Older releases write "128x128".
            structure = [int(side) for side in structure.split("x")]
        sizes = {
            "tensor": _PER_TENSOR,
            "channel": _PER_ROW,
            "block": structure,
            "group": (1, weights.get("group_size")),
        }
        if strategy not in sizes:
            raise ValueError(f"{name} has the strategy {strategy!r}, not one of {', '.join(sizes)}.")
        blocks.append(validate_block(sizes[strategy]))
    if not blocks:
        raise ValueError("no `config_groups` entry quantizes weights.")
    return tuple(dict.fromkeys(blocks))
