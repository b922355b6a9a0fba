"""Create the frozen reference model for a KL penalty, sharing memory with the policy where that is safe."""

import copy
import re
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .backbone import decoder_of, frozen_base
from .private_api import disable_bitsandbytes_repacking, has_input_grad_hooks, is_sharded

_Model = TypeVar("_Model", bound=nn.Module)

# Modules are not registered in their order of use: OPT's last norm comes before the stack, and BART's first after it.
_FEEDS_THE_STACK = re.compile(r"emb(?!ed_out|edding_norm)|project_in")
_FOLLOWS_THE_STACK = re.compile(r"final|_out|_f$|^norm$|head")


def create_reference_model(model: _Model, num_shared_layers: int | None = None, pattern: str | None = None) -> _Model:
    """Create a frozen copy of a policy, which shares the memory of the weights that the policy does not train.

    Under peft, the frozen base model is always shared. Call this after moving the model to its device, and before
    wrapping it in DDP or sharding it.

    Args:
        model: The policy: a value-head model, a transformers model or a peft model.
        num_shared_layers: How many of the first layers to share, along with the embeddings and all else before them.
            These are frozen in `model` too. For an encoder-decoder model, the decoder's layers are counted.
        pattern: The name of the layers, such as "model.layers.{layer}". It is needed only if they are not found.

    Returns:
        A model of the same class, in eval mode, with no trainable parameters.

    Raises:
        ValueError: If `model` is wrapped in DDP or sharded, the layers are not found, `num_shared_layers` is out of
            range, or `pattern` is passed without it.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel) or any(map(is_sharded, model.parameters())):
        raise ValueError("The model is wrapped or sharded over ranks. Create the reference model before that.")
    if pattern is not None and num_shared_layers is None:
        raise ValueError("A `pattern` names the layers to share, so it needs `num_shared_layers`.")
    below, above = ([], []) if num_shared_layers is None else _split_parameters(model, num_shared_layers, pattern)
    if tied := {id(weight) for weight in below if weight.requires_grad} & set(map(id, above)):
        name = [name for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in tied][-1]
        message = f"{name} is tied to the shared embeddings, so the policy's output head is frozen as well."
        warnings.warn(message, stacklevel=2)

    # `deepcopy` treats the objects in its memo as copied already, so the shared weights are never allocated again.
    memo: dict[int, Any] = {id(weight): _frozen_alias(weight) for weight in [*below, *frozen_base(model).values()]}
    with torch.inference_mode(False):
        reference = copy.deepcopy(model, memo)
    for parameter in below:
        parameter.requires_grad_(False).grad = None  # An optimizer would still step with an old gradient.
    for module in [*model.modules(), *reference.modules()] if memo else ():
        disable_bitsandbytes_repacking(module)
    for module in filter(has_input_grad_hooks, reference.modules()):
        module.disable_input_require_grads()  # type: ignore[operator]
    return reference.requires_grad_(False).eval()


def _frozen_alias(parameter: Tensor) -> Tensor:
    """Return a frozen parameter that shares the memory of `parameter`.

    A subclass, such as a quantized weight, has state besides its memory, so both models get the same object.
    """
    return nn.Parameter(parameter.detach(), requires_grad=False) if type(parameter) is nn.Parameter else parameter


def _split_parameters(model: nn.Module, count: int, pattern: str | None) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parameters of the first `count` layers and of everything before them, and then all the others.

    A tied parameter can be in both lists. `pattern` names the layers, such as "model.layers.{layer}".
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    stack = _find_stack(modules) if pattern is None else _match_stack(modules, pattern)
    layers = [name for name, _ in modules[stack].named_children()]
    if isinstance(count, bool) or not isinstance(count, int) or not 0 <= count <= len(layers):
        raise ValueError(f"`num_shared_layers` must be from 0 to the {len(layers)} layers of {stack}, not {count!r}.")
    inside, parent = (f"{path}." if path else "" for path in (stack, stack.rpartition(".")[0]))
    below: list[Tensor] = []
    above: list[Tensor] = []
    is_past_stack = False
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.startswith(inside):
            is_past_stack, is_below = True, name.removeprefix(inside).partition(".")[0] in layers[:count]
        elif name.startswith(parent):
            sibling = name.removeprefix(parent).partition(".")[0]
            feeds = isinstance(modules.get(parent + sibling), nn.Embedding) or _FEEDS_THE_STACK.search(sibling)
            is_below = bool(feeds) or not (is_past_stack or _FOLLOWS_THE_STACK.search(sibling))
        else:
            is_below = not is_past_stack and "head" not in name
        (below if is_below else above).append(parameter)
    return below, above


def _find_stack(modules: dict[str, Any]) -> str:
    """Return the name of the decoder's layer stack, which is its module list with the most parameters."""
    outermost = next((module for module in modules.values() if hasattr(type(module), "get_decoder")), None)
    inside = set((modules[""] if outermost is None else decoder_of(outermost)).modules())
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in modules.items()
        if isinstance(module, nn.ModuleList | nn.Sequential) and module in inside
    }
    if not sizes:
        raise ValueError('The model\'s layers were not found. Pass a `pattern`, such as "model.layers.{layer}".')
    return max(sizes, key=sizes.__getitem__)


def _match_stack(modules: dict[str, Any], pattern: str) -> str:
    """Return the name of the layer stack that a pattern such as "model.layers.{layer}" refers to."""
    start, marker, _ = pattern.partition("{layer}")
    first = f".{start.lstrip('.')}0"
    for name in modules:
        if marker and start.endswith(".") and f".{name}".endswith(first):
            return name.removesuffix(".0")
    found = sorted({name[:-1] + "{layer}" for name in modules if name.endswith(".0")}, key=len)[:3]
    raise ValueError(f"The pattern {pattern!r} matches no layers. The model has {', '.join(found) or 'none'}.")
