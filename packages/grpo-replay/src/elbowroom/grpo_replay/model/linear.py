"""Faster forwards for a model's linear and LoRA layers. The arithmetic is theirs, in another order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .overrides import overridden

# oneDNN repacks its right operand at every call. Up to this many rows it pays to make that the input, not the
# weight: SmolLM2-135M's layers on two Zen 4 cores took 42 ms at 16 rows, against 56 ms, and 67 ms in MKL.
_FEW_ROWS = 64
# Below this many weights, oneDNN's set-up for each call costs more than it saves.
_SMALLEST_ONEDNN_WEIGHT = 2**16


def fast_linear_layers(model: nn.Module) -> AbstractContextManager[None]:
    return overridden("forward", _fast_forwards(model))


def _fast_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    for layer in model.modules():
        if "forward" in vars(layer):
            continue  # another tool has taken it over
        if type(layer) is nn.Linear and _suits_onednn(layer.weight):
            yield layer, partial(_onednn_forward, layer)
        elif type(layer) is lora.Linear and (adapter := _plain_adapter(layer)):
            parts = layer.lora_A[adapter], layer.lora_B[adapter], layer.lora_dropout[adapter]
            yield layer, partial(_lora_forward, layer, *parts, layer.scaling[adapter])


@cache
def _has_onednn() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _suits_onednn(weight: Tensor) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST_ONEDNN_WEIGHT
        and weight.is_contiguous()
        and _has_onednn()
    )


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. The result is no view, so that callers may edit it in place."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    product: Tensor
    if rows.shape[:-1].numel() <= _FEW_ROWS and weight.is_contiguous():
        flat = rows.reshape(-1, rows.shape[-1]).contiguous()
        transposed = linear(weight, flat, None, "none", [], "")
        product = transposed.t().view(*rows.shape[:-1], -1).clone(memory_format=torch.contiguous_format)
    else:
        product = linear(rows.contiguous(), weight, None, "none", [], "")
    return product


class _OnednnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return (
            _product(grad, weight.t()) if for_rows else None,
            grad.flatten(0, -2).t() @ rows.flatten(0, -2) if for_weight else None,
        )


def _onednn_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if input.dtype != torch.float32 or input.dim() < 2 or not input.numel() or torch.is_autocast_enabled("cpu"):
        return F.linear(input, layer.weight, layer.bias)
    multiply = _OnednnProduct.apply if torch.is_grad_enabled() else _product
    output: Tensor = multiply(input, layer.weight)
    return output if layer.bias is None else output + layer.bias


def _plain_adapter(layer: lora.Linear) -> str | None:
    """The layer's one active adapter, if it adds `B @ A` and nothing else, and nobody hooks its parts."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None
    for part in (layer.lora_A[names[0]], layer.lora_B[names[0]]):
        hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        if hooked or type(part) is not nn.Linear or part.bias is not None:
            return None
    return str(names[0])


def _lora_forward(
    layer: Any, down: Any, up: Any, dropout: nn.Module, scaling: float, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """peft's forward, with the product, the scaling and the sum as one operation."""
    down_weight = down.weight
    dtypes_fit = x.dtype == down_weight.dtype or torch.is_autocast_enabled(x.device.type)
    if args or kwargs or layer.disable_adapters or layer.merged or not dtypes_fit:
        return lora.Linear.forward(layer, x, *args, **kwargs)
    base = layer.base_layer(x)
    rows = (dropout(x) if dropout.training else x).reshape(-1, x.shape[-1])
    flat = torch.addmm(base.reshape(len(rows), -1), F.linear(rows, down_weight), up.weight.t(), alpha=scaling)
    return flat.view(base.shape)
