"""What the planner needs to know of a model. It is read from a meta model, so no weight is loaded."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import GradientCheckpointingLayer

from ..config.settings import MemorySettings
from ..inference.layers import suits_cpu_kernels
from ..model.architecture import (
    adapter_names,
    attention_window,
    context_length,
    has_only_attention_layers,
    layer_settings,
    stacked_experts,
    unwrapped,
)
from ..model.hardware import Hardware
from ..model.loading.quantization import quantized_format, stored_quantization
from ..model.loading.spec import ModelSpec
from ..model.private_api import attention_implementation
from ..model.towers import language_model
from .draft_sizes import DraftBytes, measure_draft
from .frozen import FrozenBytes, measure_frozen
from .meta_model import build_meta_model
from .tower import TowerProfile, profile_tower
from .trace import CacheBytes, SavedBytes, trace

_FP8 = {"quant_method": "fp8"}


@dataclass(frozen=True)
class Experts:
    """A mixture's experts: how many a layer has, how many a token chooses, and their share of the layers' weights."""

    count: int
    per_token: int
    weight_share: float

    @property
    def sparsity(self) -> float:
        """The layers' weights, as a multiple of those that one token is multiplied by."""
        return 1 / (1 - self.weight_share * (1 - self.per_token / self.count))


@dataclass(frozen=True)
class ModelProfile:
    """The sizes of a model that decide its memory. Each width is that of the widest layer, in elements.

    Attributes:
        frozen_in_fp8: The frozen weights as they would be with `fp8`, if that is off and could be on.
        all_weights: With no adapter, the frozen and the trainable weights together, as they would be streamed.
        multiplied_weights: The number of weights that one token is multiplied by.
        largest_trainable: The bytes of the largest trainable weight.
        is_tied: Whether the head's weight is the embedding's.
        itemsize: The bytes of one element of an activation.
        inner_width: The width that a token takes in a layer's MLP or experts.
        cache_width: The width of a token's keys and values in one layer.
        eager_heads: The heads whose scores are held. It is 0 where attention is fused.
        has_soft_cap: Whether attention scores are capped. Then our attention on a CPU holds a tile's scores.
        longest_shared: The longest sequence whose prompt can be shared, or None for no limit.
        longest_paged: The same for the paged KV cache.
        token_bytes: A token's size in that cache, by the window of the layers.
        window: Past this many tokens, the model's own attention has a mask.
        has_float32_residual: Under autocast, float32 weights keep the residual stream in float32.
        model_cache: The model's own KV cache. None means `cache_width` in every layer.
        copies_reference: Whether a KL reference needs its own copy of the trainable weights.
        tower: The vision tower, if the data has images.
        draft: The sizes of a low-bit copy of the layers, or None if they can have none.
        draft_in_fp8: The same for `frozen_in_fp8`.
    """

    frozen: FrozenBytes
    frozen_in_fp8: FrozenBytes | None
    trainable_bytes: int
    largest_trainable: int
    head_gradient_bytes: int
    is_tied: bool
    is_adapted: bool
    can_checkpoint: bool
    saved: SavedBytes
    itemsize: int
    layers: int
    width: int
    inner_width: int
    cache_width: int
    eager_heads: int
    has_soft_cap: bool
    vocabulary: int
    context: int | None
    longest_shared: int | None
    window: int | None = None
    caps_logits: bool = False
    has_float32_residual: bool = False
    longest_paged: int | None = 0
    token_bytes: dict[int | None, int] = field(default_factory=dict)
    suits_cpu_kernels: bool = False
    model_cache: CacheBytes | None = None
    copies_reference: bool = False
    tower: TowerProfile | None = None
    all_weights: FrozenBytes | None = None
    multiplied_weights: int = 0
    experts: Experts | None = None
    draft: DraftBytes | None = None
    draft_in_fp8: DraftBytes | None = None

    @property
    def streamable(self) -> FrozenBytes:
        """The weights that `weight_budget` applies to."""
        return self.all_weights or self.frozen


