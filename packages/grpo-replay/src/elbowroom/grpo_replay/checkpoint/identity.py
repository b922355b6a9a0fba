"""What a checkpoint notes of the model that its run began with, to refuse another."""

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

_CHUNK = {"cpu": 2**19, "cuda": 2**22}  # elements. Summing widens each to 8 bytes.
# With another value, the same tensors would be another adapter.
_ADAPTER_OPTIONS = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alpha", "scaling"),
    *("alora_invocation_tokens", "trainable_token_indices", "projection_prng_key", "random_loc_seed"),
)
_ARCHITECTURE = ("hidden_act", "hidden_activation", "rope_theta", "rope_type")


@dataclass(frozen=True)
class ModelIdentity:
    frozen_checksum: int  # of the base weights that do not train
    trainable_checksum: int  # of those that do, before the first step
    adapter: dict[str, Any]
    architecture: dict[str, Any] = field(default_factory=dict)  # These settings change the model, and no weight.

    @classmethod
    def of(cls, model: Any) -> "ModelIdentity":
        """Call it before the model is trained or sharded. It reads each weight that text reaches once."""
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
        for name, value in self.adapter.items():
            if name in stored and (stored[name] or None) != (value or None):
                raise InputError(
                    f"The adapter's `{name}` was {stored[name]} in the run of {folder}, and is {value} now. Give the "
                    "`model` and the adapter options that the run began with."
                )


def base_weights(model: Any) -> dict[str, Tensor]:
    """Without an adapter's and the towers'."""
    adapters, towers = set(adapter_names(model)), set(map(id, tower_weights(model)))
    return {
        name: weight
        for name, weight in model.named_parameters()
        if id(weight) not in towers and adapters.isdisjoint(name.split(".")) and not weight.is_meta
    }


@torch.no_grad()
def checksum(tensors: Iterable[Tensor]) -> int:
    """The sum of every value's bits, as bf16.

    So it is the same on any device, whether weights are held in bf16 or float32, and however a later transformers
    names, splits or stacks them. It tells models apart, and is no defence against one that is made to match.
    """
    totals: dict[torch.device, Tensor] = {}
    for tensor in tensors:
        values = tensor.detach() if tensor.ndim else tensor.detach()[None]
        row = max(math.prod(values.shape[1:]), 1)
        for chunk in values.split(max(_CHUNK.get(values.device.type, _CHUNK["cuda"]) // row, 1)):
            bits = chunk.to(torch.bfloat16).view(torch.int16) if chunk.is_floating_point() else chunk
            totals[bits.device] = bits.sum(dtype=torch.int64) + totals.get(bits.device, 0)
    return sum(map(int, totals.values()))
