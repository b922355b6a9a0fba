"""What the planner needs to know of a model. It is read from a skeleton with no weights."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.peft_utils import find_adapter_config_file

from ..config import GRPOConfig
from ..model.architecture import attention_window, context_length, has_only_attention_layers, unwrapped
from ..model.hardware import Hardware
from ..model.loading import ModelSource, hub_options, storage_dtype

_NARROW_BYTES = {"fp8": 9 / 8, "4-bit": 0.57, "8-bit": 1.0}  # for each weight, with its scales


@dataclass(frozen=True)
class Facts:
    frozen_bytes: int
    fp8_frozen_bytes: int  # the same, were its layers in FP8
    trainable_bytes: int
    head_bytes: int  # if it is frozen
    table_bytes: int  # of a frozen embedding that is only looked up in
    largest_bytes: int  # of any other frozen module
    is_adapted: bool
    can_stream: bool
    layers: int
    width: int
    inner_width: int  # of a token's way through a layer's MLP or experts
    cache_width: int  # of a token's keys and values in one layer
    vocabulary: int
    context: int | None
    longest_shared: int | None  # the longest sequence whose prompt can be shared


def read_facts(
    source: ModelSource, config: GRPOConfig, hardware: Hardware, peft_config: Any, quantization: Any
) -> Facts:
    model = _skeleton(source, config, hardware, peft_config)
    base, text = unwrapped(model), model.config.get_text_config()
    head, table = base.get_output_embeddings().weight, base.get_input_embeddings().weight
    quantization = quantization or (config.model_init_kwargs or {}).get("quantization_config")
    quantization = quantization or getattr(model.config, "quantization_config", None)
    narrowing = "fp8" if config.fp8 else _narrowing(quantization)

    def size(weight: torch.Tensor, narrowing: str | None) -> int:
        is_narrowed = narrowing and weight.ndim > 1 and weight is not head and weight is not table
        return int(weight.numel() * (_NARROW_BYTES[str(narrowing)] if is_narrowed else weight.itemsize))

    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    modules = [[w for w in module.parameters(recurse=False) if not w.requires_grad] for module in model.modules()]
    heads = getattr(text, "num_attention_heads", 1)
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    inner = max(inner) if isinstance(inner, list) else inner or 4 * text.hidden_size
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return Facts(
        frozen_bytes=sum(size(weight, narrowing) for weight in frozen),
        fp8_frozen_bytes=sum(size(weight, narrowing or "fp8") for weight in frozen),
        trainable_bytes=sum(weight.numel() * 4 for weight in model.parameters() if weight.requires_grad),
        head_bytes=0 if head.requires_grad else size(head, None),
        table_bytes=0 if table is head or table.requires_grad else size(table, None),
        largest_bytes=max(sum(size(w, narrowing) for w in own if w is not head and w is not table) for own in modules),
        is_adapted=isinstance(model, peft.PeftModel),
        can_stream=bool(frozen) and narrowing in (None, "fp8"),
        layers=text.num_hidden_layers,
        width=max(text.hidden_size, heads * head_width),
        inner_width=inner * (getattr(text, "num_experts_per_tok", None) or 1),
        cache_width=2 * head_width * (getattr(text, "num_key_value_heads", None) or heads),
        vocabulary=len(head),
        context=context_length(model),
        longest_shared=attention_window(model) if has_only_attention_layers(model) and config.share_prompts else 0,
    )


def _skeleton(source: ModelSource, config: GRPOConfig, hardware: Hardware, peft_config: Any) -> Any:
    if isinstance(source, nn.Module):
        loaded: Any = source
        own, dtype = loaded.config, loaded.dtype
        peft_config = loaded.active_peft_config if isinstance(loaded, peft.PeftModel) else peft_config
    else:
        name, options = os.fspath(source), hub_options(config)
        if find_adapter_config_file(name, **options) is not None:
            peft_config = peft.PeftConfig.from_pretrained(name, **options)
            name, options = peft_config.base_model_name_or_path, hub_options(config, for_base=True)
        own = AutoConfig.from_pretrained(name, trust_remote_code=config.trust_remote_code, **options)
        dtype = storage_dtype(config, hardware, is_frozen=peft_config is not None)
        dtype = (own.dtype or torch.float32) if dtype == "auto" else dtype
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(own), dtype=dtype, trust_remote_code=config.trust_remote_code
        )
        if peft_config is None:
            return model
        peft_config = copy.deepcopy(peft_config)
        vars(peft_config).update(inference_mode=False, init_lora_weights=True)  # others would read the weights
        return peft.get_peft_model(model, peft_config)


def _narrowing(quantization: Any) -> str | None:
    settings = quantization if isinstance(quantization, dict) or not quantization else quantization.to_dict()
    if not settings:
        return None
    return "4-bit" if settings.get("load_in_4bit") or settings.get("bits") == 4 else "8-bit"
