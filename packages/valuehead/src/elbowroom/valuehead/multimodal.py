"""Adjust a peft config so that it skips vision and audio towers, and so that text-only adapters load."""

import copy
import re
from collections.abc import Collection
from typing import Any

from torch import nn

from .backbone import decoder_of, unwrap_peft

PEFT_PREFIX = "base_model.model."  # The keys in an adapter's checkpoint start with this.
_OTHER_MODALITIES = re.compile("vision|visual|image|audio|projector|connector")


def fit_adapter(model: Any, config: Any, stored_keys: Collection[str] | None = None) -> tuple[Any, dict[str, str]]:
    """Return a copy of `config` that fits `model`, and the renames that a stored adapter's keys need.

    The towers are excluded, unless `stored_keys` has weights for them, or a new adapter's targets name them. The
    renames map patterns to replacements. They are empty unless the adapter was trained on the text-only class.
    """
    model, config = unwrap_peft(model), copy.deepcopy(config)
    routers = [name for name, module in model.named_modules() if _is_linear_router(module)]
    if routers and getattr(config, "target_modules", None) == "all-linear" and hasattr(config, "exclude_modules"):
        _exclude(config, "|".join(map(re.escape, routers)))
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return config, {}
    names = {module: name for name, module in model.named_modules()}
    decoder, head = decoder_of(model), names.get(model.get_output_embeddings(), "lm_head")
    inside = "|".join(name for name, _ in decoder.named_children())
    renames = {rf"^model\.(?=({inside})\b)": f"{names[decoder]}.", r"^lm_head\b": head}
    keys = [key.removeprefix(PEFT_PREFIX) for key in stored_keys or ()]
    if is_text_only := any(re.match(rf"model\.({inside})\b", key) for key in keys):
        _rename_targets(config, renames, names[decoder])
    targets = getattr(config, "target_modules", None) or ()
    targets = [targets] if isinstance(targets, str) else targets
    requested = targets if stored_keys is None else keys
    if not any(map(_OTHER_MODALITIES.search, requested)) and hasattr(config, "exclude_modules"):
        _restrict_modules_to_save(config, list(names.values()), (f"{names[decoder]}.", f"{head}."))
        _exclude(config, rf"(?!({re.escape(names[decoder])}|{re.escape(head)})(\.|$)).*")
    return config, renames if is_text_only else {}


def apply_renames(name: str, renames: dict[str, str]) -> str:
    """Apply every regular expression in `renames` to `name`, in order."""
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _rename_targets(config: Any, renames: dict[str, str], decoder: str) -> None:
    """Rewrite the module names and patterns in `config` from the text-only class to the multimodal class."""

    def renamed(name: str) -> str:
        in_pattern = r"(?<![\w.])model(\\?\.)(?=layers\b)"
        return re.sub(in_pattern, lambda match: f"{decoder}.".replace(".", match[1]), apply_renames(name, renames))

    for option in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        if value := getattr(config, option, None):
            setattr(config, option, renamed(value) if isinstance(value, str) else type(value)(map(renamed, value)))
    for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(value := getattr(config, option, None), dict):
            setattr(config, option, {renamed(name): number for name, number in value.items()})


def _is_linear_router(module: nn.Module) -> bool:
    """Return whether `module` is an expert router that subclasses `Linear`. LoRA fails on the tuple it returns."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def _restrict_modules_to_save(config: Any, names: list[str], prefixes: tuple[str, ...]) -> None:
    """Restrict `modules_to_save` to the modules under `prefixes`.

    A name such as "norm" would match a tower's modules too, and `exclude_modules` does not apply to this option.
    """
    endings = tuple(f".{name}" for name in getattr(config, "modules_to_save", None) or ())
    matched = [name for name in names if f".{name}".endswith(endings)]
    if (kept := [name for name in matched if f"{name}.".startswith(prefixes)]) != matched:
        config.modules_to_save = kept


def _exclude(config: Any, excluded: str) -> None:
    """Add the pattern `excluded` to `exclude_modules`, so that plain peft also rebuilds the same adapter."""
    given = config.exclude_modules or []
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
    if not any(excluded in pattern for pattern in patterns):
        config.exclude_modules = "|".join([*patterns, excluded])
