"""Applying an adapter to a base model's stored tensors."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..errors import InputError
from ..model.forward.linear import plain_adapter
from ..model.loading.adapters import attach_adapter, read_adapter
from ..model.loading.base_edits import init_edits_base
from ..model.loading.spec import ModelSpec
from .base_weights import BaseWeights
from .stored_names import StoredNames

Pieces = Iterator[tuple[str, Tensor]]


class MergedWeights:
    """The tensors of a merged model. peft puts the adapter on a model whose weights take no memory.

    Making it may add tensors to `base`, and replace some.

    Attributes:
        is_untied: Whether the adapter treats tied embeddings differently, so that both have to be stored.
        vocabulary_size: The rows of the embeddings if the adapter has resized them, and otherwise None.
    """

    def __init__(self, spec: ModelSpec, adapter: str, config: Any, base: BaseWeights) -> None:
        _check_can_merge(config)
        self._base, self._names = base, StoredNames(spec.meta_model(), base.layouts)
        self._products = torch.zeros(2)
        model, config = spec.meta_model(), copy.deepcopy(config)
        tensors = read_adapter(model, adapter, {})
        replaced = _take_replacements(model, tensors)
        self.vocabulary_size = _resize(model, replaced)
        ties = _tied_names(model)
        # Whole modules and biases that trained are among the replacements, so peft need not look for them.
        config.bias, config.base_model_name_or_path = "none", None
        copied, config.modules_to_save = config.modules_to_save or (), None
        for name in [name for name in replaced if not any(f".{part}." in f".{name}" for part in copied)]:
            replaced = dict.fromkeys(ties.get(name, ()), replaced[name]) | replaced

        self._weight_names = _empty_weights(model)
        layers = [m for m in attach_adapter(model, adapter, config, tensors).modules() if isinstance(m, BaseTunerLayer)]
        self._layers = {layer: self._adapted_weights(layer) for layer in layers}
        adapted = {name for weights in self._layers.values() for name in weights}
        self.is_untied = any(
            name in adapted or not all(_is_same(replaced.get(name), replaced.get(other)) for other in others)
            for name, others in ties.items()
        )
        self._store_both_sides(ties if self.is_untied else {})
        for name, values in replaced.items():
            if name not in ties or self._names.of(name):
                self._names.required(name)
                for part, piece in self._names.split(name, values).items():
                    base.replace(part, piece)
        for layer, weights in self._layers.items():
            self._check_layer(layer, weights)

    @property
    def lost_share(self) -> float:
        """The share of plain LoRA's change to the weights, along its own direction, that rounding has undone so far."""
        kept, whole = self._products.tolist()
        return float(1 - kept / whole) if whole else 0.0

    def pieces(self) -> Pieces:
        """Yield every tensor under its stored name, whole or in blocks of rows."""
        untouched = dict.fromkeys(self._base.layouts)
        for layer, weights in self._layers.items():
            for name, piece in self._merged(layer, weights):
                if not piece.to(self._base.layouts[name].dtype).isfinite().all():
                    raise InputError(f"With the adapter, {name} has values that are NaN or infinite.")
                untouched.pop(name, None)
                yield name, piece
        yield from ((name, piece) for name in untouched for _, piece in self._base.blocks(name))

    def _adapted_weights(self, layer: Any) -> dict[str, nn.Parameter]:
        """Return the base weights that an adapter's layer may change, by name."""
        inner = layer.get_base_layer()
        names = [layer.parameter_name] if hasattr(layer, "parameter_name") else ["weight", "bias"]
        weights = (weight for name in names if (weight := getattr(inner, name, None)) is not None)
        return {self._weight_names[id(weight)]: weight for weight in weights}

    def _store_both_sides(self, ties: dict[str, list[str]]) -> None:
        for name in (name for name in ties if not self._names.of(name)):
            source = next((found[0] for other in ties[name] if (found := self._names.of(other))), None)
            self._base.duplicate(source or self._names.required(name)[0], self._names.new(name))

    def _check_layer(self, layer: Any, weights: dict[str, nn.Parameter]) -> None:
        for name, weight in weights.items():
            self._names.required(name)
            if self._names.unchanged(name) is None and not _is_additive(layer):
                raise InputError(
                    f"The checkpoint stores {name} in another layout, where only plain LoRA can be merged."
                )
            for part, piece in self._names.split(name, weight.to("meta")).items():
                if (shape := self._base.layouts[part].shape) != piece.shape:
                    raise InputError(
                        f"{part} is {list(shape)} in the base checkpoint, and should be {list(piece.shape)}."
                    )

    @torch.no_grad()
    def _merged(self, layer: Any, weights: dict[str, nn.Parameter]) -> Pieces:
        stored = {name: self._names.unchanged(name) for name in weights}
        adapter = plain_adapter(layer) if type(layer) is lora.Linear and not layer.fan_in_fan_out else None
        if adapter and (part := next(iter(stored.values()))):  # The head can be too large to hold.
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            for rows, block in self._base.blocks(part):
                change = (up[rows] @ down).mul_(layer.scaling[adapter])
                rounded = (block.float() + change).to(self._base.layouts[part].dtype)
                self._products += torch.stack([((rounded.float() - block) * change).sum(), change.square().sum()])
                yield part, rounded
            return
        # peft merges the layer. Merged into zeros, it gives a difference, which can be split as the weight was.
        for name, weight in weights.items():
            weight.data = (
                self._base.read(part).to(torch.float32, copy=True)
                if (part := stored[name])
                else torch.zeros(weight.shape)
            )
        layer.merge()
        for name, weight in weights.items():
            merged, weight.data = weight.data, torch.zeros(()).expand(weight.shape)
            for part, piece in self._names.split(name, merged).items():
                yield part, piece if stored[name] else piece + self._base.read(part)


