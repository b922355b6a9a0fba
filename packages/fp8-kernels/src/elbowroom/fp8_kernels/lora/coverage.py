"""What the fused functions can stand in for."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import reference
from ..layers.linear import FP8Linear
from ..layout import WIDE_DTYPES
from ..private_api import clone_module, has_hooks, is_lora_linear, is_lora_variant
from .parameters import active_adapters
from .projection import Projection, Settings, Tensors

_MLP_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class FusedForward:
    """Marks a `forward` of ours on a module. Any other is another tool's, and must be called."""


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module does no more than its class's forward."""
    forward = vars(module).get("forward")
    return not has_hooks(module) and (forward is None or isinstance(forward, FusedForward))


def projection_of(layer: Any) -> Projection | None:
    """The layer as it is right now, or None if it does more than a `Projection`. Its own hooks are not counted."""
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
    """Where it does not, the layer's own forward gives the error."""
    if type(x) not in (Tensor, nn.Parameter):
        return False
    weight = projection.tensors.weight
    return x.dtype in WIDE_DTYPES and x.shape[-1:] == weight.shape[1:] and x.device == weight.device and not x.is_meta


def gated_mlp_form(module: nn.Module) -> tuple[tuple[str, str, str], str] | None:
    """The names of gate, up and down, and the activation, if the module computes `down(act(gate(x)) * up(x))`.

    Names do not tell: some MLPs clamp, scale, normalise or drop out. So its forward is tried on known values.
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
        fits = [a for a in reference.ACTIVATIONS if torch.allclose(hidden, reference.gated(gates, ups, a), 1e-6, 1e-9)]
    except Exception:  # whatever a forward makes of stubs
        return None
    return (names, fits[0]) if fits else None


class _Stub(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()
