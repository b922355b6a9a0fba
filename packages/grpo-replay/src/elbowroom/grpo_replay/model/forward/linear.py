"""Faster forwards for a model's linear and LoRA layers. The arithmetic is theirs, in another order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from ..overrides import overridden
from ..private_api import has_hooks
from . import onednn


def fast_linear_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Use the fast forwards inside a `with` block. Layers keep the weights and adapters that they had on entry."""
    return overridden("forward", _fast_forwards(model))


def _fast_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    """Yield each layer that has a faster forward, with that forward."""
    # Parents come before their children, so a LoRA layer sees its base as the user left it.
    for layer in model.modules():
        if "forward" in vars(layer):
            continue  # Another tool has replaced its forward.
        if type(layer) is nn.Linear and onednn.suits(layer.weight):
            yield layer, LinearForward(layer)
        elif type(layer) is lora.Linear and (adapter := plain_adapter(layer)):
            yield layer, LoraForward(layer, adapter)


def is_bare_linear(layer: nn.Module) -> bool:
    """Tell whether reading the layer's weights does all that calling it would."""
    return type(layer) is nn.Linear and "forward" not in vars(layer) and not has_hooks(layer)


def plain_adapter(layer: lora.Linear) -> str | None:
    """Return the name of the layer's one active adapter if it adds `B @ A` and nothing else, or None."""
    names: list[str] = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in layer.lora_variant or layer.disable_adapters or layer.merged:
        return None
    parts = layer.lora_A[names[0]], layer.lora_B[names[0]]
    return names[0] if all(is_bare_linear(part) and part.bias is None for part in parts) else None


class LinearForward:
    """The forward of an `nn.Linear`, through oneDNN where that is faster."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._uses_onednn = onednn.suits(layer.weight)

    def __call__(self, input: Tensor) -> Tensor:
        output = self.of_rows(input.reshape(-1, input.shape[-1])).contiguous()
        return output.view(*input.shape[:-1], output.shape[1])

    def of_rows(self, rows: Tensor) -> Tensor:
        """Apply the layer to [rows, width]. The result is a new tensor, which the caller may edit."""
        weight, bias = self._layer.weight, self._layer.bias
        if not self._uses_onednn or rows.dtype != weight.dtype or not len(rows) or torch.is_autocast_enabled("cpu"):
            return F.linear(rows, weight, bias)
        output = onednn.product(rows, weight)
        return output if bias is None else output.add_(bias)


class LoraForward:
    """peft's LoRA forward, with the second product, the scaling and the sum as one operation."""

    def __init__(self, layer: Any, adapter: str) -> None:
        self._layer, self.adapter = layer, adapter
        self._bare_base = LinearForward(layer.base_layer) if is_bare_linear(layer.base_layer) else None
        self._down, self._up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        self._dropout = layer.lora_dropout[adapter]
        self._scaling = layer.scaling[adapter]

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        mixed = torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
        if args or kwargs or not (mixed or x.dtype == self._down.dtype):
            return lora.Linear.forward(self._layer, x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        base = self._bare_base.of_rows(rows) if self._bare_base else self._layer.base_layer(x).reshape(len(rows), -1)
        low_rank = F.linear(self._dropout(rows) if self._dropout.training else rows, self._down)
        # Add in place if the base's output is ours: each freed output leaves a hole among the saved activations.
        in_place = self._bare_base and not mixed and base.is_contiguous()
        add = Tensor.addmm_ if in_place else torch.addmm
        output = add(base, low_rank, self._up.t(), alpha=self._scaling)
        return output.view(*x.shape[:-1], output.shape[1])
