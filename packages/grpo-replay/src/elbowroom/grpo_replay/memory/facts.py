"""What the planner needs to know of a model. It is read from a skeleton with no weights."""

from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from ..config import GRPOConfig
from ..model.architecture import attention_window, context_length, has_only_attention_layers, unwrapped
from ..model.hardware import Hardware
from ..model.origin import Origin, narrowing_of, stored_quantization
from .skeleton import Saved, build_skeleton, measure_saved

_NARROW_BYTES = {"fp8": 9 / 8, "4-bit": 0.57, "8-bit": 1.0}  # for each weight, with its scales


@dataclass(frozen=True)
class Frozen:
    """The bytes of the weights that do not train, in one form."""

    total: int
    head: int
    table: int  # of an embedding that is only looked up in
    largest: int  # of any other module
    loading: int  # held beside the model while it loads
    casts: int  # that autocast makes of the frozen layers' weights, and that are saved as activations are
    lasting_casts: int  # of the head, and of trainable weights, which autocast keeps for a whole forward
    is_fp8: bool
    can_stream: bool


@dataclass(frozen=True)
class Facts:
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
    width: int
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


def read_facts(source: Origin | nn.Module, config: GRPOConfig, hardware: Hardware, peft_config: Any) -> Facts:
    model = build_skeleton(source, config, hardware, peft_config)
    text, is_adapted = model.config.get_text_config(), isinstance(model, peft.PeftModel)
    narrowing = source.narrowing if isinstance(source, Origin) else narrowing_of(stored_quantization(source.config))
    frozen = _frozen(model, source, hardware, narrowing or ("fp8" if config.fp8 else None))
    in_fp8 = _frozen(model, source, hardware, "fp8") if is_adapted and not (narrowing or config.fp8) else None
    trainable = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    head, table = _head_and_table(model)
    head_gradient = head.nbytes * head.requires_grad

    heads = getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    width, cache_width = heads * head_width, 2 * head_width * (getattr(text, "num_key_value_heads", None) or heads)
    width, inner_width = max(text.hidden_size, width), _inner_width(text)
    itemsize = (hardware.mixed_dtype or model.dtype).itemsize
    has_wide_residual = model.dtype.itemsize > itemsize
    if hardware.mixed_dtype:  # the meta device has no autocast
        model.to(hardware.mixed_dtype)
    # As in Llama: four tensors of the MLP's width, and the norms', projections' and attention's.
    guess = text.num_hidden_layers * (4 * inner_width + 7 * width + 2 * cache_width) * itemsize
    # peft adapts stacked experts by adding to the whole stack, and autograd saves that sum. FP8 ones have none.
    sums = sum(each.get_param().nbytes for each in model.modules() if isinstance(each, ParamWrapper))
    saved = measure_saved(model, not config.disable_dropout) or Saved(guess, 0 if frozen.is_fp8 else sums, True)
    can_share = config.share_prompts and saved.can_share and has_only_attention_layers(model)
    return Facts(
        frozen=frozen,
        frozen_in_fp8=in_fp8,
        trainable_bytes=sum(trainable),
        largest_trainable=max(trainable, default=0),
        head_gradient_bytes=head_gradient,
        is_tied=head is table,
        is_adapted=is_adapted,
        can_checkpoint=unwrapped(model).supports_gradient_checkpointing,
        saved=saved,
        itemsize=itemsize,
        layers=text.num_hidden_layers,
        width=width,
        inner_width=inner_width,
        cache_width=cache_width,
        eager_heads=heads if text._attn_implementation == "eager" else 0,
        has_soft_cap=bool(getattr(text, "attn_logit_softcapping", None)),
        vocabulary=len(head),
        context=context_length(model),
        longest_shared=attention_window(model) if can_share else 0,
        window=attention_window(model),
        caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
        has_wide_residual=has_wide_residual,
    )


def _head_and_table(model: Any) -> tuple[Tensor, Tensor]:
    return unwrapped(model).get_output_embeddings().weight, unwrapped(model).get_input_embeddings().weight


def _inner_width(text: Any) -> int:
    names = ("moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner")
    inner = next(filter(None, (getattr(text, name, None) for name in names)), 4 * text.hidden_size)
    return int(max(inner) if isinstance(inner, list) else inner) * (getattr(text, "num_experts_per_tok", None) or 1)


def _frozen(model: Any, source: Origin | nn.Module, hardware: Hardware, narrowing: str | None) -> Frozen:
    head, table = _head_and_table(model)
    weights, mixed = list(model.parameters()), hardware.mixed_dtype
    frozen = {id(each) for each in weights if not each.requires_grad}
    in_layers = {id(each) for each in weights if each is not head and each is not table}
    narrowed = {id(each) for each in weights if narrowing and each.ndim > 1} & in_layers & frozen

    def size(weight: Tensor) -> int:
        each = _NARROW_BYTES[str(narrowing)] if id(weight) in narrowed else weight.itemsize
        return int(weight.numel() * each) if id(weight) in frozen else 0

    total, loading = sum(map(size, weights)), 0
    can_stream = isinstance(model, peft.PeftModel) and narrowing in (None, "fp8")
    if isinstance(source, Origin) and hardware.device.type == "cpu":
        stored = (source.config.dtype or torch.float32).itemsize
        if narrowing == "fp8":  # what stays wide is cast last, and the rest is quantized a tensor at a time
            wide = sum(each.numel() for each in weights if id(each) in frozen and id(each) not in narrowed)
            loading = max(
                wide * stored, *(each.numel() * stored + size(each) for each in weights if id(each) in narrowed)
            )
        elif narrowing or not source.has_safetensors():  # transformers maps the whole file while it makes the model
            is_used_as_stored = stored_quantization(source.config) or (not narrowing and stored == head.itemsize)
            can_stream, loading = False, 0 if is_used_as_stored else sum(map(Tensor.numel, weights)) * stored
    given = source.parameters() if isinstance(source, nn.Module) else ()
    if streamed := [each.nbytes for each in given if hasattr(each, "is_streamed")]:
        can_stream, total = False, max(total - sum(streamed), 0) + max(streamed)  # its own budget holds

    multiplied = [
        each for each in weights if each.ndim > 1 and id(each) not in narrowed and (each is head or each is not table)
    ]
    casts = {id(each): each.numel() * mixed.itemsize for each in multiplied if mixed and each.dtype != mixed}
    saved_casts = sum(casts.pop(key, 0) for key in frozen & in_layers)
    modules = [[each for each in own.parameters(recurse=False) if id(each) in in_layers] for own in model.modules()]
    return Frozen(
        total=total,
        head=size(head),
        table=0 if table is head else size(table),
        largest=max(sum(map(size, own)) for own in modules),
        loading=loading,
        casts=saved_casts,
        lasting_casts=sum(casts.values()),
        is_fp8=narrowing == "fp8",
        can_stream=can_stream,
    )
