"""Putting a new or a stored peft adapter on a model."""

import copy
import pickle
import re
import warnings
from collections.abc import Mapping
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors import SafetensorError
from torch import Tensor, nn

from ...config.settings import LoadingSettings
from ...errors import InputError
from ..towers import TextOnlyNames, tower_names
from .base_edits import init_edits_base, note_base_edits

_OF_OTHER_MODALITIES = re.compile("vision|visual|image|audio|projector|connector")
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def add_adapter(model: Any, peft_config: Any, covers_towers: bool, revision: str | None = None) -> Any:
    """Put a new adapter on a model. Without `covers_towers`, it leaves vision and audio towers out."""
    fitted = _fitted_config(peft_config, model, covers_towers)
    if init_edits_base(fitted):
        _refuse_tied_targets(fitted, model)
    adapted = _apply_peft(model, copy.deepcopy(fitted), revision)
    if lost := _modules_lost_on_loading(adapted):
        if peft_config.target_modules != "all-linear" or init_edits_base(peft_config):
            raise InputError(
                f"peft would drop the adapter of {lost[0]} as it loads a saved one on {type(model).__name__}. "
                "Leave such modules out of the targets."
            )
        _exclude(fitted, model := adapted.unload(), lost)
        adapted = _apply_peft(model, fitted, revision)
    note_base_edits(adapted)
    return adapted


def load_adapter(model: Any, name: str, peft_config: Any, hub_options: Mapping[str, Any]) -> Any:
    """Load a stored adapter for training. Raise an `InputError` if a tensor is missing, unused or misshapen."""
    return attach_adapter(model, name, peft_config, read_adapter(model, name, hub_options))


def read_adapter(model: Any, name: str, hub_options: Mapping[str, Any]) -> dict[str, Tensor]:
    """Read a stored adapter's tensors, under the names that they have on `model`."""
    renamed = TextOnlyNames(model)
    try:
        return {renamed(key): tensor for key, tensor in peft.load_peft_weights(name, "cpu", **hub_options).items()}
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise InputError(f"{name}: the adapter's weights cannot be read: {error}") from None


def attach_adapter(model: Any, name: str, peft_config: Any, stored: dict[str, Tensor]) -> Any:
    """Put an adapter with these tensors on a model. `name` is for errors."""
    covers_towers = any(tower.rpartition(".")[2] in key.split(".") for tower in tower_names(model) for key in stored)
    fitted = _fitted_config(peft_config, model, covers_towers)
    fitted.inference_mode = False
    where = f"The adapter in {name} does not fit {type(model).__name__} from {model.name_or_path}"
    try:
        adapted = peft.get_peft_model(model, fitted)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    note_base_edits(adapted, stored)
    if fault := _load_tensors(adapted, stored):
        raise InputError(f"{where}: {fault}.")
    return adapted


def may_train_towers(settings: LoadingSettings, peft_config: Any, model: Any) -> bool:
    """Tell whether towers train like any other part: if images reach them, or if the adapter's targets name them."""
    return not settings.freeze_vision_tower and (settings.has_images or _asks_for_towers(peft_config, model))


def _asks_for_towers(peft_config: Any, model: Any) -> bool:
    """Tell whether a target has a tower's name in it, or matches nothing but a tower's modules."""
    targets, towers = getattr(peft_config, "target_modules", None), tuple(f"{name}." for name in tower_names(model))
    if not towers or not targets or targets == "all-linear":
        return False
    for target in [targets] if isinstance(targets, str) else targets:
        single = copy.copy(peft_config)
        single.target_modules = target if isinstance(targets, str) else {target}
        matched = _matched_modules(single, model)
        if _OF_OTHER_MODALITIES.search(target) or (matched and all(name.startswith(towers) for name in matched)):
            return True
    return False


def _apply_peft(model: Any, peft_config: Any, revision: str | None) -> Any:
    try:
        return peft.get_peft_model(model, peft_config, revision=revision)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"peft cannot put this adapter on {type(model).__name__}: {error!s:.400}") from error


def _refuse_tied_targets(peft_config: Any, model: Any) -> None:
    """Raise an `InputError` if a target's weight is tied to the input embeddings."""
    if not peft_config.target_modules or peft_config.target_modules == "all-linear":
        return
    table = model.get_input_embeddings()
    for name in _matched_modules(peft_config, model):
        if (module := model.get_submodule(name)) is not table and getattr(module, "weight", None) is table.weight:
            raise InputError(
                f"`init_lora_weights={peft_config.init_lora_weights!r}` on {name} would change the embeddings that "
                "it is tied to. Leave it out of the targets."
            )


def _modules_lost_on_loading(adapted: Any) -> list[str]:
    """Return the modules whose adapter peft would drop as it loads a save.

    peft renames an adapter's keys by transformers' rules for checkpoints, and a few of those spoil a correct name.
    """
    if not isinstance(adapted.active_peft_config, peft.LoraConfig):
        return []
    state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    with warnings.catch_warnings(action="ignore"):
        result: Any = peft.set_peft_model_state_dict(adapted, state)
    lost = (key.partition(".lora_A.")[0] for key in result.missing_keys if ".lora_A." in key)
    return [name.removeprefix("base_model.model.") for name in lost]


