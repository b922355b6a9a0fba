"""Which attention kernel an H100 would run, by the rules in ATen/native/transformers/cuda/sdp_utils.cpp.

The CPU's fused kernel stands in for all three fused ones, as it saves the same tensors for backward.
"""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as switches

from .native import SETTINGS, native

aten = torch.ops.aten
_LOWER_RIGHT = 2  # The memory-efficient kernel's `custom_mask_type`.

_library = torch.library.Library("aten", "IMPL")
_cudnn_plans: set[Any] = set()


def install() -> None:
    torch._C._can_use_cudnn_attention = _can_use_cudnn
    torch._C._can_use_flash_attention = _can_use_flash
    torch._C._can_use_mem_efficient_attention = _can_use_efficient
    torch._C._is_flash_attention_available = lambda: True
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
        _library.impl("_scaled_dot_product_flash_attention", _flash, key)
        _library.impl("_efficient_attention_forward", _efficient, key)


def _is_dense(call: Any, reads_grouped_heads: bool) -> bool:
    tensors = call.query, call.key, call.value
    has_equal_heads = len({tensor.shape[-3] for tensor in tensors if tensor.dim() == 4}) == 1
    is_usual = all(tensor.is_cuda and tensor.dim() == 4 and tensor.stride(-1) == 1 for tensor in tensors)
    return is_usual and (has_equal_heads or (reads_grouped_heads and call.enable_gqa))


def _can_use_cudnn(call: Any, _debug: bool = False) -> bool:
    widths = call.query.shape[-1], call.value.shape[-1]
    fits = all(width <= 256 and width % 8 == 0 for width in widths) and call.key.shape[-2] > 1
    return switches.cudnn_sdp_enabled() and _is_dense(call, True) and call.query.itemsize == 2 and fits


def _can_use_flash(call: Any, _debug: bool = False) -> bool:
    fits = call.query.shape[-1] == call.value.shape[-1] <= 256 and call.query.itemsize == 2
    has_usual_mask = call.attn_mask is None and not (call.is_causal and call.query.shape[-2] != call.key.shape[-2])
    return switches.flash_sdp_enabled() and _is_dense(call, True) and fits and has_usual_mask


def _can_use_efficient(call: Any, _debug: bool = False) -> bool:
    is_aligned = all(tensor.shape[-1] * tensor.itemsize % 16 == 0 for tensor in (call.query, call.value))
    return switches.mem_efficient_sdp_enabled() and _is_dense(call, False) and is_aligned and call.query.itemsize <= 4


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if len({tensor.device for tensor in (query, key, value, attn_mask) if tensor is not None}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device (in scaled_dot_product_attention)")
    call = switches.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    usable = {
        "cudnn": _can_use_cudnn(call),
        "flash": _can_use_flash(call),
        "efficient": _can_use_efficient(call),
        "math": switches.math_sdp_enabled(),
    }
    if (kernel := next(filter(usable.get, usable), None)) is None:
        raise RuntimeError("No available kernel. Aborting execution.")
    native.count_event(f"attention:{kernel}")
    if kernel == "cudnn":
        _build_plans(call)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    if kernel == "math":
        return _unfused(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return _fused(query, key, value, attn_mask, dropout_p, is_causal, scale)


def _build_plans(call: Any) -> None:
    """ATen/native/cudnn/MHA.cpp keeps a plan for each thread, shape and stride."""
    tensors = [tensor for tensor in (call.query, call.key, call.value, call.attn_mask) if tensor is not None]
    form = threading.get_ident(), call.is_causal, *((tensor.shape, tensor.stride()) for tensor in tensors)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    for kind in ("forward", "backward") if trains else ("inference",):
        if (kind, form) not in _cudnn_plans:
            _cudnn_plans.add((kind, form))
            native.count_event(f"plan:{kind}")


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """torch calls this for `causal_lower_right`, which is what `is_causal` means here. It reads the output alone."""
    native.count_event("attention:flash")
    output = _fused(query, key, value, _lower_right(query, key) if is_causal else None, dropout_p, False, scale)
    return output, None, None, None, query.shape[2], key.shape[2], None, None, None


def _efficient(query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None, **_: Any) -> Any:
    """The same, for tensors of [rows, tokens, heads, width]."""
    *unused, dropout_p, mask_type = rest[:7]
    if any(each is not None for each in unused) or mask_type != _LOWER_RIGHT:
        raise NotImplementedError("`_efficient_attention_forward` is simulated only as `causal_lower_right` calls it.")
    native.count_event("attention:efficient")
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = _fused(query, key, value, _lower_right(query, key), dropout_p, False, scale)
    return output.transpose(1, 2), None, None, None, query.shape[2], key.shape[2]


def _lower_right(query: Tensor, key: Tensor) -> Tensor | None:
    """A card's kernel needs no mask, so this one stays on the host and out of the device's books."""
    if SETTINGS.shapes_only:
        return None
    queries, keys = query.shape[2], key.shape[2]
    return torch.full((queries, keys), -torch.inf, dtype=query.dtype, device="cpu").triu_(keys - queries + 1)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    # The CPU's kernel has no dropout, and no gradient for a mask. Those calls hold their scores here, unlike a card's.
    if (dropout and not SETTINGS.shapes_only) or (mask is not None and mask.requires_grad):
        mask = None if mask is None else mask.to(query.device)
        return _unfused(query, key, value, mask, dropout, is_causal, scale, query.shape[1] != key.shape[1])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if (wanted := value.shape[-1]) != query.shape[-1]:
        width = max(wanted, query.shape[-1])
        query, key, value = (F.pad(tensor, (0, width - tensor.shape[-1])) for tensor in (query, key, value))
        return _fused(query, key, value, mask, dropout, is_causal, scale)[..., :wanted]
    if mask is not None and mask.dim() != 4:
        mask = mask[(None,) * (4 - mask.dim())]
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _unfused(*arguments: Any) -> Tensor:
    *leading, scale, enable_gqa = arguments
    return aten._scaled_dot_product_attention_math(*leading, scale=scale, enable_gqa=enable_gqa)[0]
