"""What the planner needs to know of a model. It is read from a skeleton with no weights."""

from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import GradientCheckpointingLayer

from ..config.settings import WorkloadSettings
from ..model.architecture import (
    adapter_names,
    attention_window,
    context_length,
    has_only_attention_layers,
    layer_settings,
    unwrapped,
)
from ..model.hardware import Hardware
from ..model.loading.quantization import quantized_format, stored_quantization
from ..model.loading.spec import ModelSpec
from ..model.private_api import attention_implementation
from ..model.towers import language_model
from .frozen import Frozen, read_frozen
from .meta_model import build_meta_model
from .trace import CacheBytes, Saved, stacked_experts, trace

_FP8 = {"quant_method": "fp8"}


@dataclass(frozen=True)
class ModelProfile:
    frozen: Frozen
    frozen_in_fp8: Frozen | None  # where `fp8` is off and could be on
    trainable_bytes: int
    largest_trainable: int  # bytes of one weight
    head_gradient_bytes: int
    is_tied: bool  # the head is the embedding
    is_adapted: bool
    can_checkpoint: bool
    saved: Saved
    itemsize: int  # of activations
    layers: int
    width: int  # This and the next three are those of the widest layer.
    inner_width: int  # of a token's way through a layer's MLP or experts
    cache_width: int  # of a token's keys and values in one layer
    eager_heads: int  # none where attention is fused, and so holds no scores
    has_soft_cap: bool  # then a shared prompt's attention is eager too
    vocabulary: int
    context: int | None
    longest_shared: int | None  # the longest sequence whose prompt can be shared
    window: int | None = None  # Past this many tokens, the model's own attention has a mask.
    caps_logits: bool = False
    has_wide_residual: bool = False  # Under autocast, float32 weights keep the residual stream in float32.
    shared_cache: CacheBytes | None = None  # None for this and the next: `cache_width` in every layer
    own_cache: CacheBytes | None = None
    copies_reference: bool = False  # A KL reference needs its own copy of what trains.


def profile_model(
    source: ModelSpec | nn.Module, settings: WorkloadSettings, hardware: Hardware, peft_config: Any
) -> ModelProfile:
    model = build_meta_model(source, settings.loading, hardware, peft_config)
    base, decoder, is_adapted = unwrapped(model), language_model(model), bool(adapter_names(model))
    stored = source.quantization if isinstance(source, ModelSpec) else stored_quantization(source.config)
    is_quantized = quantized_format(stored) is not None
    frozen = read_frozen(model, source, hardware, _FP8 if settings.loading.fp8 and not is_quantized else stored)
    in_fp8 = (
        read_frozen(model, source, hardware, _FP8)
        if is_adapted and not (is_quantized or settings.loading.fp8)
        else None
    )
    trainable = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    head, table = base.get_output_embeddings().weight, base.get_input_embeddings().weight
    head_gradient, is_tied = head.nbytes * head.requires_grad, head is table

    itemsize = (hardware.mixed_dtype or model.dtype).itemsize
    has_wide_residual = model.dtype.itemsize > itemsize
    if hardware.mixed_dtype:  # the meta device has no autocast
        model.to(hardware.mixed_dtype)
    traced, layers = trace(model, not settings.loading.disable_dropout), _layer_count(decoder)
    width = max(head.shape[1], table.shape[1], traced.query_width if traced else 0)
    inner_width = _inner_width(decoder, traced.experts_per_token if traced else _largest(model, "num_experts_per_tok"))
    own_cache = traced and traced.own_cache
    cache_width = (traced and traced.cache_width) or (
        own_cache.per_token // layers // itemsize if own_cache else 2 * width
    )
    # peft adapts stacked experts by adding to the whole stack, and autograd saves that sum. FP8 ones have none.
    sums = sum(each.get_param().nbytes for each in model.modules() if isinstance(each, ParamWrapper))
    # With no trace it is as in Llama: four tensors of the MLP's width, and the norms', projections' and attention's.
    guess = Saved(layers * (4 * inner_width + 7 * width + 2 * cache_width) * itemsize, sums, True)
    saved = traced.saved if traced else guess
    saved = saved._replace(per_pass=max(saved.per_pass - sums * frozen.is_fp8, 0))
    can_share = settings.share_prompts and saved.can_share and has_only_attention_layers(model)
    heads = (traced and traced.heads) or _largest(model, "num_attention_heads")
    return ModelProfile(
        frozen=frozen,
        frozen_in_fp8=in_fp8,
        trainable_bytes=sum(trainable),
        largest_trainable=max(trainable, default=0),
        head_gradient_bytes=head_gradient,
        is_tied=is_tied,
        is_adapted=is_adapted,
        can_checkpoint=base.supports_gradient_checkpointing,
        saved=saved,
        itemsize=itemsize,
        layers=layers,
        width=width,
        inner_width=inner_width,
        cache_width=cache_width,
        eager_heads=heads if attention_implementation(model.config.get_text_config()) == "eager" else 0,
        has_soft_cap=any(layer_settings(model, "attn_logit_softcapping")),
        vocabulary=len(head),
        context=context_length(model),
        longest_shared=attention_window(model) if can_share else 0,
        window=attention_window(model),
        caps_logits=any(layer_settings(model, "final_logit_softcapping")),
        has_wide_residual=has_wide_residual,
        shared_cache=traced.shared_cache if traced and traced.cache_width else None,
        own_cache=own_cache,
        copies_reference=settings.sync_ref_model or not _starts_at_zero(model, peft_config),
    )


def _largest(model: Any, setting: str) -> int:
    """Only for a model whose forward does not show it."""
    return max((value for value in layer_settings(model, setting) if isinstance(value, int)), default=1)


def _layer_count(decoder: nn.Module) -> int:
    layers = sum(isinstance(module, GradientCheckpointingLayer) for module in decoder.modules())
    lists = (len(m) for name, m in decoder.named_modules() if isinstance(m, nn.ModuleList) and "experts" not in name)
    return layers or max(lists, default=1)


def _inner_width(decoder: nn.Module, experts_per_token: int) -> int:
    """The most that any projection reads for a token, which is an MLP's last."""
    widths = [each.in_features for each in decoder.modules() if isinstance(each, nn.Linear)]
    widths += [len(each.get_parameter("weight")) for each in decoder.modules() if type(each).__name__ == "Conv1D"]
    widths += [each.down_proj.shape[2 - each.is_transposed] * experts_per_token for each in stacked_experts(decoder)]
    return int(max(widths, default=0))


def _starts_at_zero(model: nn.Module, peft_config: Any) -> bool:
    """Whether all that trains is a new LoRA adapter with one of the usual starts."""
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    is_lora = all(".lora_A." in name or ".lora_B." in name for name in names)
    return is_lora and getattr(peft_config, "init_lora_weights", None) in (True, "gaussian")
