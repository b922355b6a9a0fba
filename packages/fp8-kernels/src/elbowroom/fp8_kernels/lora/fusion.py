"""Installing the fused LoRA functions on a model, and removing them."""

import threading
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..private_api import is_lora_linear, tensor_version
from .coverage import FusedForward, accepts, gated_mlp_form, is_plain, projection_of
from .functions import gated_mlp, project
from .projection import Projection

_QKV = ("q_proj", "k_proj", "v_proj")


class LoraFusion:
    """The handle that `fuse_lora` returns. As a context manager, it calls `remove()` on exit.

    Attributes:
        linears: The names of the fused LoRA linear layers.
        attentions: The names of the attention modules whose Q, K and V projections are fused.
        mlps: The names of the fused MLPs.
    """

    def __init__(self) -> None:
        self.linears: list[str] = []
        self.attentions: list[str] = []
        self.mlps: list[str] = []
        self._forwards: list[_Linear | _MLP] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def remove(self) -> None:
        """Restore the model's original forwards and remove the hooks. Calling this again does nothing."""
        for forward in self._forwards:
            if vars(forward.module).get("forward") is forward:
                del vars(forward.module)["forward"]
        for hook in self._hooks:
            hook.remove()
        self._forwards, self._hooks = [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"LoraFusion({len(self.linears)} linears, {len(self.attentions)} attentions, {len(self.mlps)} MLPs)"

    def _install(self, forward: "_Linear | _MLP") -> None:
        vars(forward.module)["forward"] = forward
        self._forwards.append(forward)


def fuse_lora(model: nn.Module) -> LoraFusion:
    """Fuse the forward and backward of a peft model's LoRA layers, QKV projections, and SwiGLU and GeGLU MLPs.

    Fusion saves fewer activations for backward. Base weights may be FP8 or unquantized. Each call checks the layer's
    current state, and falls back to peft's forward for anything unsupported, such as DoRA or several active adapters.

    Args:
        model: A model with peft LoRA layers. It is changed in place.

    Returns:
        A handle that lists what was fused. Call its `remove()`, or use it in a `with` block, to undo the fusion.

    Raises:
        ValueError: If the model has no LoRA linear layer, or is already fused.
    """
    modules = dict(model.named_modules())
    if any(isinstance(vars(module).get("forward"), FusedForward) for module in modules.values()):
        raise ValueError("The model is fused already. First call `remove()` on the result of `fuse_lora`.")
    if not any(map(is_lora_linear, modules.values())):
        raise ValueError("The model has no LoRA linear layer. Call `fuse_lora` after `peft.get_peft_model`.")

    fusion = LoraFusion()
    groups: dict[nn.Module, _SharedInput] = {}
    for name, module in modules.items():  # Parents come before their children.
        if "forward" in vars(module):
            continue
        if is_lora_linear(module):
            fusion._install(_Linear(module, groups.get(module)))
            fusion.linears.append(name)
        elif any(map(is_lora_linear, module.children())) and (form := gated_mlp_form(module)):
            fusion._install(_MLP(module, *form))
            fusion.mlps.append(name)
        elif len(layers := _adapted_qkv(module)) > 1:
            group = _SharedInput(layers)
            groups |= dict.fromkeys(layers, group)
            fusion._hooks.append(module.register_forward_pre_hook(group.open))
            fusion._hooks.append(module.register_forward_hook(group.close, always_call=True))
            fusion.attentions.append(name)
    return fusion


def _adapted_qkv(module: nn.Module) -> list[nn.Module]:
    """Return a self-attention module's Q, K and V projections that have LoRA."""
    if getattr(module, "is_cross_attention", False):
        return []
    children = dict(module.named_children())
    return [children[name] for name in _QKV if name in children and is_lora_linear(children[name])]


def _projections(layers: Sequence[nn.Module]) -> list[Projection]:
    """Describe layers whose calls will be bypassed. Return an empty list unless all of them can be fused."""
    projections = [projection for layer in layers if is_plain(layer) and (projection := projection_of(layer))]
    return projections if len(projections) == len(layers) else []


class _SharedInput:
    """Fuses Q, K and V within one forward of an attention module: the first layer called computes them all."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        # Each thread stores the input, its version and the unused outputs. The entry is None until a layer is called.
        self._calls: dict[int, tuple[Tensor, int, dict[nn.Module, Tensor]] | None] = {}

    def open(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._calls[threading.get_ident()] = None

    def close(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._calls.pop(threading.get_ident(), None)

    def output_of(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """Return the layer's fused output for `x`, or None if the layer has to compute it separately."""
        thread = threading.get_ident()
        if thread not in self._calls:
            return None
        if (call := self._calls[thread]) is None:
            projections = _projections(self._layers)
            can_fuse = projections and all(accepts(projection, x) for projection in projections)
            outputs = dict(zip(self._layers, project(x, projections), strict=True)) if can_fuse else {}
            call = self._calls[thread] = x, tensor_version(x), outputs
        first_input, version, outputs = call
        return outputs.pop(layer, None) if first_input is x and version == tensor_version(x) else None


class _Linear(FusedForward):
    """The replacement `forward` of a LoRA linear layer."""

    def __init__(self, module: nn.Module, group: _SharedInput | None) -> None:
        self.module, self._group = module, group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_simple_call(args, kwargs):
            if self._group is not None and (out := self._group.output_of(self.module, args[0])) is not None:
                return out
            if (projection := projection_of(self.module)) and accepts(projection, args[0]):
                return project(args[0], [projection])[0]
        return type(self.module).forward(self.module, *args, **kwargs)


class _MLP(FusedForward):
    """The replacement `forward` of a gated MLP."""

    def __init__(self, module: nn.Module, names: tuple[str, str, str], activation: str) -> None:
        self.module, self._names, self._activation = module, names, activation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_simple_call(args, kwargs) and all(map(is_plain, self.module.children())):
            projections = _projections([getattr(self.module, name) for name in self._names])
            if projections and accepts(projections[0], args[0]):
                return gated_mlp(args[0], projections, self._activation)
        return type(self.module).forward(self.module, *args, **kwargs)


def _is_simple_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call has one tensor argument and is outside `torch.compile`, which fuses by itself."""
    return not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
