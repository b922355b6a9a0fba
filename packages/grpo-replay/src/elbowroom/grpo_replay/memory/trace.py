"""Sizes from a forward pass of the meta model: what it saves for backward, and what its KV cache holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import Cache, GradientCheckpointingLayer

from ..inference.kv_cache import LayerShapes
from ..model.architecture import has_only_attention_layers, layer_settings, stacked_experts
from ..model.forward.attention import CannotShare, Scoring, shared_attention
from ..model.forward.linear import fast_linear_layers
from ..model.overrides import overridden
from ..model.private_api import apply_expert_gate
from ..model.towers import language_model

_PROBE_TOKENS = 8
_USUAL_CHUNK = 64  # Linear attention works on this many tokens at once.
_AttentionMode = Literal["shared", "masked", "default"]


class SavedBytes(NamedTuple):
    """The sizes of the activations that a forward pass saves for backward, over all layers.

    Attributes:
        per_micro_batch: What is computed from weights alone, as by DoRA.
        can_share: Whether the model ran with shared-prompt attention.
        largest_share: The share of the layer that saves most, or 0 if that is not known.
        chunk: A recurrent layer pads each row to a multiple of this many tokens.
    """

    per_token: int
    per_micro_batch: int
    can_share: bool
    largest_share: float = 0.0
    chunk: int = 1


class CacheBytes(NamedTuple):
    """The size of one row's KV cache, over all layers. `per_row` is the state of recurrent layers."""

    per_token: int
    per_row: int


class Trace(NamedTuple):
    """What a forward pass of the meta model has shown. The defaults say that it showed nothing.

    Attributes:
        heads: The most query heads in any layer. This and the two widths are 0 if attention was not seen.
        cache_width: The elements of one token's keys and values in a layer.
        token_bytes: A token's size in the paged KV cache, by the window of the layers.
        model_cache: The model's own KV cache.
    """

    saved: SavedBytes | None = None
    heads: int = 0
    query_width: int = 0
    cache_width: int = 0
    token_bytes: dict[int | None, int] = {}  # noqa: RUF012
    model_cache: CacheBytes | None = None
    experts_per_token: int = 0


@dataclass
class _Recording:
    """What hooks see in one forward pass. `by_layer` has saved bytes, and starts with those before the layers."""

    by_layer: list[int] = field(default_factory=lambda: [0])
    attended: list[Tensor] = field(default_factory=list)  # These are each attention layer's queries.
    cached: list[tuple[Tensor, Tensor, int | None]] = field(default_factory=list)  # These are keys, values and window.
    experts_per_token: int = 0


