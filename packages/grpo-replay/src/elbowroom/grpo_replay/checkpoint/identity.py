"""Identifying the model that a run began with, so that a checkpoint can refuse a different one."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.architecture import adapter_config, adapter_names
from ..model.towers import tower_weights

_CHUNK = {"cpu": 2**19, "cuda": 2**22}  # This many elements are summed at once, at 8 bytes each.
# If one of these changes, the same tensors make a different adapter.
_ADAPTER_OPTIONS = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alpha", "scaling"),
    *("alora_invocation_tokens", "trainable_token_indices", "projection_prng_key", "random_loc_seed"),
)
_ARCHITECTURE = ("hidden_act", "hidden_activation", "rope_theta", "rope_type")


@dataclass(frozen=True)
class ModelIdentity:
    """The checksums and settings that identify a run's starting model.

    Attributes:
        frozen_checksum: The checksum of the frozen base weights.
        trainable_checksum: The checksum of the trainable base weights, before the first step.
        adapter: The adapter's options that give its tensors their meaning.
        architecture: The settings that change the model's output without changing any weight.
    """

    frozen_checksum: int
    trainable_checksum: int
    adapter: dict[str, Any]
    architecture: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any) -> "ModelIdentity":
        """Identify a model before it is trained or sharded. This reads every weight of the text model once."""
        weights, config = base_weights(model).values(), adapter_config(model)
        options = {name: getattr(config, name) for name in _ADAPTER_OPTIONS if hasattr(config, name)}
        settings = vars(model.config.get_text_config())
        settings = settings | (settings.get("rope_parameters") or {})
        return cls(
            checksum(weight for weight in weights if not weight.requires_grad),
            checksum(weight for weight in weights if weight.requires_grad),
            json.loads(json.dumps(options, default=str)),
            {name: value for name in _ARCHITECTURE if isinstance(value := settings.get(name), str | int | float)},
        )

    def check_adapter(self, stored: Mapping[str, Any], folder: Path) -> None:
        """Refuse to resume if the adapter's options differ from the `stored` ones."""
        for name, value in self.adapter.items():
            if name in stored and (stored[name] or None) != (value or None):
                raise InputError(
                    f"The adapter's `{name}` was {stored[name]} in the run of {folder}, and is {value} now. Give the "
                    "`model` and the adapter options that the run began with."
                )


def base_weights(model: Any) -> dict[str, Tensor]:
    """Return a model's weights, without those of adapters and of multimodal towers."""
    adapters, towers = set(adapter_names(model)), set(map(id, tower_weights(model)))
    return {
        name: weight
        for name, weight in model.named_parameters()
        if id(weight) not in towers and adapters.isdisjoint(name.split(".")) and not weight.is_meta
    }


@torch.no_grad()
def checksum(tensors: Iterable[Tensor]) -> int:
    """Return the sum of every value's bits, after casting floats to bf16.

    The sum is the same on any device, in bf16 or float32, and however a later transformers names, splits or stacks
    the weights. It tells models apart, but is no defence against a model that was crafted to match.
    """
    totals: dict[torch.device, Tensor] = {}
    for tensor in tensors:
        values = tensor.detach() if tensor.ndim else tensor.detach()[None]
        row = max(math.prod(values.shape[1:]), 1)
        for chunk in values.split(max(_CHUNK.get(values.device.type, _CHUNK["cuda"]) // row, 1)):
            bits = chunk.to(torch.bfloat16).view(torch.int16) if chunk.is_floating_point() else chunk
            totals[bits.device] = bits.sum(dtype=torch.int64) + totals.get(bits.device, 0)
    return sum(map(int, totals.values()))
