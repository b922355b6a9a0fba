"""Taking over a model's attention, through transformers' attention interface.

All else in a transformer treats each token alone. So with our own attention and position ids, tokens may be
laid out in any order, and a prompt need appear only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..overrides import overridden
from ..private_api import attention_implementation, using_attention

_NAME = "elbowroom_shared_prompt"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class CannotShare(Exception):
    """The model's attention does something that shared-prompt attention does not. The message says what."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights.

    Attributes:
        window: A query sees this many keys, with its own. None means all before it.
        sinks: A score for each head, [heads], that takes a share of the weight and adds no value.
    """

    scale: float
    soft_cap: float | None = None
    dropout: float = 0.0
    window: int | None = None
    sinks: Tensor | None = None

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
    # A vision tower keeps its own attention, as it may encode a tool's image in the middle of a rollout.
    configs = [config for config in module_configs(model) if config is not getattr(model.config, "vision_config", None)]
    # Where sdpa accepts a soft cap it drops it, and then so must we.
    drops_cap = [(config, attention_implementation(config) == "sdpa") for config in configs]
    with overridden("_elbowroom_drops_soft_cap", drops_cap), using_attention(_NAME, configs):
        yield


def module_configs(model: Any) -> list[Any]:
    """Return each transformers config that a model's modules hold, once."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if hasattr(config, "sub_configs")}.values())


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
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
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
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout, sliding_window, s_aux)
    device = "cuda" if query.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    if not query.dtype == key.dtype == value.dtype == dtype:  # Under autocast, norms and rotary embeddings upcast.
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return elbowroom_attention(query, key, value, scoring), None


def suits_triton(device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
    """Tell whether our Triton kernels take heads of these widths. Their matrix products need 16, and sm_80."""
    fits = dtype.itemsize <= 4 and min(widths) >= 16 and max(widths) * dtype.itemsize <= 1024
    return device.type == "cuda" and fits and _has_triton(device)


@cache
def _has_triton(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
