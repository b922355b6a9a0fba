"""The options of a command, from a YAML file, flags or both."""

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import yaml

from ..config import GRPOConfig
from ..config.grpo_config import OPTIONS
from ..config.trl_options import ABSENT, no_such_option
from ..config.validation import scaling_name
from ..errors import InputError, OptionErrors
from .job import JOB_OPTIONS, Job
from .recipes import RECIPE_KEYS, Entry, translate
from .yaml_text import parse_yaml, read_yaml

logger = logging.getLogger(__name__)

_ALL_OPTIONS = JOB_OPTIONS | OPTIONS
_SHORT_NAMES = {
    "model": "model_name_or_path",
    "dataset": "dataset_name",
    "eval_dataset": "eval_dataset_name",
    "reward": "reward_funcs",
    "tool": "tools",
    "environment": "environment_factory",
}
_KNOWN_NAMES = [*_ALL_OPTIONS, *_SHORT_NAMES]
_SWITCH_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the YAML file argument, a flag for every option, and hidden flags for other tools' options that we lack."""
    parser.add_argument("config_file", nargs="?", metavar="FILE.yaml", help="Options by name. Flags override them.")
    parser.add_argument("--config", metavar="FILE.yaml", help="Another way to give FILE.yaml.")
    for title, options in (("model, data and rewards", JOB_OPTIONS), ("training", OPTIONS)):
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
    for name in (*ABSENT, *RECIPE_KEYS):
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, nargs="?", const="true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def with_dashes(argument: str) -> str:
    """Replace the underscores in a flag's name with dashes, so that TRL's spelling works too."""
    flag, equals, value = argument.partition("=")
    return f"{flag.replace('_', '-')}{equals}{value}" if flag.startswith("--") else argument


def resolve_options(
    flags: dict[str, Any], unknown: Sequence[str], required: Sequence[str], defaults: Mapping[str, Any] | None = None
) -> tuple[Job, GRPOConfig]:
    """Merge the parsed flags over the YAML file's options, and those over `defaults`. One error names every fault.

    `unknown` has the arguments that the parser did not take, and `required` the short names of what must be given.
    """
    if unknown and not Path(flags["config_file"] or "").expanduser().is_file():
        flags["config_file"] = None  # It is the value of an unknown flag.
    files = [name for name in (flags.pop("config_file"), flags.pop("config")) if name]
    for items in flags.values():  # A flag that takes a list also swallows a file that follows it.
        if isinstance(items, list) and len(items) > 1 and items[-1].lower().endswith((".yaml", ".yml")):
            files.append(items.pop())
    if len(files) > 1:
        raise InputError(f"Give one YAML file, not {' and '.join(files)}.")
    in_file, is_axolotl = _entries_in(Path(files[0]).expanduser()) if files else ([], False)
    values, places, faults = dict(defaults or {}), dict[str, str](), list(_unknown_flags(unknown))
    recipes = translate(in_file, [Entry(*flag) for flag in flags.items()], is_axolotl)
    for recipe in recipes:
        values = recipe.defaults | values | {name: _from_text(name, value) for name, value, _ in recipe.entries}
        places |= {entry.name: entry.where for entry in recipe.entries}
        faults += recipe.faults + list(_repeats(recipe.entries))

    faults += [no_such_option(name, _KNOWN_NAMES) for name in values if name not in (*_ALL_OPTIONS, *ABSENT)]
    faults += _missing(values, required)
    job = _job(values, faults)
    try:
        config = GRPOConfig(**{name: value for name, value in values.items() if name in (*OPTIONS, *ABSENT)})
    except InputError as error:
        faults += error.args
    if faults:
        raise OptionErrors(*(_located(fault, places) for fault in faults))
    for recipe in recipes:
        os.environ.update(recipe.variables)
    if (needless := [name for recipe in recipes for name in recipe.needless]) and config.process_index == 0:
        logger.warning("These keys are needless here, and change nothing: %s.", ", ".join(needless))
    return job, config


