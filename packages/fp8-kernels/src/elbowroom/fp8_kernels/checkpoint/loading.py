"""Loading a model with FP8 weights, one tensor at a time."""

import ctypes
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from ..layout import COMPUTE_DTYPES, Block, check_dtype, prefix_errors, validate_block
from ..model.ddp import prepare_for_ddp
from ..model.quantizer import mark_fp8
from ..model.rearrange import rearrange
from ..model.selection import quantizable_slots, select_slots
from ..private_api import CONVERSIONS_ATTRIBUTE, Route, find_routes
from ..quantized import MODEL_BLOCK, Quantized
from .meta_model import build_meta_model, check_missing, check_shape, check_unused
from .spill import prepare_spill_folder, spill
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
    """Load a transformers model with FP8 weights.

    An FP8 checkpoint is loaded with its values unchanged. An unquantized checkpoint is quantized one tensor at a time,
    so the full-precision model is never in memory.

    Args:
        name_or_path: A local folder, or a model name on the Hugging Face Hub.
        dtype: The dtype of everything that is not FP8. The default is the checkpoint's dtype, or float32 on a CPU
            that has no instructions for it.
        device: The device to load the model on.
        block_size: As in `quantize_model`, with the default (1, 32). It applies only to an unquantized checkpoint.
        skip: As in `quantize_model`. It applies only to an unquantized checkpoint.
        offload_dir: A folder on disk. If given, weights are kept in memory-mapped temporary files there, and take
            memory only while they are read. The model is then on the CPU, and `device` is used only to quantize.
            Use this for a model whose weights you will stream.
        model_class: The class to load, such as `AutoModelForSequenceClassification`. The default is the class that
            the config names.
        attn_implementation: The attention implementation, as in transformers.
        use_kernels: Whether transformers fetches Hub kernels for the layers that are not FP8.
        trust_remote_code: Whether to run the checkpoint's custom model code.
        revision: A branch, tag or commit on the Hub.
        token: The Hub access token.
        cache_dir: The folder of the Hub cache.
        local_files_only: Whether to use only files that are already downloaded.
        **settings: Overrides for the model's config, such as `num_labels=1`.

    Returns:
        The model, in eval mode.

    Raises:
        OSError: If the checkpoint cannot be found or downloaded, or `offload_dir` cannot be written.
        TypeError: If a keyword is unknown, or a dtype is not supported.
        ValueError: If the checkpoint is damaged, incomplete or in an unsupported format, if nothing in it can be FP8,
            or if `block_size` or `skip` is invalid or is given for an FP8 checkpoint.
    """
    hub_options = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    stored, device = StoredWeights(name_or_path, **hub_options), torch.device(device)
    if stored.layout is not None and (block_size is not None or skip):
        raise ValueError(f"{name_or_path} is FP8 already ({stored.layout}), so `block_size` and `skip` do not apply.")
    block = stored.layout.block_to_save if stored.layout else validate_block(block_size or MODEL_BLOCK)
    meta_model = build_meta_model(stored.files, model_class, trust_remote_code, **settings)
    dtype = _compute_dtype(dtype, meta_model.config.dtype, device)
    slots = quantizable_slots(meta_model) if stored.layout else select_slots(meta_model, skip)
    routes, conversions = find_routes(meta_model, stored.names)

    unquantized: dict[str, Tensor] = {}
    weights: dict[str, Quantized] = {}
    folder = None if offload_dir is None else prepare_spill_folder(offload_dir)
    for route in tqdm(routes, "Loading FP8 weights", disable=not transformers.logging.is_progress_bar_enabled()):
        fits = all(target in slots for target in route.targets)
        if fits and (stored.layout is None or all(map(stored.is_fp8, route.sources))):
            weights |= _read_fp8(stored, route, block, device, folder)
        else:
            unquantized |= {name: spill(stored.read_unquantized(name, dtype), folder, dtype) for name in route.sources}
        _trim_heap()
    if not weights:
        raise ValueError(f"{name_or_path} has no linear layer or experts that can be held in FP8.")
    if dequantized := [name for name in unquantized if stored.is_fp8(name)]:
        logger.warning("Dequantized %d tensors that no FP8 layer can hold: %s, ...", len(dequantized), dequantized[0])

    model = _assemble(meta_model, stored, unquantized, weights, dtype, attn_implementation)
    model.to(device if offload_dir is None else "cpu")
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    setattr(model, CONVERSIONS_ATTRIBUTE, conversions)
    mark_fp8(model, block)
    prepare_for_ddp(model)
    if use_kernels:  # Kernels are chosen by device, so the model must be moved first.
        model.set_use_kernels(True)
    return model


