"""Loading a model with FP8 weights, a tensor at a time."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from ..layout import WIDE_DTYPES, Block, check_dtype, checked_block, naming
from ..model.ddp import prepare_for_ddp
from ..model.quantizer import mark_fp8
from ..model.rearrange import rearranged
from ..model.selection import chosen_slots, possible_slots
from ..private_api import CONVERSIONS_ATTRIBUTE, Route, find_routes
from ..quantized import MODEL_BLOCK, Quantized
from .meta_model import check_shape, check_unused, empty_model, refuse_missing
from .spill import Parking
from .weights import StoredWeights

logger = logging.getLogger(__name__)

_CPU_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def load_fp8_model(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    block_size: Sequence[int] | None = None,
    skip: Sequence[str] = (),
    offload_dir: str | os.PathLike[str] | None = None,
    model_class: Any = None,
    attn_implementation: str | None = None,
    use_kernels: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    **settings: Any,
) -> Any:
    """A transformers model in eval mode, from an FP8 checkpoint, or from an ordinary one that is quantized on the way.

    `dtype` is that of everything that stays wide: by default the checkpoint's, or float32 on a CPU with no
    instructions for that. `block_size` and `skip` are as in `quantize_model`, for an ordinary checkpoint.
    `model_class` defaults to the one that the config names. `settings` override the config, as `num_labels=1` does.
    `use_kernels` has transformers fetch kernels from the Hub for the layers that stay wide.

    With `offload_dir`, the weights lie in mapped files there, which have no name. The model is then on the CPU, and
    `device` only quantizes. That is for one that is to be streamed, and need never be in memory whole.
    """
    hub_options = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    stored, device = StoredWeights(name_or_path, **hub_options), torch.device(device)
    if stored.layout is not None and (block_size is not None or skip):
        raise ValueError(f"{name_or_path} is FP8 already ({stored.layout}), so `block_size` and `skip` do not apply.")
    block = stored.layout.block_to_save if stored.layout else checked_block(block_size or MODEL_BLOCK)
    outline = empty_model(stored.files, model_class, trust_remote_code, **settings)
    dtype = _compute_dtype(dtype, outline.config.dtype, device)
    slots = possible_slots(outline) if stored.layout else chosen_slots(outline, skip)
    routes, conversions = find_routes(outline, stored.names)

    wide: dict[str, Tensor] = {}
    weights: dict[str, Quantized] = {}
    parking = Parking(offload_dir)
    for route in tqdm(routes, "Loading FP8 weights", disable=not transformers.logging.is_progress_bar_enabled()):
        fits = all(target in slots for target in route.targets)
        if fits and (stored.layout is None or all(map(stored.is_fp8, route.sources))):
            weights |= {name: parking.quantized(each) for name, each in _read_fp8(stored, route, block, device).items()}
        else:
            wide |= {name: parking.wide(each, dtype) for name, each in _read_wide(stored, route, dtype)}
        _trim_heap()
    if not weights:
        raise ValueError(f"{name_or_path} has no linear layer or experts that can be held in FP8.")
    if widened := [name for name in wide if stored.is_fp8(name)]:
        logger.warning("%d FP8 tensors are held wide, as no FP8 layer can take them: %s, ...", len(widened), widened[0])

    model = _assemble(outline, stored, wide, weights, dtype, attn_implementation)
    model.to(device if offload_dir is None else "cpu")
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    setattr(model, CONVERSIONS_ATTRIBUTE, conversions)
    mark_fp8(model, block)
    prepare_for_ddp(model)
    if use_kernels:  # They are chosen by the model's device, so it has to be there first.
        model.set_use_kernels(True)
    return model


def _trim_heap() -> None:
    """glibc keeps the holes that wide tensors leave among small ones, which can add up to half of the wide model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _read_fp8(stored: StoredWeights, route: Route, block: Block, device: torch.device) -> dict[str, Quantized]:
    sources = {}
    for name in route.sources:
        weight = stored.read(name)
        with naming(name):
            sources[name] = (
                weight.to(device) if isinstance(weight, Quantized) else Quantized.of(weight.to(device), block)
            )
    with naming(route.target):
        weights = rearranged(sources, route.convert, [route.converter])
    for name, weight in weights.items():
        check_shape(name, weight.codes, route.model.get_parameter(name))
    return weights


def _read_wide(stored: StoredWeights, route: Route, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name in route.sources:
        weight = stored.read(name)
        yield name, weight.dequantized(dtype) if isinstance(weight, Quantized) else weight


def _assemble(
    outline: Any,
    stored: StoredWeights,
    wide: dict[str, Tensor],
    weights: dict[str, Quantized],
    dtype: torch.dtype,
    attn_implementation: str | None,
) -> Any:
    """transformers loads the wide tensors, and sets up ties and buffers. For the rest it gets one repeated zero."""
    stand_ins = {name: torch.zeros((), dtype=dtype).expand(weight.codes.shape) for name, weight in weights.items()}
    generation = None
    if (stored.files.folder / "generation_config.json").is_file():
        generation = transformers.GenerationConfig.from_pretrained(stored.files.folder)
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        state_dict=wide | stand_ins,
        dtype=dtype,
        generation_config=generation,
        attn_implementation=attn_implementation,
        output_loading_info=True,
        use_kernels=False,
    )
    # Only a head that the checkpoint's own class lacks may start afresh.
    named = outline.config.architectures or stored.files.config.get("architectures")
    has_new_head = type(model).__name__ not in (named or [type(model).__name__])
    body = f"{model.base_model_prefix}." if has_new_head and model.base_model is not model else ""
    refuse_missing((name for name in report["missing_keys"] if name.startswith(body)), stored.files)
    check_unused(report["unexpected_keys"], model, stored.files)
    slots = possible_slots(model)
    for name, weight in weights.items():
        slots[name].fill(weight)
    return model


def _compute_dtype(wanted: torch.dtype | str | None, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if wanted not in (None, "auto"):
        dtype = getattr(torch, wanted, wanted) if isinstance(wanted, str) else wanted
        check_dtype("dtype", dtype, WIDE_DTYPES)  # type: ignore[arg-type]
        return dtype  # type: ignore[return-value]
    dtype = stored if stored in WIDE_DTYPES else torch.float32
    if device.type == "cpu" and dtype in _CPU_FEATURES:
        features = torch.cpu.get_capabilities()
        return dtype if any(features.get(name) for name in _CPU_FEATURES[dtype]) else torch.float32
    return dtype
