"""Multimodal models: the parts that text does not reach, and the names that the language model has alone."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .architecture import unwrapped


def tower_names(model: Any) -> list[str]:
    """Return the modules beside the language model and its head: vision and audio towers, and their projectors.

    The names are those in the transformers model, without peft's prefix.
    """
    base = unwrapped(model)
    if base.config.get_text_config() is base.config:
        return []
    used = _decoder_name(base), _name_of(base, base.get_output_embeddings())
    above = {name.rsplit(".", count)[0] for name in used for count in range(1, name.count(".") + 1)} | {""}
    return [
        name
        for name, module in base.named_modules()
        if name.rpartition(".")[0] in above
        and name not in (*above, *used)
        and not f"{name}.".startswith(f"{used[0]}.".lstrip("."))
        and any(True for _ in module.parameters())
    ]


def tower_weights(model: Any) -> list[nn.Parameter]:
    """Return the weights that only the towers use, with those of any adapter on them."""
    base, prefixes = unwrapped(model), tuple(f"{name}." for name in tower_names(model))
    named = list(base.named_parameters(remove_duplicate=False))
    used = {id(weight) for name, weight in named if not name.startswith(prefixes)}
    return list({id(weight): weight for _, weight in named if id(weight) not in used}.values())


def language_model(model: Any) -> Any:
    """Return the embeddings and layers that text goes through, without the head."""
    base = unwrapped(model)
    return base.get_submodule(_decoder_name(base)) if tower_names(base) else base.base_model


class TextOnlyNames:
    """Translates names in a text-only class, such as Qwen3_5ForCausalLM, to those in the multimodal `model`."""

    def __init__(self, model: Any) -> None:
        base = unwrapped(model)
        self._decoder, self._head = _decoder_name(base), _name_of(base, base.get_output_embeddings())
        parts = "|".join(name for name, _ in base.get_submodule(self._decoder).named_children())
        self._is_nested = bool(tower_names(base))
        self._in_decoder = re.compile(rf"(?<![\w.])((?:base_model\.model\.)?)model(\\?\.)(?=(?:{parts})\b)")

    def __call__(self, name: str) -> str:
        """Translate the name of a module or a weight, or a pattern for those. One that is not text-only is kept."""
        if not self._is_nested:
            return name
        name = self._in_decoder.sub(lambda match: match[1] + f"{self._decoder}.".replace(".", match[2]), name)
        return re.sub(r"^((?:base_model\.model\.)?)lm_head\.", lambda match: f"{match[1]}{self._head}.", name)


def _decoder_name(model: Any) -> str:
    """Return the name of the innermost transformers model that has the input embeddings."""
    table = _name_of(model, model.get_input_embeddings())
    owners = (name for name, module in model.named_modules() if isinstance(module, PreTrainedModel))
    return max((name for name in owners if table.startswith(f"{name}.")), key=len, default="")


def _name_of(model: nn.Module, module: nn.Module | None) -> str:
    return next((name for name, candidate in model.named_modules() if candidate is module), "")