def _trim_heap() -> None:
    """Return freed memory to the OS. glibc would keep holes of up to half the unquantized model's size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _read_fp8(
    stored: StoredWeights, route: Route, block: Block, device: torch.device, folder: Path | None
) -> dict[str, Quantized]:
    """Read or quantize a route's sources, convert them to the model's FP8 weights, and spill those to `folder`."""
    sources = {}
    for name in route.sources:
        weight = stored.read(name).to(device)
        with prefix_errors(name):
            sources[name] = weight if isinstance(weight, Quantized) else Quantized.of(weight, block)
    with prefix_errors(route.target):
        weights = rearrange(sources, route.convert, [route.converter])
    for name, weight in weights.items():
        check_shape(name, weight.codes, route.model.get_parameter(name))
        weights[name] = Quantized(spill(weight.codes, folder), spill(weight.grid, folder), weight.block)
    return weights


def _assemble(
    meta_model: Any,
    stored: StoredWeights,
    unquantized: dict[str, Tensor],
    weights: dict[str, Quantized],
    dtype: torch.dtype,
    attn_implementation: str | None,
) -> Any:
    """Build the real model, and install its FP8 weights.

    transformers loads the unquantized tensors and sets up ties and buffers. For each FP8 weight, it gets a placeholder
    that takes no memory.
    """
    placeholders = {name: torch.zeros((), dtype=dtype).expand(weight.codes.shape) for name, weight in weights.items()}
    generation = None
    if (stored.files.folder / "generation_config.json").is_file():
        generation = transformers.GenerationConfig.from_pretrained(stored.files.folder)
    model, report = type(meta_model).from_pretrained(
        None,
        config=meta_model.config,
        state_dict=unquantized | placeholders,
        dtype=dtype,
        generation_config=generation,
        attn_implementation=attn_implementation,
        output_loading_info=True,
        use_kernels=False,
    )
    # Only a head that the checkpoint's model class does not have may be newly initialized.
    named = meta_model.config.architectures or stored.files.config.get("architectures")
    has_new_head = type(model).__name__ not in (named or [type(model).__name__])
    body = f"{model.base_model_prefix}." if has_new_head and model.base_model is not model else ""
    check_missing((name for name in report["missing_keys"] if name.startswith(body)), stored.files)
    check_unused(report["unexpected_keys"], model, stored.files)
    slots = quantizable_slots(model)
    for name, weight in weights.items():
        slots[name].fill(weight)
    return model


def _compute_dtype(choice: torch.dtype | str | None, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the requested dtype, or else the stored one. Use float32 if the CPU has no instructions for that."""
    if choice not in (None, "auto"):
        dtype = getattr(torch, choice, choice) if isinstance(choice, str) else choice
        check_dtype("dtype", dtype, COMPUTE_DTYPES)  # type: ignore[arg-type]
        return dtype  # type: ignore[return-value]
    dtype = stored if stored in COMPUTE_DTYPES else torch.float32
    if device.type == "cpu" and dtype in _CPU_FEATURES:
        features = torch.cpu.get_capabilities()
        return dtype if any(features.get(name) for name in _CPU_FEATURES[dtype]) else torch.float32
    return dtype