def _load_tensors(adapted: Any, stored: dict[str, Tensor]) -> str | None:
    """Load stored tensors into the adapter. Return what is wrong with them, or None."""
    try:
        result: Any = peft.set_peft_model_state_dict(adapted, stored)
    except KeyError as error:  # peft raises this for a missing tensor of `modules_to_save`.
        return f"it lacks {error.args[0]}"
    except RuntimeError as error:
        if not (mismatch := re.search(r"size mismatch for (.*)\.$", str(error), re.MULTILINE)):
            raise
        advice = "If tokens were added, load the base, resize its embeddings, add the adapter, and pass that model"
        return f"the shapes differ for {mismatch[1]}. {advice}"
    if unused := sorted(result.unexpected_keys):
        return f"{len(unused)} of its tensors match nothing, such as {unused[0].replace('.default.', '.')}"
    weights, missing = dict(adapted.named_parameters(remove_duplicate=False)), set(result.missing_keys)
    filled = {id(weight) for key, weight in weights.items() if key not in missing}
    if lacking := [key for key, weight in weights.items() if weight.requires_grad and id(weight) not in filled]:
        example = lacking[0].replace(".default.", ".")
        return f"it lacks {len(lacking)} tensors that its config asks for, such as {example}"
    return None


def _fitted_config(peft_config: Any, model: Any, covers_towers: bool) -> Any:
    """Return a copy of the config that fits `model`, so that plain peft builds the same adapter from a save."""
    fitted, towers = copy.deepcopy(peft_config), tower_names(model)
    if getattr(fitted, "target_modules", None) == "all-linear" and (unfit := _unfit_for_lora(model)):
        _exclude(fitted, model, unfit)
    if not towers or not hasattr(fitted, "target_modules"):
        return fitted
    if fitted.target_modules is None and not getattr(fitted, "target_parameters", None):
        defaults = peft.PEFT_TYPE_TO_TUNER_MAPPING[fitted.peft_type].target_module_mapping
        model_types = model.config.model_type, model.config.get_text_config().model_type
        fitted.target_modules = next((set(defaults[name]) for name in model_types if name in defaults), None)
    _rename(fitted, TextOnlyNames(model))
    if not covers_towers:
        _exclude(fitted, model, towers)
    return fitted


def _unfit_for_lora(model: Any) -> list[str]:
    """Return the linear layers that "all-linear" has to leave out.

    LoRA's forward fails on one that routes tokens or multiplies in groups. peft refuses a Mamba layer's `out_proj`,
    as fused kernels read its weight without calling it.
    """
    is_mamba = model.config.model_type in _MAMBA_TYPES
    linear = ((name, type(module).__name__) for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return [
        name
        for name, class_name in linear
        if class_name.endswith(("Router", "GroupedLinear")) or (is_mamba and name.endswith(".out_proj"))
    ]


def _rename(peft_config: Any, renamed: TextOnlyNames) -> None:
    """Translate the module names in a peft config from the text-only class to the multimodal one."""
    lists = "target_modules", "target_parameters", "exclude_modules", "modules_to_save", "feedforward_modules"
    for option in (*lists, "rank_pattern", "alpha_pattern", "trainable_token_indices"):
        value = getattr(peft_config, option, None)
        if isinstance(value, dict):
            setattr(peft_config, option, {renamed(name): item for name, item in value.items()})
        elif value and option in lists:
            setattr(peft_config, option, renamed(value) if isinstance(value, str) else type(value)(map(renamed, value)))


def _exclude(peft_config: Any, model: Any, modules: list[str]) -> None:
    """Keep the adapter off `modules` and all that is in them."""
    prefixes, names = tuple(f"{name}." for name in modules), [name for name, _ in model.named_modules()]
    endings = tuple(f".{name}" for name in getattr(peft_config, "modules_to_save", None) or ())
    saved = [name for name in names if f".{name}".endswith(endings)]
    if any(f"{name}.".startswith(prefixes) for name in saved):
        peft_config.modules_to_save = [name for name in saved if not f"{name}.".startswith(prefixes)]
    if not peft_config.target_modules:
        return
    is_all = peft_config.target_modules == "all-linear"
    if not is_all and not any(f"{name}.".startswith(prefixes) for name in _matched_modules(peft_config, model)):
        return
    if not hasattr(peft_config, "exclude_modules"):
        linear = [name for name, module in model.named_modules() if type(module).__name__ == "Linear"]
        matched = [n for n in linear if not n.endswith("lm_head")] if is_all else _matched_modules(peft_config, model)
        peft_config.target_modules = {name for name in matched if not f"{name}.".startswith(prefixes)}
        return
    given = peft_config.exclude_modules or ()
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
    peft_config.exclude_modules = "|".join([*patterns, *(rf"{re.escape(name)}(\..*)?" for name in modules)])


def _matched_modules(peft_config: Any, model: Any) -> list[str]:
    return [name for name, _ in model.named_modules() if check_target_module_exists(peft_config, name)]