def _check_can_merge(config: Any) -> None:
    if config.is_prompt_learning or getattr(config, "layer_replication", None):
        raise InputError("This adapter adds tokens or layers to the model, so it cannot be merged into the weights.")
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("An activated LoRA acts only after certain tokens, so it cannot be merged into the weights.")
    if init_edits_base(config) or getattr(config, "init_lora_weights", None) == "loftq":
        raise InputError(
            f"An adapter with `init_lora_weights={config.init_lora_weights!r}` fits only a base that peft has changed. "
            "Load it as a trainer's `model`, and call `save_model`, which writes a plain LoRA."
        )


def _is_additive(layer: Any) -> bool:
    return isinstance(layer, lora.LoraLayer) and not layer.lora_variant


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))


def _take_replacements(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the tensors that take the place of the model's own from an adapter's, and return them."""
    names = {key: key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in tensors}
    known = model.state_dict().keys()
    return {name: tensors.pop(key) for key, name in names.items() if name in known}


def _resize(model: Any, replaced: dict[str, Tensor]) -> int | None:
    """Give the model the vocabulary of the adapter's embeddings, and return its size if that is a change."""
    table = model.get_input_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is table)
    size = len(replaced.get(name, table))
    if is_resized := size != len(table):
        model.resize_token_embeddings(size, mean_resizing=False)
    for name, values in replaced.items():
        if (shape := model.get_parameter_or_buffer(name).shape) != values.shape:
            raise InputError(f"{name} is {list(values.shape)} in the adapter, and {list(shape)} in the base model.")
    return size if is_resized else None


def _tied_names(model: Any) -> dict[str, list[str]]:
    """Map each name of a tied weight to all of its names."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return {name: group for group in names.values() if group[1:] for name in group}


def _empty_weights(model: nn.Module) -> dict[int, str]:
    """Replace each meta weight with an untied CPU one that has a single value, and return the names by `id`."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.zeros(()).expand(weight.shape), False))
    return {id(weight): name for name, weight in model.named_parameters()}
