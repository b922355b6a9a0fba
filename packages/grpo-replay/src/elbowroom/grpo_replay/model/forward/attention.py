"""Taking over a model's attention, through transformers' attention interface.

All else in a transformer treats each token alone. So with our own attention and position ids, tokens may be
laid out in any order, and a prompt need appear only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from ..overrides import overridden
from ..private_api import attention_implementation, using_attention
from .attention_kernels import fused_causal_attention

_NAME = "elbowroom_shared_prompt"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class CannotShare(Exception):
    """The model's attention does something that shared-prompt attention does not. The message says what."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    soft_cap: float | None
    dropout: float

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.soft_cap is None else torch.tanh(scores / self.soft_cap) * self.soft_cap


class Attention(Protocol):
    """An attention function that a model's forward takes as `elbowroom_attention`."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Map [rows, heads, tokens, width] to [rows, tokens, heads, width]. Keys and values may have fewer heads."""


@contextmanager
def shared_attention(model: Any) -> Iterator[None]:
    """Make the model attend with the `Attention` that its forward is given as `elbowroom_attention`.

    With activation checkpointing, backward must run inside the context too.
    """
    AttentionInterface.register(_NAME, _dispatch)
    configs = {id(m.config): m.config for m in model.modules() if hasattr(vars(m).get("config"), "sub_configs")}
    # Where sdpa accepts a soft cap it drops it, and then so must we.
    drops_cap = [(config, attention_implementation(config) == "sdpa") for config in configs.values()]
    with overridden("_elbowroom_drops_soft_cap", drops_cap), using_attention(_NAME, list(configs.values())):
        yield


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    elbowroom_attention: Attention | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    """Pass a layer's call on to `elbowroom_attention`, or raise `CannotShare` if it needs more than that does."""
    if elbowroom_attention is None:
        raise CannotShare("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None:
        raise CannotShare("it builds an attention mask of its own")
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _HARMLESS_TENSORS:
            raise CannotShare(f"its attention takes `{name}`")
    if softcap is not None and module.config._elbowroom_drops_soft_cap:
        softcap = None
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    if not query.dtype == key.dtype == value.dtype:  # Under autocast, rotary embeddings upcast queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
    return elbowroom_attention(query, key, value, scoring), None


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Compute a causal `Attention` in which the queries are the last of the keys' tokens."""
    if scoring.soft_cap is None:
        return fused_causal_attention(query, key, value, scoring.dropout, scoring.scale).transpose(1, 2)
    queries, keys = query.shape[2], key.shape[2]
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    future = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu(keys - queries + 1)
    scores = scoring.capped(query @ key.mT * scoring.scale).masked_fill(future, -torch.inf)
    output = F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), scoring.dropout) @ value
    return output.transpose(1, 2)