def _unknown_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Explain the arguments that the parser does not know. The values after such a flag need no message."""
    if arguments and not arguments[0].startswith("--"):
        yield f"{arguments[0]!r} belongs to no option."
    for flag in (argument for argument in arguments if argument.startswith("--")):
        yield no_such_option(flag[2:].partition("=")[0].replace("-", "_"), _KNOWN_NAMES)


def _repeats(entries: Sequence[Entry]) -> Iterator[str]:
    seen = set()
    for name, _, where in entries:
        if name in seen:
            yield f"{where}`{name}` is set twice."
        seen.add(name)


def _missing(values: Mapping[str, Any], required: Sequence[str]) -> Iterator[str]:
    """An environment may have its own tasks and its own reward."""
    for short in required[:1] if values.get("environment_factory") else required:
        stand_in = {"reward": "reward_model_name_or_path", "dataset": "eval_dataset_name"}.get(short, "")
        if not (values.get(_SHORT_NAMES[short]) or values.get(stand_in)):
            yield f"Give --{short}, or `{short}` in the YAML file."


def _job(values: Mapping[str, Any], faults: list[str]) -> Job:
    """Make the job from its share of the values, and add what is wrong with those to `faults`."""
    job = Job()
    for name in (name for name in values if name in JOB_OPTIONS):
        try:
            setattr(job, name, JOB_OPTIONS[name].checked(values[name]))
        except InputError as error:
            faults.append(str(error))
    if job.load_in_4bit and job.load_in_8bit:
        faults.append("Set `load_in_4bit` or `load_in_8bit`, not both.")
    has_lora_options = job.use_dora or job.use_rslora or any(name.startswith("lora_") for name in values)
    if job.use_peft is None:
        job.use_peft = has_lora_options or job.load_in_4bit or job.load_in_8bit
    elif has_lora_options and not job.use_peft:
        logger.warning("`use_peft` is off, so the LoRA options change nothing.")
    return job


def _located(fault: str, places: Mapping[str, str]) -> str:
    """Start a message with the line of the first option that it names, if that is from the file."""
    named = re.match(r"[^`:]*`(\w+)`", fault)
    return f"{places.get(named[1], '')}{fault}" if named and ", line " not in named[0] else fault


def _entries_in(path: Path) -> tuple[list[Entry], bool]:
    """Read a YAML file's entries, and tell whether it is axolotl's. Those of its `trl` section join the others."""
    document, values = read_yaml(path)
    if document is None or values is None:
        return [], False
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `option: value`.")

    def entries(mapping: Any, parsed: dict[Any, Any]) -> Iterator[Entry]:
        for key, node in mapping.value:
            name = str(key.value).replace("-", "_")
            # A plain value is read as its flag would be. YAML alone takes 1e-5 for text, and `no` for false.
            is_plain = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
            value = node.value if is_plain else parsed.get(key.value)
            if name == "trl" and isinstance(value, dict):
                yield from entries(node, value)
            else:
                yield Entry(_SHORT_NAMES.get(name, name), value, f"{path}, line {key.start_mark.line + 1}: ")

    return list(entries(document, values)), bool(values.keys() & {"trl", "rl", "base_model"})


def _from_text(name: str, value: Any) -> Any:
    """Convert text to the option's type. Text that does not fit is returned for the option's check to refuse."""
    if name not in _ALL_OPTIONS:
        with contextlib.suppress(yaml.YAMLError):
            return parse_yaml(value, f"`{name}`") if isinstance(value, str) else value
        return value
    types = _ALL_OPTIONS[name].types
    if list in types and value is not None:
        items = value if isinstance(value, list) else [value]
        if name == "optim_target_modules" and len(items) == 1:  # One name is a pattern, or "all-linear".
            return items[0]
        if name.startswith("lora_"):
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