def profile_model(
    source: ModelSpec | nn.Module, settings: MemorySettings, hardware: Hardware, peft_config: Any
) -> ModelProfile:
    """Build the meta model of `source`, with its adapter, and measure it."""
    model = build_meta_model(source, settings.loading, hardware, peft_config)
    base, decoder, is_adapted = unwrapped(model), language_model(model), bool(adapter_names(model))
    stored = source.quantization if isinstance(source, ModelSpec) else stored_quantization(source.config)
    can_quantize, wants_fp8 = quantized_format(stored) is None, settings.loading.fp8
    measure = partial(measure_frozen, model, source, hardware, has_images=settings.loading.has_images)
    frozen = measure(_FP8 if can_quantize and wants_fp8 else stored)
    in_fp8 = measure(_FP8) if can_quantize and is_adapted and not wants_fp8 else None
    all_weights = None if is_adapted else measure(stored, with_trainable=True)
    draft = measure_draft(model, source, hardware, all_weights or frozen)
    draft_in_fp8 = measure_draft(model, source, hardware, in_fp8) if in_fp8 else None
    trainable = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    head, table = base.get_output_embeddings().weight, base.get_input_embeddings().weight
    head_gradient, is_tied = head.nbytes * head.requires_grad, head is table

    itemsize = (hardware.mixed_dtype or model.dtype).itemsize
    has_float32_residual = model.dtype.itemsize > itemsize
    if hardware.mixed_dtype:  # The meta device has no autocast.
        model.to(hardware.mixed_dtype)
    traced, layers = trace(model, not settings.loading.disable_dropout), _layer_count(decoder)
    width = max(head.shape[1], table.shape[1], traced.query_width)
    experts_per_token = traced.experts_per_token if traced.saved else _largest(model, "num_experts_per_tok")
    inner_width, cache = _inner_width(decoder, experts_per_token), traced.model_cache
    cache_width = traced.cache_width or (cache.per_token // layers // itemsize if cache else 2 * width)
    # peft adapts stacked experts by adding to the whole stack, and autograd saves that sum. FP8 ones have none.
    sums = sum(module.get_param().nbytes for module in model.modules() if isinstance(module, ParamWrapper))
    # With no trace, assume Llama's: four tensors of the MLP's width, and the norms', projections' and attention's.
    saved = traced.saved or SavedBytes(layers * (4 * inner_width + 7 * width + 2 * cache_width) * itemsize, 0, True)
    saved = saved._replace(per_micro_batch=saved.per_micro_batch + (0 if frozen.is_fp8 else sums))
    can_share = settings.share_prompts and saved.can_share and has_only_attention_layers(model)
    # Our attention follows a sliding window if the layers name it.
    longest = attention_window(model, sliding=not any(traced.token_bytes))
    has_state = cache is not None and cache.per_row > 0
    can_page = can_share or (
        settings.share_prompts and cache and has_state and (saved.can_share or not cache.per_token)
    )
    heads = traced.heads or _largest(model, "num_attention_heads")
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
        longest_shared=longest if can_share else 0,
        window=attention_window(model),
        caps_logits=any(layer_settings(model, "final_logit_softcapping")),
        has_float32_residual=has_float32_residual,
        longest_paged=(longest if can_share else attention_window(model)) if can_page else 0,
        token_bytes=traced.token_bytes if traced.saved else {None: layers * cache_width * itemsize},
        suits_cpu_kernels=suits_cpu_kernels(model),
        model_cache=cache,
        copies_reference=settings.sync_ref_model or not _starts_at_zero(model, peft_config),
        tower=profile_tower(model) if settings.loading.has_images else None,
        all_weights=all_weights,
        multiplied_weights=_multiplied_weights(decoder, experts_per_token) + head.numel(),
        experts=_experts(decoder, experts_per_token),
        draft=draft,
        draft_in_fp8=draft_in_fp8,
    )


def _multiplied_weights(decoder: nn.Module, experts_per_token: int) -> int:
    """Count the weights of the layers that a token goes through. Of stacked experts, only the chosen ones count."""
    stacks, count = stacked_experts(decoder), 0
    for module in decoder.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            count += weight[0].numel() * experts_per_token if module in stacks else weight.numel()
    return count


def _experts(decoder: nn.Module, per_token: int) -> Experts | None:
    if not (stacks := stacked_experts(decoder)):
        return None
    in_layers = (module for module in decoder.modules() if not isinstance(module, nn.Embedding))
    total, in_stacks = (sum(w.numel() for m in modules for w in m.parameters(False)) for modules in (in_layers, stacks))
    return Experts(count := len(stacks[0].down_proj), min(max(per_token, 1), count), in_stacks / total)


def _largest(model: Any, setting: str) -> int:
    """Return the layers' largest value of a config setting. It is the fallback for what a trace does not show."""
    return max((value for value in layer_settings(model, setting) if isinstance(value, int)), default=1)


def _layer_count(decoder: nn.Module) -> int:
    layers = sum(isinstance(module, GradientCheckpointingLayer) for module in decoder.modules())
    lists = (len(m) for name, m in decoder.named_modules() if isinstance(m, nn.ModuleList) and "experts" not in name)
    return layers or max(lists, default=1)


def _inner_width(decoder: nn.Module, experts_per_token: int) -> int:
    """Return the widest input that any projection reads for a token, which is that of an MLP's last."""
    widths = [layer.in_features for layer in decoder.modules() if isinstance(layer, nn.Linear)]
    widths += [len(layer.get_parameter("weight")) for layer in decoder.modules() if type(layer).__name__ == "Conv1D"]
    widths += [mlp.down_proj.shape[2 - mlp.is_transposed] * experts_per_token for mlp in stacked_experts(decoder)]
    return int(max(widths, default=0))


def _starts_at_zero(model: nn.Module, peft_config: Any) -> bool:
    """Tell whether all that trains is a new LoRA adapter whose initialization leaves the output as it is."""
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    is_lora = all(".lora_A." in name or ".lora_B." in name for name in names)
    return is_lora and getattr(peft_config, "init_lora_weights", None) in (True, "gaussian")
