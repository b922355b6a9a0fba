"""The options of `elbowroom-grpo train`, from a YAML file, flags or both."""

import argparse
import contextlib
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

import yaml

from ..config import GRPOConfig
from ..config.grpo_config import OPTIONS
from ..config.options import option, options_of
from ..config.trl_options import HARMLESS_VALUES, refuse_unless_harmless
from ..config.validation import scaling_name
from ..errors import InputError
from .yaml_text import parse_yaml, read_yaml


@dataclass
class Job:
    """The options for what the Python API takes as objects. They have TRL's command-line names where those exist.

    Args:
        model_name_or_path: A hub name or a folder.
        model_revision: The model's branch, tag or commit.
        dtype: The dtype to load the weights in.
        attn_implementation: transformers' attention implementation, used where prompts are not shared.
        load_in_4bit: Quantize the base to NF4 with bitsandbytes, and train LoRA on it.
        reward_funcs: exact_match, numeric_answer, 'regex_format(pattern="...")', 'length(target=N)', module.function,
            file.py:function, or model:NAME for a reward model.
        tools: Functions that the model may call, each as module.function or file.py:function.
        environment_factory: An environment's class, as module.Class, file.py:Class or 'file.py:Class(size=3)'. Give
            several as NAME=file.py:Class, for the data's `environment` column to choose from.
        rollout_func: A function that makes the rollouts, as module.function or file.py:function.
        dataset_name: A .jsonl, .json, .csv, .tsv or .parquet file, a folder or a hub name.
        dataset_config: The hub data set's configuration.
        dataset_train_split: The split to train on.
        dataset_test_split: The split to evaluate on.
        eval_dataset_name: Held-out data, in the same forms. Evaluated at the end.
        prompt_column: The column with the prompt. By default it is prompt, or else messages.
        image_column: The column with the path of an image, or a list of paths, from the data's folder. Implies as_chat.
        as_chat: Send each text prompt as a user's message, through the chat template.
        system_prompt: A system message for chats that have none. Implies as_chat.
        use_peft: Train a LoRA adapter. By default it is on if a lora option or load_in_4bit is given.
        lora_r: LoRA's rank.
        lora_alpha: LoRA's scale, times its rank.
        lora_dropout: Dropout on LoRA's input.
        lora_target_modules: The layers to adapt. By default they are all-linear.
    """

    model_name_or_path: str | None = None
    model_revision: str | None = None
    dtype: str | None = option(None, choices=("auto", "bfloat16", "float16", "float32"))
    attn_implementation: str | None = None
    load_in_4bit: bool = False
    reward_funcs: list[Any] | None = None
    tools: list[Any] | None = None
    environment_factory: list[Any] | None = None
    rollout_func: str | None = None
    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    eval_dataset_name: str | None = None
    prompt_column: str | None = None
    image_column: str | None = None
    as_chat: bool = False
    system_prompt: str | None = None
    use_peft: bool | None = None
    lora_r: int = option(16, at_least=1)
    lora_alpha: float = option(32, above=0)
    lora_dropout: float = option(0.0, at_least=0, at_most=1)
    lora_target_modules: list[str] | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: declared.checked(getattr(self, name)) for name, declared in _JOB_OPTIONS.items()})


_JOB_OPTIONS = options_of(Job)
_ALL_OPTIONS = _JOB_OPTIONS | OPTIONS
_SHORT_NAMES = {
    "model": "model_name_or_path",
    "dataset": "dataset_name",
    "eval_dataset": "eval_dataset_name",
    "reward": "reward_funcs",
    "tool": "tools",
    "environment": "environment_factory",
}
_KNOWN_NAMES = [*_ALL_OPTIONS, *_SHORT_NAMES]
_REQUIRED = ("model", "dataset", "reward")
_SWITCH_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the YAML file argument, a flag for every option, and hidden flags for TRL's options that we lack."""
    parser.add_argument("config_file", nargs="?", metavar="FILE.yaml", help="Options by name. Flags override them.")
    parser.add_argument("--config", metavar="FILE.yaml", help="Another way to give FILE.yaml.")
    for title, options in (("model, data and rewards", _JOB_OPTIONS), ("training", OPTIONS)):
        group = parser.add_argument_group(title)
        for field in options.values():
            names = [short for short, name in _SHORT_NAMES.items() if name == field.name] + [field.name]
            types, choices = field.types, field.choices
            form: dict[str, Any] = {"metavar": "JSON" if dict in types else "N" if {int, float} & {*types} else "X"}
            if list in types:
                form |= {"nargs": "+", "action": "extend"}
            elif types[0] is bool:
                form = {"nargs": "?", "const": True, "metavar": "false"}
            elif field.name in ("fsdp", "resume_from_checkpoint"):
                form |= {"nargs": "?", "const": "true"}
            notes = [field.help, f"One of {', '.join(choices)}."] if choices else [field.help]
            if field.default is not None and field.default is not False:
                notes.append(f"Default: {field.default}.")
            group.add_argument(
                *(f"--{name.replace('_', '-')}" for name in names),
                dest=field.name,
                default=argparse.SUPPRESS,
                help=" ".join(notes).replace("%", "%%"),
                **form,
            )
    for name in HARMLESS_VALUES:
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, nargs="?", const="true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def with_dashes(argument: str) -> str:
    """Replace the underscores in a flag's name with dashes, so that TRL's spelling works too."""
    flag, equals, value = argument.partition("=")
    return f"{flag.replace('_', '-')}{equals}{value}" if flag.startswith("--") else argument


