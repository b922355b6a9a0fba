"""Translating the keys of TRL's, open-r1's and axolotl's YAML recipes into our options."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_RENAMED = {"torch_dtype": "dtype", "dataset_prompt_column": "prompt_column", "hub_model_revision": "hub_revision"}
_VARIABLES = {name: name.upper() for name in ("wandb_entity", "wandb_project", "wandb_run_group", "wandb_mode")}
_NEEDLESS = (
    *("dataset_streaming", "streaming", "ignore_bias_buffers", "bnb_4bit_quant_storage", "lora_task_type"),
    "save_safetensors",
)
_REFUSED = {  # These pass while they are off.
    "benchmarks": "Run `elbowroom-grpo eval` afterwards.",
    "callbacks": "Callbacks need the Python API.",
    "dataset_mixture": "Mix the data first, and give it as `dataset`.",
    "push_to_hub_revision": "Set `hub_strategy: all_checkpoints`.",
    "overwrite_hub_revision": "Remove it.",
    "test_split_size": "Give the held-out rows as `eval_dataset`.",
}
RECIPE_KEYS = (*_RENAMED, *_VARIABLES, *_NEEDLESS, *_REFUSED)

_AXOLOTL_RENAMED = {
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "rl_beta": "beta",
    "chat_template_jinja": "chat_template",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "wandb_name": "run_name",
    "async_prefetch": "async_grpo",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
}
_AXOLOTL_NEEDLESS = (
    *("vllm", "strict", "flash_attention", "flex_attention", "sdp_attention", "xformers_attention", "sample_packing"),
    *("eval_sample_packing", "pad_to_sequence_len", "sequence_len", "dataset_prepared_path", "skip_prepare_dataset"),
    *("dataset_processes", "dataset_num_proc", "group_by_length", "train_on_inputs", "model_type", "tokenizer_type"),
    *("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "use_data_producer", "vllm_lora_sync"),
    *("streaming_partial_batch", "streaming_min_groups", "skip_zero_advantage_batches", "hf_use_auth_token"),
)
_AXOLOTL_REFUSED = {
    "val_set_size": "Give the held-out rows as `eval_dataset`.",
    "evals_per_epoch": "Set `eval_strategy` and `eval_steps`.",
    "saves_per_epoch": "Set `save_strategy` and `save_steps`.",
    "special_tokens": "Save a tokenizer that has them with the model.",
    "plugins": "Remove it.",
    "vllm_sync_interval": "vLLM gets the weights of every step. `max_staleness` bounds a rollout's age.",
    "reroll_start_fraction": "Use `max_rerolls` and `reroll_delay`.",
    "reroll_max_groups": "Use `max_rerolls` and `reroll_delay`.",
    "replay_recompute_logps": "Remove it. A replayed group's ratio is against the policy that sampled it.",
}
_AXOLOTL_DEFAULTS = {"ref_model_mixup_alpha": 0.9, "ref_model_sync_steps": 64}


class Entry(NamedTuple):
    """One option as it was given. `value` is text if it was a plain scalar, and `where` starts an error message."""

    name: str
    value: Any
    where: str = ""

    @property
    def is_on(self) -> bool:
        return bool(self.value) and str(self.value).lower() not in ("false", "no", "0", "0.0")


@dataclass
class Recipe:
    """What a recipe's entries come to.

    Attributes:
        entries: Those that have our options' names, or that no tool has.
        defaults: Values that the entries imply, unless they are set.
        variables: The environment variables to set.
        needless: The names of the entries that change nothing here.
        faults: A message for each entry that is refused.
    """

    entries: list[Entry] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    needless: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def refuse(self, entry: Entry, advice: str) -> None:
        self.faults.append(f"{entry.where}`{entry.name}` is not supported. {advice}")


def translate(in_file: list[Entry], flags: list[Entry], is_axolotl: bool) -> tuple[Recipe, Recipe]:
    """Return the recipe of a file and that of the flags, which override it."""
    from_file, from_flags, overridden = Recipe(), Recipe(), {flag.name for flag in flags}
    for entry in _from_axolotl(in_file, from_file) if is_axolotl else in_file:
        if entry.name not in overridden:
            _add(entry, from_file, overridden)
    for flag in flags:
        _add(flag, from_flags, ())
    return from_file, from_flags


def _add(entry: Entry, recipe: Recipe, overridden: Collection[str]) -> None:
    name, value = entry.name, entry.value
    if name in _RENAMED:
        recipe.entries.append(entry._replace(name=_RENAMED[name]))
        recipe.defaults |= {"as_chat": True} if name == "dataset_prompt_column" else {}
    elif name in _VARIABLES:
        recipe.variables |= {_VARIABLES[name]: str(value)} if value else {}
    elif name == "env" and isinstance(value, dict):
        recipe.variables |= {str(key): str(text) for key, text in value.items()}
    elif name in _NEEDLESS:
        recipe.needless += [name] if entry.is_on else []
    elif name in _REFUSED:
        if entry.is_on:
            recipe.refuse(entry, _REFUSED[name])
    elif name == "datasets":
        recipe.entries += [] if "dataset_name" in overridden or not value else _from_datasets(entry, recipe)
    else:
        recipe.entries.append(entry)


def _from_datasets(entry: Entry, recipe: Recipe) -> list[Entry]:
    """Translate a `datasets` list that names one data set, and asks for nothing to be done to it."""
    names = {"path": "dataset_name", "name": "dataset_config", "split": "dataset_train_split"}
    only, *others = entry.value if isinstance(entry.value, list) else [None]
    if others or not isinstance(only, dict) or "path" not in only or only.keys() - names.keys():
        what = "a mixture, or with a `type` or other options"
        recipe.faults.append(
            f"{entry.where}`datasets` is not supported as {what}. Prepare the rows, and give --dataset."
        )
        return []
    return [Entry(names[key], value, entry.where) for key, value in only.items()]


def _from_axolotl(entries: list[Entry], recipe: Recipe) -> Iterator[Entry]:
    """Yield an axolotl config's entries under TRL's names. axolotl takes an empty value as the default."""
    recipe.defaults |= _AXOLOTL_DEFAULTS
    has_all_linear = any(entry.name == "lora_target_linear" and entry.is_on for entry in entries)
    for entry in (entry for entry in entries if entry.value is not None):
        name, value = entry.name, entry.value
        if name in _AXOLOTL_NEEDLESS:
            recipe.needless += [name] if entry.is_on else []
        elif name in _AXOLOTL_REFUSED:
            if entry.is_on:
                recipe.refuse(entry, _AXOLOTL_REFUSED[name])
        elif name == "rl" and value != "grpo":
            recipe.refuse(entry, "It must be grpo.")
        elif name == "adapter" and value in ("lora", "qlora"):
            recipe.defaults |= {"use_peft": True, "load_in_4bit": value == "qlora", "use_bnb_nested_quant": True}
        elif name == "chat_template" and value not in ("tokenizer_default", "jinja"):
            recipe.refuse(entry, "Give the template itself as `chat_template_jinja`, or use tokenizer_default.")
        elif name == "lora_target_linear" or (name == "lora_target_modules" and has_all_linear):
            recipe.defaults |= {"lora_target_modules": ["all-linear"]} if has_all_linear else {}
        elif name in ("wandb_project", "use_wandb", "use_tensorboard", "use_mlflow"):
            trackers = {*recipe.defaults.get("report_to", ()), name.removeprefix("use_").removesuffix("_project")}
            recipe.defaults |= {"report_to": sorted(trackers)} if entry.is_on else {}
            yield from [entry] if name == "wandb_project" else []
        elif name not in ("rl", "chat_template") and (name, value) != ("bf16", "auto"):
            recipe.defaults |= {"push_to_hub": True, "hub_private_repo": True} if name == "hub_model_id" else {}
            yield entry._replace(name=_AXOLOTL_RENAMED.get(name, name))
    if not any(entry.name == "adapter" and entry.value for entry in entries):
        recipe.defaults["use_peft"] = False
