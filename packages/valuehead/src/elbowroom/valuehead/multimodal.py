"""Adapters on a model that has vision or audio towers beside its language model."""

import copy
import re
from collections.abc import Collection
from typing import Any

from torch import nn

from .backbone import bare, decoder_of

_OTHER_MODALITIES = re.compile("vision|visual|image|audio|projector|connector")


def fit_adapter(model: Any, config: Any, stored_keys: Collection[str] | None = None) -> tuple[Any, dict[str, str]]:
    """Give a peft config for `model`, and peft's `key_mapping` for an adapter that its text-only class wrote.

    The towers are left out, unless `stored_keys` has weights for them, or a new adapter's targets name them.
    """
    own, config = bare(model), copy.deepcopy(config)
    routers = [name for name, module in own.named_modules() if _is_linear_router(module)]
    if routers and getattr(config, "target_modules", None) == "all-linear" and hasattr(config, "exclude_modules"):
        _exclude(config, "|".join(map(re.escape, routers)))
    if own.config.get_text_config() is own.config or own.config.is_encoder_decoder:
        return config, {}
    names = {module: name for name, module in own.named_modules()}
    decoder, head = decoder_of(own), names.get(own.get_output_embeddings(), "lm_head")
    inside = "|".join(name for name, _ in decoder.named_children())
    renames = {rf"^model\.(?=({inside})\b)": f"{names[decoder]}.", r"^lm_head\b": head}
    keys = [key.removeprefix("base_model.model.") for key in stored_keys or ()]
    if is_text_only := any(re.match(rf"model\.({inside})\b", key) for key in keys):
        _rename_targets(config, renames, names[decoder])
    targets = getattr(config, "target_modules", None) or ()
    asked = keys if stored_keys is not None else [targets] if isinstance(targets, str) else targets
    if not any(map(_OTHER_MODALITIES.search, asked)) and hasattr(config, "exclude_modules"):
        _keep_saved_modules_to(config, list(names.values()), (f"{names[decoder]}.", f"{head}."))
        _exclude(config, rf"(?!({re.escape(names[decoder])}|{re.escape(head)})(\.|$)).*")
    return config, renames if is_text_only else {}


def _rename_targets(config: Any, renames: dict[str, str], decoder: str) -> None:
    def renamed(name: str) -> str:
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        in_pattern = r"(?<![\w.])model(\\?\.)(?=layers\b)"
        return re.sub(in_pattern, lambda match: f"{decoder}.".replace(".", match[1]), name)

    for option in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        if value := getattr(config, option, None):
            setattr(config, option, renamed(value) if isinstance(value, str) else type(value)(map(renamed, value)))
    for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(value := getattr(config, option, None), dict):
            setattr(config, option, {renamed(name): number for name, number in value.items()})


def _is_linear_router(module: nn.Module) -> bool:
    """Such a layer gives a tuple, on which LoRA's forward fails."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def _keep_saved_modules_to(config: Any, names: list[str], prefixes: tuple[str, ...]) -> None:
    """A name such as "norm" would match a tower's modules too, and `exclude_modules` does not apply to it."""
    endings = tuple(f".{name}" for name in getattr(config, "modules_to_save", None) or ())
    matched = [name for name in names if f".{name}".endswith(endings)]
    if (kept := [name for name in matched if f"{name}.".startswith(prefixes)]) != matched:
        config.modules_to_save = kept


def _exclude(config: Any, excluded: str) -> None:
    """`excluded` is a pattern. It goes in the config, so that plain peft builds the same adapter from a save."""
    given = config.exclude_modules or []
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
    if not any(excluded in pattern for pattern in patterns):
        config.exclude_modules = "|".join([*patterns, excluded])
