"""From a name, a folder or an object to a model that is ready to train, and its tokenizer."""

import json
import logging
import os
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from ...config.settings import LoadingSettings
from ...errors import InputError
from ..architecture import is_quantized, unwrapped
from ..hardware import Hardware
from ..private_api import optional_file
from ..towers import tower_names, tower_weights
from .adapters import add_adapter, load_adapter, may_train_towers
from .base_edits import note_callers_base_edits
from .quantization import quantized_format, stored_quantization
from .spec import ModelSource, ModelSpec, hub_options, usable_dtype
from .strict import load_strictly

logger = logging.getLogger(__name__)


class WeightHolder(Protocol):
    """Holds a base model's weights in less memory. `memory.weight_loader.WeightLoader` implements it."""

    will_stream: bool

    def load(self, spec: ModelSpec) -> Any: ...
    def quantize(self, model: Any) -> None: ...
    def stream(self, model: Any) -> None: ...
    def leaves_on_host(self, model: Any) -> bool: ...


def load_tokenizer(
    model: ModelSource, processing_class: Any, settings: LoadingSettings, source: ModelSpec | nn.Module | None = None
) -> PreTrainedTokenizerBase:
    """Return the given tokenizer, a given processor's, or the model's own. `source` is `model`, resolved."""
    if processing_class is None:
        name = getattr(model, "name_or_path", "") if isinstance(model, nn.Module) else os.fspath(model)
        if not name:
            raise InputError("This model does not say where it came from: pass `processing_class` too.")
        hub = hub_options(settings)
        adapter = source if isinstance(source, ModelSpec) and source.adapter_name is not None else None
        if adapter and not optional_file(name, "tokenizer_config.json", hub):
            name, hub = adapter.name, adapter.hub_options  # An adapter is often saved without one. Use its base's.
        try:
            processing_class = AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code, **hub)
            # Older multimodal checkpoints keep the template in a file that only their processor reads.
            if not processing_class.chat_template and (path := optional_file(name, "chat_template.json", hub)):
                processing_class.chat_template = json.loads(path.read_bytes())["chat_template"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"Could not load a tokenizer from {name!r}: {error}") from error
    tokenizer = getattr(processing_class, "tokenizer", processing_class)  # A processor holds one.
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"`processing_class` must be a tokenizer, not {type(processing_class).__name__}.")
    tokenizer.chat_template = tokenizer.chat_template or getattr(processing_class, "chat_template", None)
    return tokenizer


def prepare_model(
    source: ModelSpec | nn.Module, settings: LoadingSettings, hardware: Hardware, peft_config: Any, holder: WeightHolder
) -> Any:
    """Load a model if need be. Then place it, quantize it, add its adapter, and check that it can be trained."""
    # Qwen3.5 draws random numbers where it is built. A new adapter must not depend on whether that is the host.
    with torch.random.fork_rng(devices=[], enabled=hardware.device.type != "cpu"):
        model: Any = _load(source, settings, holder) if isinstance(source, ModelSpec) else source
    if hardware.device.type == "cpu":
        _place(model, hardware)
    holder.quantize(model)  # This comes before the move to a GPU, where it may not fit unquantized.
    if hardware.device.type != "cpu" and not holder.leaves_on_host(model):
        _place(model, hardware)
    trains_towers = may_train_towers(settings, peft_config, model)
    if peft_config is not None:
        revision = source.options.get("revision") if isinstance(source, ModelSpec) else None
        model = add_adapter(model, peft_config, trains_towers, revision)
    note_callers_base_edits(model)
    if is_quantized(model):
        _prepare_quantized(model)
    _freeze_towers(model, settings, only_check=trains_towers)
    _check_trainable_weights(model)
    holder.stream(model)
    return model


def _load(spec: ModelSpec, settings: LoadingSettings, holder: WeightHolder) -> Any:
    """Load the base model, and the stored adapter if the spec has one."""
    if (model := holder.load(spec)) is None:
        options = spec.options | ({"device_map": None} if holder.will_stream else {})
        model = load_strictly(spec.model_class, spec.name, **options)
    elif not (holder.will_stream or is_quantized(model)):
        towers = set() if may_train_towers(settings, None, model) else set(map(id, tower_weights(model)))
        for weight in model.parameters():  # Make them trainable, as `from_pretrained` does.
            weight.requires_grad_(weight.is_floating_point() and id(weight) not in towers)
    if spec.adapter_name is None:
        return model
    model = load_adapter(model, spec.adapter_name, spec.adapter_config, hub := hub_options(settings))
    if path := optional_file(spec.adapter_name, "generation_config.json", hub):  # peft does not read it.
        unwrapped(model).generation_config = GenerationConfig.from_pretrained(path.parent)
    return model


def _freeze_towers(model: Any, settings: LoadingSettings, only_check: bool) -> None:
    """Freeze the towers, and refuse a run that would train nothing else.

    Text gives them no gradient. If trainable, they would take optimiser state and suffer weight decay.
    """
    towers = {id(weight): weight for weight in tower_weights(model)}
    trainable = {id(weight) for weight in model.parameters() if weight.requires_grad}
    if trainable and trainable <= towers.keys() and not (settings.has_images and only_check):
        reason = "`freeze_vision_tower` freezes" if settings.has_images else "text does not reach"
        raise InputError(f"All that would train is in {', '.join(tower_names(model))}, which {reason}.")
    for weight in () if only_check else towers.values():
        weight.requires_grad_(False)


def _place(model: Any, hardware: Hardware) -> None:
    """Move the model to the run's device, and cast it to float32 if a CPU has no instructions for its dtype."""
    if model.device.type == "cpu" and quantized_format(stored_quantization(model.config)) == "fp8":
        model.to(hardware.device)
    if is_quantized(model) or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        if model.device.type != hardware.device.type:
            raise InputError(
                f"The model is on {model.device} and cannot be moved, but the run is on {hardware.device}. "
                "Change its `device_map`, or `use_cpu`."
            )
        return
    model.to(hardware.device)
    if usable_dtype(model.dtype, hardware) != model.dtype:
        logger.warning("This CPU has no %s instructions, so the model is cast to float32.", model.dtype)
        model.float()


def _prepare_quantized(model: Any) -> None:
    """Stop bitsandbytes from repacking 4-bit weights into a form with no backward, as eval mode does on some CPUs."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise InputError("bitsandbytes has repacked this model for inference. Load it again to train.")
            module.support_avx512bf16_for_cpu = False


def _check_trainable_weights(model: nn.Module) -> None:
    """Refuse a model with no trainable weights or with float16 ones, and warn of bfloat16 ones."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not trainable:
        raise InputError("The model has no trainable weights. Load an adapter with `is_trainable=True`.")
    dtypes = {weight.dtype for weight in trainable}
    if torch.float16 in dtypes:
        raise InputError(
            "float16 weights cannot be trained: Adam's moments underflow. "
            "Load the model in float32 and set `fp16=True`, or train an adapter."
        )
    if torch.bfloat16 in dtypes:
        logger.warning(
            "Trainable weights are in bfloat16, where an update under 0.2% of a weight is rounded away. "
            "For small learning rates, load them in float32 and set `bf16=True`."
        )
