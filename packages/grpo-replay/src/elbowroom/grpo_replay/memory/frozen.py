"""The memory that a model's frozen weights take, read from its meta model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model.architecture import adapter_names, stacked_experts, unwrapped
from ..model.hardware import Hardware
from ..model.loading.quantization import Quantization, quantized_format, quantized_sizes
from ..model.loading.spec import ModelSpec
from ..model.towers import tower_weights


@dataclass(frozen=True)
class FrozenBytes:
    """The sizes of the weights that do not train, in one format. Idle towers leave the device, and do not count.

    Attributes:
        table: The embeddings that are only looked up in.
        largest: The largest module other than the head and those embeddings.
        loading: What is held beside the model while it loads.
        casts: Autocast's copies of the frozen layers' weights, which are saved as activations are.
        lasting_casts: Its copies of the head and of trainable weights, which it keeps for a whole forward pass.
        is_read_in_place: Whether streamed weights come straight from the checkpoint's files.
        link_itemsize: The bytes of one weight as it crosses the link.
        link_share: That, as a share of its bytes on the device.
    """

    total: int
    head: int
    table: int
    largest: int
    loading: int
    casts: int
    lasting_casts: int
    is_fp8: bool
    can_stream: bool
    is_read_in_place: bool = False
    link_itemsize: int = 2
    link_share: float = 1.0


def measure_frozen(
    model: Any,
    source: ModelSpec | nn.Module,
    hardware: Hardware,
    quantization: Quantization,
    has_images: bool,
    with_trainable: bool = False,
) -> FrozenBytes:
    """Measure the frozen weights of `model`, the meta model of `source`, as `quantization` would hold them.

    `with_trainable` counts the trainable weights too, as they are streamed: matrices in the autocast dtype.
    """
    base, held_as, mixed = unwrapped(model), quantized_format(quantization), hardware.mixed_dtype
    head, quantized = base.get_output_embeddings().weight, quantized_sizes(base, quantization)
    # A tied table is also multiplied by, even where `modules_to_save` has given the head a copy.
    tied = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear)} | {id(head)}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)} - tied

    def size(weight: Tensor) -> int:
        if not weight.requires_grad:
            return quantized.get(id(weight), weight.nbytes)
        is_cast = weight.ndim > 1 and weight.dtype == torch.float32 and id(weight) not in tables
        return weight.numel() * ((is_cast and mixed) or weight.dtype).itemsize if with_trainable else 0

    idle = [] if has_images else tower_weights(model)
    towers = {id(weight): weight for weight in idle if held_as == "fp8" or id(weight) not in quantized}
    weights = {id(weight): weight for weight in model.parameters() if id(weight) not in towers}
    in_layers = weights.keys() - tables - {id(head)}
    total = sum(map(size, weights.values()))
    can_stream, loading = (with_trainable or bool(adapter_names(model))) and held_as in (None, "fp8"), 0
    is_read_in_place = isinstance(source, ModelSpec) and source.can_read_in_place() and held_as is None
    if isinstance(source, ModelSpec) and not is_read_in_place:
        loading = sum(map(size, towers.values()))  # They are loaded with the rest, and leave afterwards.
        if hardware.device.type == "cpu":
            can_stream &= held_as == "fp8"
            loading += _held_while_loading(model, source, held_as, quantized)
    given = source.parameters() if isinstance(source, nn.Module) else ()
    if streamed := [weight.nbytes for weight in given if hasattr(weight, "is_streamed")]:
        can_stream, total = False, max(total - sum(streamed), 0) + max(streamed)  # Its own budget applies.

    multiplied = [weights[key] for key in weights.keys() - quantized.keys() - tables if weights[key].ndim > 1]
    multiplied = [weight for weight in multiplied if not (with_trainable and weight.requires_grad)]
    casts = {id(weight): weight.numel() * mixed.itemsize for weight in multiplied if mixed and weight.dtype != mixed}
    saved_casts = sum(casts.pop(key, 0) for key in in_layers if not weights[key].requires_grad)
    itemsize = link_itemsize = 1 if held_as == "fp8" else ((with_trainable and mixed) or model.dtype).itemsize
    if isinstance(source, ModelSpec) and is_read_in_place and not with_trainable:
        link_itemsize = min(link_itemsize, (source.config.dtype or model.dtype).itemsize)
    by_module = [module.parameters(recurse=False) for module in model.modules()]
    return FrozenBytes(
        total=total,
        head=size(head),
        table=sum(size(weights[key]) for key in tables & weights.keys()),
        largest=max(sum(size(weight) for weight in held if id(weight) in in_layers) for held in by_module),
        loading=loading,
        casts=saved_casts,
        lasting_casts=sum(casts.values()),
        is_fp8=held_as == "fp8",
        can_stream=can_stream,
        is_read_in_place=is_read_in_place,
        link_itemsize=link_itemsize,
        link_share=link_itemsize / itemsize,
    )


def _held_while_loading(model: Any, spec: ModelSpec, held_as: str | None, quantized: dict[int, int]) -> int:
    """Return the bytes that a CPU holds beside the weights while it loads them, if they are not read in place."""
    stored, weights = (spec.config.dtype or torch.float32).itemsize, list(model.parameters())
    if held_as == "fp8":  # What stays unquantized is cast last, and the rest is quantized a tensor at a time.
        unquantized = sum(
            weight.numel() for weight in weights if not weight.requires_grad and id(weight) not in quantized
        )
        one_by_one = (weight.numel() * stored + quantized[id(weight)] for weight in weights if id(weight) in quantized)
        return max([unquantized * stored, *one_by_one])
    # transformers maps the whole file while it makes the model, and stacks each layer's experts from copies.
    stacks = [weight.nbytes for experts in stacked_experts(model) for weight in experts.parameters()]
    is_as_stored = bool(held_as) if spec.stored_quantization else not held_as and stored == model.dtype.itemsize
    return 0 if is_as_stored and not stacks else 2 * max(stacks, default=0) + sum(map(Tensor.numel, weights)) * stored
