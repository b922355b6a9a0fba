"""The memory that a model's frozen weights take, from the tensors of its skeleton."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model.architecture import adapter_names, unwrapped
from ..model.hardware import Hardware
from ..model.loading.quantization import Quantization, quantized_format, quantized_sizes
from ..model.loading.spec import ModelSpec
from ..model.towers import tower_weights
from .trace import stacked_experts


@dataclass(frozen=True)
class Frozen:
    """The bytes of the weights that do not train, in one form. Towers that leave the device are not among them."""

    total: int
    head: int
    table: int  # of the embeddings that are only looked up in
    largest: int  # of any other module
    loading: int  # held beside the model while it loads
    casts: int  # that autocast makes of the frozen layers' weights, and that are saved as activations are
    lasting_casts: int  # of the head, and of trainable weights, which autocast keeps for a whole forward
    is_fp8: bool
    can_stream: bool


def read_frozen(model: Any, source: ModelSpec | nn.Module, hardware: Hardware, quantization: Quantization) -> Frozen:
    """`model` is the skeleton of `source`, and `quantization` is how its weights are to be held."""
    base, narrowing, mixed = unwrapped(model), quantized_format(quantization), hardware.mixed_dtype
    head, quantized = base.get_output_embeddings().weight, quantized_sizes(base, quantization)
    # A table that is tied is multiplied by too, even where `modules_to_save` has given the head a copy.
    tied = {id(each.weight) for each in model.modules() if isinstance(each, nn.Linear)} | {id(head)}
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)} - tied

    def size(weight: Tensor) -> int:
        return 0 if weight.requires_grad else quantized.get(id(weight), weight.nbytes)

    towers = [each for each in tower_weights(model) if narrowing == "fp8" or id(each) not in quantized]
    weights = {id(each): each for each in model.parameters()}
    weights = {key: weights[key] for key in weights.keys() - set(map(id, towers))}
    in_layers = weights.keys() - tables - {id(head)}
    total = sum(map(size, weights.values()))
    can_stream, loading = bool(adapter_names(model)) and narrowing in (None, "fp8"), 0
    if isinstance(source, ModelSpec) and not (source.can_read_in_place() and narrowing is None):
        loading = sum(map(size, towers))  # They are loaded with the rest, and leave afterwards.
        if hardware.device.type == "cpu":
            can_stream &= narrowing == "fp8"
            loading += _held_while_loading(model, source, narrowing, quantized)
    given = source.parameters() if isinstance(source, nn.Module) else ()
    if streamed := [each.nbytes for each in given if hasattr(each, "is_streamed")]:
        can_stream, total = False, max(total - sum(streamed), 0) + max(streamed)  # its own budget holds

    multiplied = [each for key, each in weights.items() if each.ndim > 1 and key not in quantized and key not in tables]
    casts = {id(each): each.numel() * mixed.itemsize for each in multiplied if mixed and each.dtype != mixed}
    saved_casts = sum(casts.pop(key, 0) for key in in_layers if not weights[key].requires_grad)
    modules = [[each for each in own.parameters(recurse=False) if id(each) in in_layers] for own in model.modules()]
    return Frozen(
        total=total,
        head=size(head),
        table=sum(size(weights[key]) for key in tables & weights.keys()),
        largest=max(sum(map(size, own)) for own in modules),
        loading=loading,
        casts=saved_casts,
        lasting_casts=sum(casts.values()),
        is_fp8=narrowing == "fp8",
        can_stream=can_stream,
    )


def _held_while_loading(model: Any, source: ModelSpec, narrowing: str | None, quantized: dict[int, int]) -> int:
    """On a CPU, beside the weights, where they are not read in place."""
    stored, weights = (source.config.dtype or torch.float32).itemsize, list(model.parameters())
    if narrowing == "fp8":  # What stays wide is cast last, and the rest is quantized a tensor at a time.
        wide = sum(each.numel() for each in weights if not each.requires_grad and id(each) not in quantized)
        one_at_a_time = (each.numel() * stored + quantized[id(each)] for each in weights if id(each) in quantized)
        return max([wide * stored, *one_at_a_time])
    # transformers maps the whole file while it makes the model, and stacks each layer's experts from copies.
    stacking = 2 * max((each.nbytes for own in stacked_experts(model) for each in own.parameters()), default=0)
    is_used_as_stored = (
        bool(narrowing) if source.stored_quantization else not narrowing and stored == model.dtype.itemsize
    )
    return stacking + (0 if is_used_as_stored and not stacking else sum(map(Tensor.numel, weights)) * stored)
