"""Keeping scaled dot-product attention (SDPA) on kernels that hold neither the scores nor a mask."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches
from transformers import AttentionInterface

from ..overrides import overridden

_lock = threading.Lock()
_users = 0
_restore = ExitStack()


def expand_grouped_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the keys and values for each query head, if no fused kernel reads grouped heads.

    On a GPU only flash attention does, and it takes neither float32 nor heads wider than 256.
    """
    repeats = query.shape[1] // key.shape[1]
    if repeats == 1 or not query.is_cuda:
        return key, value
    if switches.can_use_flash_attention(switches.SDPAParams(query, key, value, None, 0.0, False, True)):
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


@contextmanager
def gpu_attention_for_any_length() -> Iterator[None]:
    """Set SDPA on a GPU up for inputs that are long, and whose lengths keep changing.

    cuDNN is left out, as it builds a plan for each new length. transformers' SDPA gets arguments that a fused
    kernel takes. Both settings belong to the process, so the last thread to leave puts them back.
    """
    global _users
    with _lock:
        if not _users:
            stock = AttentionInterface()["sdpa"]
            _restore.callback(AttentionInterface.register, "sdpa", stock)
            AttentionInterface.register("sdpa", partial(_fusable_sdpa, stock))
            if switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled():  # If not, the user chose cuDNN.
                _restore.callback(switches.enable_cudnn_sdp, switches.cudnn_sdp_enabled())
                switches.enable_cudnn_sdp(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _fusable_sdpa(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *others: Any,
    **options: Any,
) -> Any:
    """Call transformers' SDPA function, `stock`, with a mask and heads that a fused kernel takes."""
    if attention_mask is not None and attention_mask.dim() == 4 and not attention_mask.stride(0):
        attention_mask = attention_mask[:1]  # A window's mask is the same for all rows, and SDPA would copy it.
    if attention_mask is None and query.is_cuda and query.shape[2] > 1:
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
        key, value = expand_grouped_heads(query, key, value)
    with overridden("num_key_value_groups", [(module, query.shape[1] // key.shape[1])]):
        return stock(module, query, key, value, attention_mask, *others, **options)
