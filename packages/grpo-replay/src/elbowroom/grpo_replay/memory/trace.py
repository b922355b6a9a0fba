"""Sizes from a forward pass on the meta device: what it saves for backward, and what its KV cache holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import Cache, GradientCheckpointingLayer

from ..model.architecture import has_only_attention_layers, layer_settings
from ..model.forward.attention import CannotShare, own_attention
from ..model.forward.linear import fast_linear_layers
from ..model.overrides import overridden
from ..model.private_api import apply_expert_gate
from ..model.towers import language_model

_PROBE_TOKENS = 8
_USUAL_CHUNK = 64  # tokens that linear attention works on at once


class Saved(NamedTuple):
    per_token: int  # bytes, over all layers
    per_pass: int  # of what is made from weights, as by DoRA
    can_share: bool
    largest_share: float = 0.0  # of all that, in the layer that saves most. 0 where it is not known
    chunk: int = 1  # A recurrent layer pads each row to a multiple of this many tokens.


class CacheBytes(NamedTuple):
    """Over all layers, for one row."""

    per_token: int
    per_row: int  # a recurrent layer's state


class Trace(NamedTuple):
    saved: Saved
    heads: int  # the most in any layer. This and the next two are 0 where attention was not seen
    query_width: int
    cache_width: int  # of a token's keys and values
    shared_cache: CacheBytes  # where prompts are shared
    own_cache: CacheBytes | None  # the model's own, if it could be seen
    experts_per_token: int


@dataclass
class _Pass:
    by_layer: list[int] = field(default_factory=lambda: [0])  # saved bytes. The first is for what precedes the layers
    attended: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    experts_per_token: int = 0


def trace(skeleton: Any, with_dropout: bool) -> Trace | None:
    """None for a model that cannot run without values."""
    skeleton.train(with_dropout)
    vars(skeleton.config)["pad_token_id"] = None  # Or some models look for it in their input.
    sizes = [size for name in ("chunk_size", "mamba_chunk_size") for size in layer_settings(skeleton, name)]
    chunk = (
        1 if has_only_attention_layers(skeleton) or _has_only_convolutions(skeleton) else max(sizes or [_USUAL_CHUNK])
    )
    tokens = max(chunk, _PROBE_TOKENS)
    for attention in ("ours", "masked", "its own"):
        try:
            short, long = (_training_pass(skeleton, count * tokens, attention) for count in (1, 2))
        except Exception:  # whatever a model's own code makes of our attention, or of having no values
            continue
        first, second = sum(short.by_layer), sum(long.by_layer)
        share = max(long.by_layer) / second if second and long.by_layer[1:] else 0.0
        saved = Saved((second - first) // tokens, max(2 * first - second, 0), attention == "ours", share, chunk)
        widths = [(key[0, :, 0].numel() + value[0, :, 0].numel(), value.itemsize) for _, key, value in long.attended]
        return Trace(
            saved,
            heads=max((query.shape[1] for query, _, _ in long.attended), default=0),
            query_width=max((query[0, :, 0].numel() for query, _, _ in long.attended), default=0),
            cache_width=max((width for width, _ in widths), default=0),
            shared_cache=CacheBytes(sum(width * itemsize for width, itemsize in widths), 0),
            own_cache=_own_cache(skeleton, attention),
            experts_per_token=long.experts_per_token,
        )
    return None


def stacked_experts(model: nn.Module) -> list[Any]:
    """The modules that follow transformers' interface for experts, which hold each weight of all experts as one."""
    return [module for module in model.modules() if "is_transposed" in vars(module) and hasattr(module, "down_proj")]


def _has_only_convolutions(model: Any) -> bool:
    return {kind for kinds in layer_settings(model, "layer_types") for kind in kinds} == {"conv", "full_attention"}


def _training_pass(skeleton: Any, tokens: int, attention: str) -> _Pass:
    found, seen = _Pass(), {weight.untyped_storage() for weight in skeleton.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            found.by_layer[-1] += storage.nbytes()
        return tensor

    with ExitStack() as hooks, torch.enable_grad(), saved_tensors_hooks(note, lambda tensor: tensor):
        for layer in skeleton.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: found.by_layer.append(0)))
        _forward(skeleton, tokens, attention, found, use_cache=False)
    if attention == "ours" and not found.attended:
        raise CannotShare("it has an attention of its own")
    return found


@torch.no_grad()
def _own_cache(skeleton: Any, attention: str) -> CacheBytes | None:
    """Two lengths below any sliding window tell what grows with the tokens from what does not."""
    try:
        outputs = [_forward(skeleton.eval(), tokens, attention, _Pass(), use_cache=True) for tokens in (2, 3)]
    except Exception:  # whatever a model's own cache makes of having no values
        return None
    caches = [[each for each in output.values() if isinstance(each, Cache)] for output in outputs]
    short, long = (sum(tensor.nbytes for tensor in _tensors_in(each)) for each in caches)
    return CacheBytes(long - short, max(3 * short - 2 * long, 0)) if long else None


def _tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | str):
        parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _tensors_in(part, depth - 1)


def _forward(skeleton: Any, tokens: int, attention: str, found: _Pass, use_cache: bool) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, _: object) -> Any:
        found.attended.append((query, key, value))
        return _FusedAttention.apply(query, key, value)  # type: ignore[no-untyped-call]

    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    # transformers would look at values to make a mask, unless it is given one.
    mask = torch.zeros(1, 1, tokens, tokens, dtype=skeleton.dtype, device="meta")
    extra: dict[str, dict[str, Any]]
    extra = {"ours": {"position_ids": ids, "elbowroom_attention": attend}, "masked": {"attention_mask": mask}}
    with (
        fast_linear_layers(skeleton),
        _without_routing(skeleton, found),
        own_attention(skeleton) if attention == "ours" else nullcontext(),
    ):
        return language_model(skeleton)(input_ids=ids, use_cache=use_cache, **extra.get(attention, {}))


@contextmanager
def _without_routing(skeleton: Any, found: _Pass) -> Iterator[None]:
    """Routing needs values. The tensors are as large if the first expert stands in for each chosen one."""

    def forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        found.experts_per_token = max(found.experts_per_token, chosen.shape[-1])
        first, second = experts.gate_up_proj[0] if experts.has_gate else experts.up_proj[0], experts.down_proj[0]
        rows = hidden.repeat_interleave(chosen.shape[-1], 0) @ (first if experts.is_transposed else first.T)
        rows = apply_expert_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
        rows = rows @ (second if experts.is_transposed else second.T)
        output: Tensor = (rows.unflatten(0, (len(hidden), -1)) * weights[..., None]).sum(1)
        return output.to(hidden.dtype)

    with overridden("forward", [(experts, partial(forward, experts)) for experts in stacked_experts(skeleton)]):
        yield


class _FusedAttention(torch.autograd.Function):
    """Saves what a fused kernel does. On the meta device, PyTorch's own would save the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output
