"""Fitting the weights' names in a checkpoint of a multimodal model to the model as it is loaded now.

A checkpoint may come from the text-only class, such as Qwen3_5ForCausalLM. It may also list a tower's weights as
trainable. Text gave those no gradient, so they have nothing to restore.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..model.towers import TextOnlyNames, tower_names
from ..model.weights import trainable


def renamed(stored: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    rename = TextOnlyNames(model)
    return {rename(name): tensor for name, tensor in stored.items()}


def without_towers(stored: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    towers, trained = tuple(f"{name}." for name in tower_names(model)), trainable(model)
    return {
        name: tensor
        for name, tensor in stored.items()
        if name in trained or not name.removeprefix("base_model.model.").startswith(towers)
    }
