"""Load stored peft adapters, and check that every tensor finds its place."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..adapters import import_peft, preserving_training_state
from ..backbone import unwrap_peft
from ..multimodal import PEFT_PREFIX, apply_renames, fit_adapter
from .files import CheckpointFiles, StoredWeights
from .head import is_head_key

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def load_adapter(base: Any, files: CheckpointFiles, config: Any, stored: StoredWeights | None, trainable: bool) -> Any:
    """Wrap `base` in a `PeftModel` with the adapter in `files`, whose config and weights have been read already."""
    peft = import_peft(f"{files.name} holds an adapter")
    config, renames = fit_adapter(base, config, stored.weight_map if stored else ())
    with _strict_loading(base, files, "default", is_head_key):
        if not renames or stored is None:
            options = {"config": config, "is_trainable": trainable}
            return peft.PeftModel.from_pretrained(base, files.name, **options, **files.options).eval()
        # The keys are renamed here, because peft applies `key_mapping` too late for `modules_to_save`.
        config.inference_mode = not trainable
        model = peft.get_peft_model(base, config)
        state = {_rename_key(key, renames): stored.tensor(key) for key in stored.weight_map}
        peft.set_peft_model_state_dict(model, state)
        return model.eval()


def load_reward_adapter(model: Any, name: str | os.PathLike[str], adapter_name: str, token: Any) -> nn.Linear:
    """Add a sequence classifier's adapter to a peft model, frozen and inactive, and return its `score` layer."""
    files, base = CheckpointFiles(name, {"token": token}), unwrap_peft(model)
    stored = files.weights(*ADAPTER_FILES)
    keys = {key.rpartition(".")[2]: key for key in stored.weight_map if _is_score_key(key)} if stored else {}
    if stored is None or "weight" not in keys:
        raise ValueError(f"{files.name} is not a reward adapter: it has no adapter_model file with a `score.weight`.")
    tensors = {name: stored.tensor(key) for name, key in keys.items()}
    score = nn.Linear(tensors["weight"].shape[1], len(tensors["weight"]), "bias" in tensors, dtype=base.dtype)
    score.load_state_dict(tensors)
    config = import_peft("You passed a `reward_adapter`").PeftConfig.from_pretrained(files.name, **files.options)
    config, renames = fit_adapter(model, config, stored.weight_map)
    config.inference_mode = True
    with preserving_training_state(model), _strict_loading(base, files, adapter_name, _is_score_key):
        if adapter_name not in model.peft_config:
            model.add_adapter(adapter_name, config)
        model.load_adapter(files.name, adapter_name, is_trainable=False, key_mapping=renames or None, **files.options)
    return score.requires_grad_(False)


@contextmanager
def _strict_loading(base: Any, files: CheckpointFiles, adapter: str, ignore: Callable[[str], bool]) -> Iterator[None]:
    """Raise ValueError if the adapter that is loaded inside this context has missing or unexpected tensors.

    peft itself would drop an unexpected tensor, and leave a missing one at its initial value. `ignore` selects the
    unexpected keys that are loaded elsewhere.
    """
    missing: set[str] = set()
    unused: list[str] = []

    def record(_: nn.Module, report: Any) -> None:
        missing.update(key.removeprefix(PEFT_PREFIX) for key in report.missing_keys)
        unused.extend(key for key in report.unexpected_keys if not ignore(key))

    with base.register_load_state_dict_post_hook(record), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*(unexpected|missing) adapter keys")
        yield
    problem = f"The adapter in {files.name} does not fit {type(base).__name__}"
    if unused:
        raise ValueError(f"{problem}: {len(unused)} of its tensors match nothing, such as {min(unused)}.")
    # A weight that several layers share is stored under only one of its names.
    weights = dict(base.named_parameters(remove_duplicate=False))
    loaded = {id(weight) for name, weight in weights.items() if name not in missing}
    if absent := [name for name, weight in weights.items() if adapter in name.split(".") and id(weight) not in loaded]:
        raise ValueError(f"{problem}: it lacks {len(absent)} tensors that its config asks for, such as {absent[0]}.")


def _is_score_key(key: str) -> bool:
    return "score" in key.split(".") and "original_module" not in key and "lora_" not in key


def _rename_key(key: str, renames: dict[str, str]) -> str:
    return PEFT_PREFIX + apply_renames(key.removeprefix(PEFT_PREFIX), renames) if key.startswith(PEFT_PREFIX) else key
