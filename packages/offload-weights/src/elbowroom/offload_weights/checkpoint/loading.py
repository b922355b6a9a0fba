"""`load_streamed`, which builds a streamed transformers model without first loading its weights."""

import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..files import StrPath, read_json
from ..sizes import parse_bytes
from ..stream.handle import Device, Handle, resolve_device
from ..stream.inventory import take_inventory
from ..stream.placement import mark_oversized, training_store
from ..tiers.stores import DiskStore
from .lazy import LazyTensor
from .shards import lazy_tensors, local_folder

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
    budget: int | str | None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    offload_dir: StrPath | None = None,
    model_class: Any = None,
    subfolder: str = "",
    idle: Sequence[str] = (),
    trainable: bool = False,
    autocast_dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model that keeps at most `budget` on a device, and streams the rest from its shards.

    Args:
        name_or_path: A folder with an unquantized safetensors checkpoint, or a model's name on the Hugging Face Hub.
        budget: The most memory for parameters and buffers on `device`, in bytes or as text such as "2GiB". None is as
            in `stream_weights`.
        device: The CPU or CUDA device to compute on. The default is the CPU.
        dtype: The dtype to compute in. The default is the checkpoint's, or float32 on a CPU without instructions for
            that dtype. "auto" always means the checkpoint's.
        offload_dir: The folder for weights that are edited or converted. The default is a temporary folder. Without
            it, a GPU's streamed weights are copied to pinned memory, up to 40% of the host's free memory.
        model_class: A transformers model class or Auto class. The default is the class that the config names.
        subfolder: The folder within `name_or_path` that holds the checkpoint.
        idle: The names of modules that are not expected to run. See `stream_weights`.
        trainable: Whether all weights train. They are copied to the tier below, and the shards are never written to.
        autocast_dtype: The dtype of the autocast block that a `trainable` model runs in. See `stream_weights`.
        **options: Other arguments of `from_pretrained`. Hub kernels are fetched only with `use_kernels=True`.

    Returns:
        The model in eval mode, frozen unless `trainable`. `streaming_handle(model)` returns its handle.

    Raises:
        ImportError: If transformers is not installed.
        TypeError: If an option would place or supply the weights, such as `device_map` or `quantization_config`.
        ValueError: If an argument is invalid, the budget is too small, or the checkpoint is quantized, damaged or does
            not match its config.
        FileNotFoundError: If the folder, its config or its safetensors files are missing.
        OSError: If the download from the Hub fails, or the disk has no room for a `trainable` model.
    """
    budget, device = None if budget is None else parse_bytes("budget", budget), resolve_device(None, device)
    for name in ("device_map", "max_memory", "offload_folder", "quantization_config", "state_dict", "variant"):
        if name in options:
            raise TypeError(f"`load_streamed` places and reads the weights itself, so it takes no `{name}`.")
    dtype = options.pop("torch_dtype", dtype)
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    folder = local_folder(name_or_path, subfolder, hub_options)
    trust_remote_code = options.get("trust_remote_code")
    use_kernels = options.pop("use_kernels", "kernel_config" in options)
    config, options = _config(folder, options)
    store, model_class = DiskStore(offload_dir), _model_class(config, model_class, trust_remote_code)
    has_new_head = model_class.__name__ not in (config.architectures or [model_class.__name__])
    text_config = config.get_text_config()
    if model_class.config_class is type(text_config) is not type(config):  # Only the text model is being loaded.
        text_config.dtype = text_config.dtype or config.dtype
        config = text_config
    with torch.inference_mode(False):
        tensors = lazy_tensors(folder, store)
        stored = config.dtype or next((tensor.dtype for tensor in tensors.values() if tensor.dtype in _DTYPES), None)
        options.update(dtype=_compute_dtype(dtype, stored, device), use_kernels=use_kernels, output_loading_info=True)
        model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    _check_report(model, report, folder, has_new_head)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    sources = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if isinstance(tensor, LazyTensor):
            sources[id(tensor)] = tensor.source
            del tensor.source, tensor.store  # The same object becomes a streamed or plain tensor next.
    inventory = take_inventory(model, sources, True, idle, trainable, autocast_dtype)
    if budget is None:
        mark_oversized(inventory)
    below = training_store(inventory, budget, device, offload_dir) if trainable else store
    Handle(model, inventory, budget, device, below, pins=device.type == "cuda" and offload_dir is None)
    if model.use_kernels:  # The kernels were chosen for the CPU, where the model was built, so choose again.
        model.set_use_kernels(True)
    return model


def _config(folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Load the config of an unquantized checkpoint. Return it with the options that are left for `from_pretrained`."""
    try:
        import transformers
    except ImportError:
        raise ImportError("`load_streamed` needs transformers: `pip install 'transformers>=5.17'`.") from None

    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        advice = " Load its base model, then call `PeftModel.from_pretrained`." if is_adapter else ""
        raise FileNotFoundError(f"{folder} has no config.json, so it is not a complete model.{advice}")
    read_json(folder / "config.json")  # If the file is damaged, this raises an error that names it.
    model_options = {
        name: options.pop(name) for name in ("attn_implementation", "experts_implementation") if name in options
    }
    if (config := options.pop("config", None)) is None:
        config, options = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
        options.pop("name_or_path", None)
    is_quantized = any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    if is_quantized or (folder / "hf_quant_config.json").exists():
        raise ValueError(
            f"{folder} is quantized, so it cannot be read in place. Load it as usual, and call `stream_weights`."
        )
    if "generation_config" not in options and (folder / "generation_config.json").exists():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
    return config, options | model_options