def trace(model: Any, with_dropout: bool) -> Trace:
    """Run a meta model at two lengths and measure it. The trace is empty if the model cannot run without values."""
    model.train(with_dropout)
    vars(model.config)["pad_token_id"] = None  # Otherwise some models look for it in their input.
    sizes = [size for name in ("chunk_size", "mamba_chunk_size") for size in layer_settings(model, name)]
    is_unchunked = has_only_attention_layers(model) or _has_only_convolutions(model)
    chunk = 1 if is_unchunked else max(sizes or [_USUAL_CHUNK])
    tokens = max(chunk, _PROBE_TOKENS)
    for attention in get_args(_AttentionMode):
        try:
            short, long = (_record_training(model, count * tokens, attention) for count in (1, 2))
        except Exception:  # A model's code may raise anything with our attention, or with no values.
            continue
        first, second = sum(short.by_layer), sum(long.by_layer)
        share = max(long.by_layer) / second if second and long.by_layer[1:] else 0.0
        saved = SavedBytes((second - first) // tokens, max(2 * first - second, 0), attention == "shared", share, chunk)
        layers = LayerShapes(long.cached)
        return Trace(
            saved,
            heads=max((query.shape[1] for query in long.attended), default=0),
            query_width=max((query[0, :, 0].numel() for query in long.attended), default=0),
            cache_width=max((layer.token_bytes // layer.dtype.itemsize for layer in layers), default=0),
            token_bytes=layers.token_bytes(),
            model_cache=_model_cache(model, attention),
            experts_per_token=long.experts_per_token,
        )
    return Trace()


def _has_only_convolutions(model: Any) -> bool:
    return set().union(*layer_settings(model, "layer_types")) == {"conv", "full_attention"}


def _record_training(model: Any, tokens: int, attention: _AttentionMode) -> _Recording:
    """Run a forward pass with gradients, and record the bytes that each layer saves."""
    recording, seen = _Recording(), {weight.untyped_storage() for weight in model.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            recording.by_layer[-1] += storage.nbytes()
        return tensor

    with ExitStack() as hooks, torch.enable_grad(), saved_tensors_hooks(note, lambda tensor: tensor):
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: recording.by_layer.append(0)))
        _forward(model, tokens, attention, recording, use_cache=False)
    if attention == "shared" and not recording.attended:
        raise CannotShare("it has an attention of its own")
    return recording


@torch.no_grad()
def _model_cache(model: Any, attention: _AttentionMode) -> CacheBytes | None:
    """Measure the model's own KV cache. Two lengths below any sliding window show what grows with the tokens."""
    try:
        outputs = [_forward(model.eval(), tokens, attention, _Recording(), use_cache=True) for tokens in (2, 3)]
    except Exception:  # A model's own KV cache may raise anything with no values.
        return None
    caches = [[value for value in output.values() if isinstance(value, Cache)] for output in outputs]
    # A sliding layer keeps its window's size in a scalar, which is no state.
    short, long = (sum(tensor.nbytes for tensor in _tensors_in(cache) if tensor.ndim) for cache in caches)
    return CacheBytes(long - short, max(3 * short - 2 * long, 0)) if long else None


def _tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """Yield the tensors in nested containers and attributes, apart from those in modules."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | str):
        parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _tensors_in(part, depth - 1)


def _forward(model: Any, tokens: int, attention: _AttentionMode, recording: _Recording, use_cache: bool) -> Any:
    """Run the meta model's language model on one row of tokens, with stand-ins for what needs values."""

    def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Any:
        recording.attended.append(query)
        recording.cached.append((key, value, scoring.window))
        return _FusedAttention.apply(query, key, value)  # type: ignore[no-untyped-call]

    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    # transformers would look at values to make a mask, unless it is given one.
    mask = torch.zeros(1, 1, tokens, tokens, dtype=model.dtype, device="meta")
    extra: dict[str, dict[str, Any]]
    extra = {"shared": {"position_ids": ids, "elbowroom_attention": attend}, "masked": {"attention_mask": mask}}
    with (
        fast_linear_layers(model),
        _without_routing(model, recording),
        shared_attention(model) if attention == "shared" else nullcontext(),
    ):
        return language_model(model)(input_ids=ids, use_cache=use_cache, **extra.get(attention, {}))


@contextmanager
def _without_routing(model: Any, recording: _Recording) -> Iterator[None]:
    """Let the first expert stand in for each chosen one. Routing needs values, and the sizes are the same."""

    def forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        recording.experts_per_token = max(recording.experts_per_token, chosen.shape[-1])
        first, second = experts.gate_up_proj[0] if experts.has_gate else experts.up_proj[0], experts.down_proj[0]
        rows = hidden.repeat_interleave(chosen.shape[-1], 0) @ (first if experts.is_transposed else first.T)
        rows = apply_expert_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
        rows = rows @ (second if experts.is_transposed else second.T)
        output: Tensor = (rows.unflatten(0, (len(hidden), -1)) * weights[..., None]).sum(1)
        return output.to(hidden.dtype)

    def adapted(wrapper: Any, hidden: Tensor, *routing: Any, **options: Any) -> Any:
        # peft's sum of a stack and its adapter fails on the meta device. The output must still need a gradient.
        return wrapper.base_layer(
            hidden + next(wrapper.lora_A.parameters()).sum().to(hidden.dtype), *routing, **options
        )

    forwards = [(experts, partial(forward, experts)) for experts in stacked_experts(model)]
    forwards += [(layer, partial(adapted, layer)) for layer in model.modules() if isinstance(layer, ParamWrapper)]
    with overridden("forward", forwards):
        yield


class _FusedAttention(torch.autograd.Function):
    """A stand-in that saves what a fused kernel saves. On the meta device, PyTorch's attention saves the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output
