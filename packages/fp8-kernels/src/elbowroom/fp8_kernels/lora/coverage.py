"""Deciding which layers and MLPs the fused functions can replace without changing the result."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import reference
from ..layers.linear import FP8Linear
from ..layout import COMPUTE_DTYPES
from ..private_api import clone_module, has_hooks, is_lora_linear, is_lora_variant
from .parameters import active_adapters
from .projection import Projection, Settings, Tensors

_MLP_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class FusedForward:
    """The base class of the `forward` overrides that `fuse_lora` installs. Other overrides prevent fusion."""


def is_plain(module: nn.Module) -> bool:
    """Return whether calling the module only runs its class's forward, with no hook or foreign override."""
    forward = vars(module).get("forward")
    return not has_hooks(module) and (forward is None or isinstance(forward, FusedForward))


def projection_of(layer: Any) -> Projection | None:
    """Describe the layer's current state as a `Projection`, or return None if it does more than one can.

    Hooks on the layer itself are not checked.
    """
    if not is_lora_linear(layer):
        return _frozen_projection(layer)
    base = _frozen_projection(layer.base_layer) if is_plain(layer.base_layer) else None
    names = active_adapters(layer)
    if base is None or layer.merged or len(names) > 1:
        return None
    if not names:
        return base
    name = names[0]
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    types_fit = type(down) is type(up) is nn.Linear and type(dropout) in (nn.Dropout, nn.Identity)
    if is_lora_variant(layer, name) or not types_fit or not all(map(is_plain, (down, up, dropout))):
        return None
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    if rate == 1 or down.bias is not None or not type(down.weight) is type(up.weight) is nn.Parameter:
        return None
    return Projection(
        base.tensors._replace(down=down.weight, up=up.weight, up_bias=up.bias),
        base.settings._replace(scaling=layer.scaling[name], dropout=rate),
    )


def _frozen_projection(layer: Any) -> Projection | None:
    """Describe a frozen `nn.Linear` or `FP8Linear` as a `Projection`. Return None for any other layer."""
    if (
        type(layer) not in (FP8Linear, nn.Linear)
        or not (type(layer.weight) is nn.Parameter or getattr(layer.weight, "is_streamed", False))
        or layer.weight.requires_grad
    ):
        return None
    if isinstance(layer, FP8Linear):
        codes, grid, block = layer.quantized("weight")
        return Projection(Tensors(codes, grid, layer.bias), Settings(block, layer.quantize_input))
    return Projection(Tensors(layer.weight, None, layer.bias), Settings(None))


def accepts(projection: Projection, x: Tensor) -> bool:
    """Return whether the fused path supports `x`. If not, the layer's forward runs and reports any error."""
    if type(x) not in (Tensor, nn.Parameter) or x.is_meta:
        return False
    weight = projection.tensors.weight
    return x.dtype in COMPUTE_DTYPES and x.shape[-1:] == weight.shape[1:] and x.device == weight.device


def gated_mlp_form(module: nn.Module) -> tuple[tuple[str, str, str], str] | None:
    """Return the names of (gate, up, down) and the activation, if the module is `down(act(gate(x)) * up(x))`.

    Names alone are not enough, because some MLPs also clamp, scale, normalize or apply dropout. So this probes the
    module's forward with known values, and returns None unless they match.
    """
    children = dict(module.named_children())
    names = next((names for names in _MLP_NAMES if all(name in children for name in names)), None)
    owners = {path.split(".")[0] for path, _ in module.named_parameters(remove_duplicate=False)}
    if names is None or not owners.issubset(names):
        return None
    spread = torch.logspace(-2, 4, 64, dtype=torch.float64, device="cpu")
    gates = torch.stack([spread, -spread])[None]
    x, ups, out = gates + 0.25, gates.flip(1) * 0.75, gates - 0.5
    stubs = _Stub(gates), _Stub(ups), _Stub(out)

    probe = clone_module(module, dict(zip(names, stubs, strict=True)), training=True)
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            result = type(module).forward(probe, x.clone())
        (gate_input,), (up_input,), (hidden,) = (stub.inputs for stub in stubs)
        if not (torch.equal(gate_input, x) and torch.equal(up_input, x) and torch.equal(result, out)):
            return None
        if any(isinstance(part, nn.Dropout) and part.p for part in probe.modules()):
            return None
        for activation in reference.ACTIVATIONS:
            if torch.allclose(hidden, reference.gated(gates, ups, activation), 1e-6, 1e-9):
                return names, activation
    except Exception:  # An unknown forward can fail on the stubs in any way.
        return None
    return None


class _Stub(nn.Module):
    """A stand-in for a layer that records its inputs and returns a fixed output."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()