def _model_class(config: Any, requested: Any, trust_remote_code: bool | None) -> Any:
    """Resolve the requested class, an Auto class or the config's architecture to a concrete model class."""
    import transformers

    if requested is None:
        requested = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    if not hasattr(requested, "base_model_prefix"):  # This is an Auto class, which chooses by the config.
        with torch.device("meta"):
            requested = type(requested.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))
    return requested


def _compute_dtype(
    requested: torch.dtype | str | None, stored: torch.dtype | None, device: torch.device
) -> torch.dtype:
    """Choose the dtype to compute in. By default, avoid half precision on a CPU that would emulate it."""
    if requested not in (None, "auto"):
        dtype = getattr(torch, requested, None) if isinstance(requested, str) else requested
        if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
            raise ValueError(f"`dtype` must be float16, bfloat16, float32 or float64, not {requested!r}.")
        return dtype
    if stored is None or stored not in _DTYPES:
        return torch.float32
    if requested is None and device.type == "cpu" and stored in _FAST_ON_CPU:
        features = torch.cpu.get_capabilities()
        if not any(features.get(name) for name in _FAST_ON_CPU[stored]):
            logger.info("This CPU has no instructions for %s, so the model computes in float32.", stored)
            return torch.float32
    return stored


def _check_report(model: Any, report: dict[str, Any], folder: Path, has_new_head: bool) -> None:
    """Raise if transformers' loading `report` shows a missing weight, or an unused tensor inside a layer.

    With `has_new_head`, the checkpoint was saved from another class, so the head may be newly initialized.
    """
    body = f"{model.base_model_prefix}." if has_new_head and model.base_model is not model else ""
    if missing := sorted(name for name in report["missing_keys"] if name.startswith(body)):
        raise ValueError(f"{folder} is missing {len(missing)} of the model's tensors, such as {missing[0]}.")
    unused = sorted(report["unexpected_keys"])
    layers = tuple(f"{name}." for name, module in model.named_modules() if any(True for _ in module.parameters(False)))
    if parts := [name for name in unused if name.startswith(layers) and name.startswith(body)]:
        raise ValueError(
            f"{folder} has {parts[0]}, which its layer would not apply. The checkpoint is quantized, or does not fit "
            "its config."
        )
    if unused:
        name = type(model).__name__
        logger.warning("%s does not use %d tensors of %s, such as %s.", name, len(unused), folder, unused[0])
