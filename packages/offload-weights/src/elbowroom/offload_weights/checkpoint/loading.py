"""`load_streamed`."""

import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..files import StrPath, read_json
from ..sizes import byte_count
from ..stream.handle import Device, Handle, execution_device
from ..stream.survey import survey
from ..tiers.stores import DiskStore
from .report import check_report
from .shards import local_folder, mapped_tensors
from .unread import Unread

logger = logging.getLogger("elbowroom.offload_weights")

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_FAST_ON_CPU = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_DTYPES = (torch.float32, torch.float64, *_FAST_ON_CPU)


def load_streamed(
    name_or_path: StrPath,
    *,
    budget: int | str,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    offload_dir: StrPath | None = None,
    model_class: Any = None,
    subfolder: str = "",
    idle: Sequence[str] = (),
    **options: Any,
) -> Any:
    """A transformers model in eval mode that keeps at most `budget` on `device`, and reads the rest from its shards.

    `dtype` is by default the checkpoint's, or float32 on a CPU with no instructions for that. `model_class` is by
    default the one that the config names. `offload_dir` takes weights that get edited. `idle` is as in
    `stream_weights`. Other options are those of `from_pretrained`. Kernels from the Hub are fetched only with
    `use_kernels=True`.
    """
    budget, place = byte_count("budget", budget), execution_device(None, device)
    for name in ("device_map", "max_memory", "offload_folder", "quantization_config", "state_dict", "variant"):
        if name in options:
            raise TypeError(f"`load_streamed` places and reads the weights itself, so it takes no `{name}`.")
    dtype = options.pop("torch_dtype", dtype)
    folder = local_folder(
        name_or_path, subfolder, {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    )
    trusts, use_kernels = options.get("trust_remote_code"), options.pop("use_kernels", "kernel_config" in options)
    config, options = _config(folder, options)
    store, model_class = DiskStore(offload_dir), _model_class(config, model_class, trusts)
    has_new_head = model_class.__name__ not in (config.architectures or [model_class.__name__])
    if model_class.config_class is type(config.get_text_config()) is not type(config):  # The text model, alone.
        config.get_text_config().dtype = config.get_text_config().dtype or config.dtype
        config = config.get_text_config()
    with torch.inference_mode(False):
        tensors = {name: Unread.of(source, shape, store) for name, (source, shape) in mapped_tensors(folder).items()}
        stored = config.dtype or next((each.dtype for each in tensors.values() if each.dtype in _DTYPES), None)
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=_compute_dtype(dtype, stored, place),
            output_loading_info=True,
            use_kernels=use_kernels,
            **options,
        )
    check_report(model, report, folder, has_new_head)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    unread = [each for each in (*model.parameters(), *model.buffers()) if isinstance(each, Unread)]
    sources = {id(each): vars(each).pop("_unread")[0] for each in unread}
    Handle(model, survey(model, sources, freeze_all=True, idle=idle), budget, place, store, sources)
    if model.use_kernels:  # They were chosen for the CPU, where the model was assembled.
        model.set_use_kernels(True)
    return model


def _config(folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the options that are not its own."""
    try:
        import transformers
    except ImportError:
        raise ImportError("`load_streamed` needs transformers: `pip install 'transformers>=5.17'`.") from None

    if not (folder / "config.json").exists():
        advice = " Load its base model, then `PeftModel.from_pretrained`." * (folder / "adapter_config.json").exists()
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a whole model.{advice}")
    read_json(folder / "config.json")  # for an error that names it
    kept = {name: options.pop(name) for name in ("attn_implementation", "experts_implementation") if name in options}
    if (config := options.pop("config", None)) is None:
        config, options = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
        options.pop("name_or_path", None)
    is_quantized = any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    if is_quantized or (folder / "hf_quant_config.json").exists():
        raise ValueError(
            f"{folder} is quantized, and only plain checkpoints are read in place. Load it with its own loader, and "
            "call `stream_weights`."
        )
    if "generation_config" not in options and (folder / "generation_config.json").exists():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
    return config, options | kept


def _model_class(config: Any, wanted: Any, trust_remote_code: bool | None) -> Any:
    import transformers

    if wanted is None:
        wanted = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    if not hasattr(wanted, "base_model_prefix"):  # an Auto class, which picks by the config
        with torch.device("meta"):
            wanted = type(wanted.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))
    return wanted


def _compute_dtype(wanted: torch.dtype | str | None, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if wanted not in (None, "auto"):
        dtype = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
        if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
            raise ValueError(f"`dtype` must be float16, bfloat16, float32 or float64, not {wanted!r}.")
        return dtype
    if stored is None or stored not in _DTYPES:
        return torch.float32
    if wanted is None and device.type == "cpu" and stored in _FAST_ON_CPU:
        features = torch.cpu.get_capabilities()
        if not any(features.get(name) for name in _FAST_ON_CPU[stored]):
            logger.info("This CPU has no instructions for %s, so the model computes in float32.", stored)
            return torch.float32
    return stored
