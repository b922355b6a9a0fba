"""What an adapter has changed in its base model. A save must include that, as it is loaded onto the published base."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...errors import InputError
from ..architecture import adapter_config, adapter_names

# These initializations subtract the adapter's initial value from the base weights.
_SUBTRACTING_INITS = ("pissa", "olora", "corda", "lora_ga")
_ATTRIBUTE = "_elbowroom_base_edits"


@dataclass(frozen=True)
class BaseEdits:
    """The changes that an adapter made to the base weights. Clones of the model share this record.

    Attributes:
        subtracted: LoRA's initial factors, on the host, whose product was subtracted from the base.
        replaced: The names of the base weights that came from the adapter's file.
        has_init_in_base: Whether `replaced` names the weights that the initial value was subtracted from.
    """

    subtracted: dict[str, Tensor] = field(default_factory=dict)
    replaced: frozenset[str] = frozenset()
    has_init_in_base: bool = False

    def __deepcopy__(self, memo: Any) -> "BaseEdits":
        return self


def note_base_edits(model: Any, stored: Collection[str] = ()) -> None:
    """Record the edits of a PeftModel that was just made. `stored` names the tensors that it is about to load."""
    subtracted = {}
    if init_edits_base(model.active_peft_config) and model.device.type != "meta":
        factors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        subtracted = {name: factor.to("cpu", copy=True) for name, factor in factors.items() if _factor_of(name)}
    replaced = frozenset(stored) & dict(model.named_parameters(remove_duplicate=False)).keys()
    vars(model)[_ATTRIBUTE] = BaseEdits(subtracted, replaced)


def note_callers_base_edits(model: Any) -> None:
    """Record the edits of an adapter that the caller put on the model.

    Its initial value is gone, so a save takes the edited base weights. That is not needed for an initialization that
    peft computes again, with the same result, as it loads the adapter.
    """
    config = adapter_config(model)
    if _ATTRIBUTE in vars(model) or not init_edits_base(config) or config.init_lora_weights in ("pissa", "olora"):
        return
    layers = (name.partition(".lora_A.")[0] for name, _ in model.named_parameters() if ".lora_A." in name)
    edited = frozenset(f"{layer}.base_layer.weight" for layer in layers)
    if any(model.get_parameter(name).itemsize < 2 for name in edited):
        raise InputError(
            f"`init_lora_weights={config.init_lora_weights!r}` has changed weights that are now quantized, so no "
            "saved adapter would fit the published model. Pass the base model and a `peft_config`."
        )
    vars(model)[_ATTRIBUTE] = BaseEdits(replaced=edited, has_init_in_base=True)


def init_edits_base(peft_config: Any) -> bool:
    """Tell whether the adapter's initialization subtracts its value from the base weights, as PiSSA does."""
    return str(getattr(peft_config, "init_lora_weights", "")).lower().startswith(_SUBTRACTING_INITS)


def edited_base_weights(model: Any) -> list[str]:
    """Return the names of the weights outside the adapter that train, or that a stored adapter has replaced."""
    replaced, adapters = vars(model).get(_ATTRIBUTE, BaseEdits()).replaced, set(adapter_names(model))
    return [
        name
        for name, weight in model.named_parameters()
        if (weight.requires_grad or name in replaced) and adapters.isdisjoint(name.split("."))
    ]


def complete_adapter(folder: Path, model: Any, state: Mapping[str, Tensor] | None) -> None:
    """Add the base's edits to the adapter that peft has written to `folder`. `state` has a sharded model's weights."""
    edits = vars(model).get(_ATTRIBUTE, BaseEdits())
    subtracted, edited = edits.subtracted, edited_base_weights(model)
    if not subtracted and not edited:
        return
    path = folder / "adapter_model.safetensors"
    tensors, weights = load_file(path), state or dict(model.named_parameters())
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    tensors |= {prefix + name: weights[name].detach().to("cpu", copy=True).contiguous() for name in edited}
    # B A - B0 A0 is one product of twice the rank: [B, -B0] [A; A0].
    for name, initial in subtracted.items():
        is_down, initial = _factor_of(name) == "lora_A", initial.to(tensors[name].dtype)
        tensors[name] = torch.cat([tensors[name], initial if is_down else -initial], 0 if is_down else 1)
    save_file(tensors, rewritten := path.with_suffix(".new"), {"format": "pt"})  # The old file is still mapped.
    rewritten.replace(path)
    if subtracted or edits.has_init_in_base:
        _make_plain(folder / "adapter_config.json", rank_factor=2 if subtracted else 1)


def _factor_of(name: str) -> str | None:
    return next((factor for factor in ("lora_A", "lora_B") if name.endswith(f".{factor}.weight")), None)


def _make_plain(path: Path, rank_factor: int) -> None:
    """Rewrite an adapter's config so that its initialization leaves the base alone. The scaling is kept."""
    config = json.loads(path.read_bytes())
    growth = math.sqrt(rank_factor) if config.get("use_rslora") else rank_factor
    config |= {
        "init_lora_weights": True,
        "r": rank_factor * config["r"],
        "lora_alpha": growth * config["lora_alpha"],
        "rank_pattern": {name: rank_factor * rank for name, rank in config["rank_pattern"].items()},
        "alpha_pattern": {name: growth * alpha for name, alpha in config["alpha_pattern"].items()},
    }
    config |= {name: None for name in ("corda_config", "lora_ga_config") if name in config}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