def refuse_flag(flag: str) -> None:
    """Raise an `InputError` that explains an argument that the parser does not know."""
    if not flag.startswith("--"):
        raise InputError(f"{flag!r} belongs to no option.")
    refuse_unless_harmless(flag[2:].partition("=")[0].replace("-", "_"), None, _KNOWN_NAMES)


def resolve_options(flags: dict[str, Any], to_plan: bool = False) -> tuple[Job, GRPOConfig]:
    """Merge the parsed flags over the YAML file's options, and return the validated job and config."""
    files = [name for name in (flags.pop("config_file"), flags.pop("config")) if name]
    for items in flags.values():  # A flag that takes a list also swallows a file that follows it.
        if isinstance(items, list) and len(items) > 1 and items[-1].lower().endswith((".yaml", ".yml")):
            files.append(items.pop())
    if len(files) > 1:
        raise InputError(f"Give one YAML file, not {' and '.join(files)}.")
    values = _options_in(Path(files[0]).expanduser()) if files else {}
    values |= {name: _from_text(name, value) for name, value in flags.items()}
    # A plan needs only the model. An environment may have its own tasks and its own reward.
    for short in _REQUIRED[:1] if to_plan or values.get("environment_factory") else _REQUIRED:
        if not values.get(_SHORT_NAMES[short]):
            raise InputError(f"Give --{short}, or `{short}` in the YAML file.")
    if values.get("use_peft") is None:
        values["use_peft"] = bool(values.get("load_in_4bit")) or any(name.startswith("lora_") for name in values)
    job = Job(**{name: values.pop(name) for name in _JOB_OPTIONS if name in values})
    return job, GRPOConfig(**values)


def _options_in(path: Path) -> dict[str, Any]:
    """Read and validate a YAML file's options. An error names its line."""
    document, values = read_yaml(path)
    if document is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `option: value`.")

    options: dict[str, Any] = {}
    for key, node in document.value:
        name = str(key.value).replace("-", "_")
        name = _SHORT_NAMES.get(name, name)
        # A plain value is read as its flag would be. YAML alone takes 1e-5 for text, and `no` for false.
        is_plain = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        try:
            if name in options:
                raise InputError(f"`{name}` is set twice.")
            options[name] = _from_text(name, node.value if is_plain else values.get(key.value))
            if name not in _ALL_OPTIONS:
                refuse_unless_harmless(name, options[name], _KNOWN_NAMES)
            elif not isinstance(options[name], str) or dict not in _ALL_OPTIONS[name].types:
                _ALL_OPTIONS[name].checked(options[name])
        except InputError as error:
            raise InputError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return options


def _from_text(name: str, value: Any) -> Any:
    """Convert text to the option's type. Text that does not fit is returned for the option's check to refuse."""
    if name not in _ALL_OPTIONS:
        with contextlib.suppress(yaml.YAMLError):
            return parse_yaml(value, f"`{name}`") if isinstance(value, str) else value
        return value
    types = _ALL_OPTIONS[name].types
    if list in types and value is not None:
        items = value if isinstance(value, list) else [value]
        if name == "lora_target_modules":
            return [part.strip() for item in items for part in str(item).split(",") if part.strip()]
        return [_number(item) for item in items] if name == "reward_weights" else items
    if not isinstance(value, str):
        return value
    if name == "scale_rewards":
        return scaling_name(value)
    if bool in types and value.lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[value.lower()]
    if NoneType in types and str not in types and value.lower() in ("none", "null"):
        return None
    return _number(value) if {int, float} & {*types} else value


def _number(text: Any) -> Any:
    """Parse text as an int or else a float. Return anything else unchanged."""
    for number_type in (int, float) if isinstance(text, str) else ():
        with contextlib.suppress(ValueError):
            return number_type(text)
    return text
