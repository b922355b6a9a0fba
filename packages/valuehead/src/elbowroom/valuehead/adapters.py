"""peft: putting an adapter on a backbone, and a reward adapter beside it."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .backbone import bare
from .checkpoint.files import Files, Weights
from .checkpoint.head import is_head_key
from .multimodal import fit_adapter

_PEFT_PREFIX = "base_model.model."
KBIT_OPTIONS = ("use_gradient_checkpointing", "gradient_checkpointing_kwargs")


def import_peft(reason: str) -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError(f"{reason}, which needs peft: `pip install 'peft>=0.20'`.") from None
    return peft


def check_config(config: Any) -> None:
    if not isinstance(config, import_peft("There is a `peft_config`").PeftConfig):
        raise ValueError(f"`peft_config` must be a `peft.PeftConfig`, not a {type(config).__name__}.")
    if config.is_prompt_learning:
        raise ValueError("Prompt learning adds positions that are no tokens, so it cannot have a value head. Use LoRA.")


def adapt(model: Any, config: Any, kbit_options: dict[str, Any]) -> Any:
    peft, is_training = import_peft("There is a `peft_config`"), model.training
    if getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False):
        model = peft.prepare_model_for_kbit_training(model, **kbit_options)
    config, _ = fit_adapter(model, config)
    if str(getattr(config, "init_lora_weights", "")).startswith("pissa_niter"):
        # peft takes the start out of the base again as it loads a save, and the fast one is random.
        warnings.warn("Fast PiSSA could not be loaded as it was trained, so the exact one is used.", stacklevel=3)
        config.init_lora_weights = "pissa"
    return peft.get_peft_model(model, config).train(is_training)


def load_adapter(base: Any, files: Files, config: Any, weights: Weights | None, is_trainable: bool) -> Any:
    """Put the adapter in `files` on `base`. `config` and `weights` are its own."""
    peft = import_peft(f"{files.name} holds an adapter")
    config, renames = fit_adapter(base, config, weights.places if weights else ())
    with _every_tensor_placed(base, files, "default", is_head_key):
        if not renames or weights is None:
            options = {"config": config, "is_trainable": is_trainable}
            return peft.PeftModel.from_pretrained(base, files.name, **options, **files.options).eval()
        # peft's `key_mapping` comes too late for `modules_to_save`.
        config.inference_mode = not is_trainable
        model = peft.get_peft_model(base, config)
        peft.set_peft_model_state_dict(model, {_renamed(key, renames): weights.tensor(key) for key in weights.places})
        return model.eval()


def load_reward_adapter(model: Any, name: str | os.PathLike[str], adapter_name: str, token: Any) -> nn.Linear:
    """Gives the frozen `score` layer that was stored with it."""
    files = Files(name, {"token": token})
    weights = files.weights("adapter_model.safetensors", "adapter_model.bin")
    keys = {key.rpartition(".")[2]: key for key in (weights.places if weights else ()) if _is_score(key)}
    if weights is None or "weight" not in keys:
        raise ValueError(f"{files.name} is not a reward adapter: it has no adapter_model file with a `score.weight`.")
    tensors = {own: weights.tensor(key) for own, key in keys.items()}
    score = nn.Linear(tensors["weight"].shape[1], len(tensors["weight"]), "bias" in tensors, dtype=bare(model).dtype)
    score.load_state_dict(tensors)
    config = import_peft("There is a `reward_adapter`").PeftConfig.from_pretrained(files.name, **files.options)
    config, renames = fit_adapter(model, config, weights.places)
    config.inference_mode = True
    with _as_it_was(model), _every_tensor_placed(bare(model), files, adapter_name, _is_score):
        if adapter_name not in model.peft_config:
            model.add_adapter(adapter_name, config)
        model.load_adapter(files.name, adapter_name, is_trainable=False, key_mapping=renames or None, **files.options)
    return score.requires_grad_(False)


@contextmanager
def _every_tensor_placed(base: Any, files: Files, adapter: str, is_read_apart: Callable[[str], bool]) -> Iterator[None]:
    """Load an adapter inside it. peft would drop a tensor that fits nothing, and make up one that is missing."""
    missing: list[str] = []
    unused: list[str] = []

    def note(_: nn.Module, report: Any) -> None:
        missing.extend(key.removeprefix(_PEFT_PREFIX) for key in report.missing_keys)
        unused.extend(key for key in report.unexpected_keys if not is_read_apart(key))

    with base.register_load_state_dict_post_hook(note), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(unexpected|missing) adapter keys")
        yield
    where = f"The adapter in {files.name} does not fit {type(base).__name__}"
    if unused:
        raise ValueError(f"{where}: {len(unused)} of its tensors match nothing, such as {min(unused)}.")
    # A weight that layers share is stored under one of its names.
    weights, absent = dict(base.named_parameters(remove_duplicate=False)), set(missing)
    filled = {id(weight) for name, weight in weights.items() if name not in absent}
    if lacking := [name for name, weight in weights.items() if adapter in name.split(".") and id(weight) not in filled]:
        raise ValueError(f"{where}: it lacks {len(lacking)} tensors that its config asks for, such as {lacking[0]}.")


@contextmanager
def using_adapter(model: Any, name: str) -> Iterator[None]:
    """In eval mode."""
    active, outer = model.base_model.active_adapter, model.active_adapter
    with _as_it_was(model):
        try:
            model.set_adapter(name)
            model.eval()
            yield
        finally:
            model.set_adapter(outer)
            model.base_model.set_adapter(active)  # which may be several


@contextmanager
def _as_it_was(model: nn.Module) -> Iterator[None]:
    """peft changes modes, and what is trainable, as it changes adapters."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for module, is_training in modes:
            module.training = is_training
        for parameter, requires_grad in flags:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def _is_score(key: str) -> bool:
    return "score" in key.split(".") and "original_module" not in key and "lora_" not in key


def _renamed(key: str, renames: dict[str, str]) -> str:
    name = key.removeprefix(_PEFT_PREFIX)
    if name == key:
        return key
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return _PEFT_PREFIX + name
