"""`create_reference_model`."""

import copy
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .backbone import frozen_base
from .layers import parameters_below

_Model = TypeVar("_Model", bound=nn.Module)


def create_reference_model(model: _Model, num_shared_layers: int | None = None, pattern: str | None = None) -> _Model:
    """A frozen copy in eval mode, which shares the memory of what the policy does not train.

    That is the frozen base under peft, and the first `num_shared_layers` layers with what feeds them, which it freezes
    in the policy. `pattern`, such as "model.layers.{layer}", names the layers where they are not found.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel) or any(map(_is_sharded, model.parameters())):
        raise ValueError("The model is wrapped or sharded over ranks. Make the reference model before that.")
    if pattern is not None and num_shared_layers is None:
        raise ValueError("A `pattern` names the layers to share, so it needs `num_shared_layers`.")
    below, above = ([], []) if num_shared_layers is None else parameters_below(model, num_shared_layers, pattern)
    if tied := {id(each) for each in below if each.requires_grad} & set(map(id, above)):
        name = [name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in tied][-1]
        message = f"{name} is tied to the shared embeddings, so the policy's output head is frozen as well."
        warnings.warn(message, stacklevel=2)

    # A copy takes what its memo holds as copied already, so the shared bytes are never allocated.
    memo: dict[int, Any] = {id(each): _twin(each) for each in [*below, *frozen_base(model).values()]}
    with torch.inference_mode(False):
        reference = copy.deepcopy(model, memo)
    for parameter in below:
        parameter.requires_grad_(False).grad = None  # an optimiser would still step with an old gradient
    for module in (*model.modules(), *reference.modules()) if memo else ():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack a shared weight, with no backward
            vars(module).update(support_avx512bf16_for_cpu=False)
    for module in reference.modules():
        if vars(module).get("_require_grads_hook") or vars(module).get("_require_grads_hooks"):
            module.disable_input_require_grads()  # type: ignore[operator]
    return reference.requires_grad_(False).eval()


def _twin(parameter: Tensor) -> Tensor:
    """A subclass, such as a quantized weight, is more than its memory, so both models get the very object."""
    return nn.Parameter(parameter.detach(), requires_grad=False) if type(parameter) is nn.Parameter else parameter


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh") or hasattr(parameter, "_is_flat_param")
