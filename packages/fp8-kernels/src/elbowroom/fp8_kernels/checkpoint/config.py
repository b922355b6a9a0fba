"""A checkpoint's `quantization_config`: reading every FP8 layout, and writing the block one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..layout import USUAL_BLOCK, Block, checked_block, grid_shape, naming
from .mxfp4 import MXFP4_BLOCK

WHOLE = 2**62  # as a block's side: all of the dimension
_PER_TENSOR, _PER_ROW = (WHOLE, WHOLE), (1, WHOLE)


@dataclass(frozen=True)
class StoredLayout:
    """Lists of modules to leave out are not needed: a tensor's dtype says whether it is FP8."""

    method: str
    blocks: tuple[Block, ...]  # each that the config declares

    def block_of(self, shape: Sequence[int], grid: Sequence[int]) -> Block:
        fitting = [block for block in self.blocks if grid_shape(shape, block) == tuple(grid)]
        if not fitting:
            raise ValueError(
                f"its scales have the shape {list(grid)}, which does not fit a weight of {list(shape)} with "
                f"the config's layout: {self}."
            )
        if len({(min(rows, shape[-2]), min(columns, shape[-1])) for rows, columns in fitting}) > 1:
            raise ValueError(f"its scales fit more than one of the config's block sizes: {fitting}.")
        rows, columns = fitting[0]
        return (shape[-2] if rows == WHOLE else rows), (shape[-1] if columns == WHOLE else columns)

    @property
    def block_to_save(self) -> Block:
        rows, columns = (USUAL_BLOCK if side == WHOLE else side for side in self.blocks[0])
        return rows, columns

    def __str__(self) -> str:
        names = {_PER_TENSOR: "a scale for each tensor", _PER_ROW: "a scale for each row"}
        return f"{self.method}, " + " or ".join(names.get(b, f"blocks of {b[0]}x{b[1]}") for b in self.blocks)


def read_layout(settings: Any) -> StoredLayout:
    with naming("quantization_config"):
        if not isinstance(settings, Mapping):
            raise ValueError(f"it must be an object, not {settings!r}.")
        method, block = str(settings.get("quant_method")).lower(), settings.get("weight_block_size")
        if settings.get("expert_dtype", "fp8") != "fp8":
            raise ValueError(f"experts in {settings['expert_dtype']} are not supported.")
        if method == "fp8":
            return StoredLayout(method, (_PER_TENSOR, _PER_ROW) if block is None else (checked_block(block),))
        if method == "mxfp8":
            return StoredLayout(method, (checked_block(block or (1, 32)),))
        if method == "fbgemm_fp8":
            return StoredLayout(method, (_PER_ROW,))
        if method == "compressed-tensors":
            return StoredLayout(method, _compressed_tensors_blocks(settings))
        if method.startswith("modelopt") or (method == "none" and {"quant_algo", "quantization"} & settings.keys()):
            return StoredLayout("modelopt", _modelopt_blocks(settings.get("quantization") or settings))
        if method == "mxfp4":
            return StoredLayout(method, (MXFP4_BLOCK,))
        raise ValueError(
            f"`quant_method` is {method!r}, not fp8, mxfp8, fbgemm_fp8, compressed-tensors, modelopt or mxfp4."
        )


def _modelopt_blocks(settings: Any) -> tuple[Block, ...]:
    if not isinstance(settings, Mapping):
        raise ValueError(f"`quantization` must be an object, not {settings!r}.")
    algorithm, size = str(settings.get("quant_algo")).upper(), settings.get("group_size")
    blocks: dict[str, tuple[Any, ...]] = {
        "FP8": (_PER_TENSOR,),
        "FP8_PER_CHANNEL_PER_TOKEN": (_PER_ROW,),
        "FP8_PB_WO": ((size or USUAL_BLOCK,) * 2,),
        "MXFP8": ((1, size or 32),),
    }
    if algorithm not in blocks:
        raise ValueError(f"ModelOpt's `quant_algo` is {algorithm}, not one of {', '.join(blocks)}.")
    return tuple(map(checked_block, blocks[algorithm]))


def _compressed_tensors_blocks(settings: Mapping[str, Any]) -> tuple[Block, ...]:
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
        if isinstance(structure, str):  # "128x128", in older releases
            structure = [int(side) for side in structure.split("x")]
        sizes = {
            "tensor": _PER_TENSOR,
            "channel": _PER_ROW,
            "block": structure,
            "group": (1, weights.get("group_size")),
        }
        if strategy not in sizes:
            raise ValueError(f"{name} has the strategy {strategy!r}, not one of {', '.join(sizes)}.")
        blocks.append(checked_block(sizes[strategy]))
    if not blocks:
        raise ValueError("no `config_groups` entry quantizes weights.")
    return tuple(dict.fromkeys(blocks))
