r"""Resolving the user's own code from text: `module.name` or `file.py:name`.

Keyword options follow in brackets, as in Python: `regex_format(pattern=r"\d+")`.
"""

import ast
import importlib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ..config.options import close_match_hint
from ..errors import InputError
from ..rewards.functions import call_signature

_CALL = re.compile(r"(?P<name>.*?\w)\((?P<options>\s*(?:\w+\s*=.*)?)\)", re.DOTALL)
_NAMED = re.compile(r"\s*(?P<name>[\w.-]+)=(?P<spec>.*)", re.DOTALL)


def load_callable(spec: Any, role: str) -> Callable[..., Any]:
    """Import what `spec` names, with its options bound. `role` says what it is for, as in "tool"."""
    name, options = name_and_options(spec, role)
    function = _imported(name, role)
    if options and role == "tool":
        raise InputError(f"The tool `{name}` cannot take options, as the model gives all its arguments.")
    try:
        call_signature(function).bind_partial(**options)
    except TypeError as error:
        raise InputError(f"The {role} `{name}` cannot take {list(options)}: {error}.") from None
    return partial(function, **options) if options else function


def load_environments(specs: Sequence[Any]) -> Callable[[], Any] | dict[str, Callable[[], Any]]:
    """Return the factory that one spec names, or a mapping of factories from specs of the form `NAME=SPEC`."""
    named = [match for spec in specs if isinstance(spec, str) and (match := _NAMED.fullmatch(spec))]
    if len(specs) == 1 and not named:
        return load_callable(specs[0], "environment")
    if len({match["name"] for match in named}) < len(specs):
        raise InputError("Give each of several environments a name of its own, as in game=envs.py:Game.")
    return {match["name"]: load_callable(match["spec"], "environment") for match in named}


def name_and_options(spec: Any, role: str) -> tuple[str, dict[str, Any]]:
    """Split a spec, which is text or a YAML mapping, into its name and its keyword options."""
    if isinstance(spec, Mapping) and isinstance(spec.get("name"), str):
        return spec["name"], {key: value for key, value in spec.items() if key != "name"}
    if not isinstance(spec, str):
        raise InputError(f"Each {role} is a name, or a mapping with a `name` and its options, not {spec!r}.")
    call = _CALL.fullmatch(spec.strip())
    if call is None:
        return spec.strip(), {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Accept "\d" outside a raw string.
            keywords = ast.parse(f"f({call['options']})", mode="eval").body.keywords  # type: ignore[attr-defined]
        return call["name"], {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):  # The parser's stack is small.
        raise InputError(f"The options in {spec!r:.200} must be Python literals, as in length(target=20).") from None


def source_and_attribute(name: str) -> tuple[str, str]:
    """Split a name into its module or file, which is empty if it has none, and the attribute."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    return ("", name) if attribute == "py" else (source, attribute)


def _imported(name: str, role: str) -> Callable[..., Any]:
    """Import the function or class that `module.function` or `file.py:function` names."""
    source, attribute = source_and_attribute(name)
    if not source:
        raise InputError(f"There is no {role} `{name}`. Give module.name or file.py:name.")
    try:
        if source.endswith(".py"):
            module = _module_from_file(Path(source).expanduser().resolve())
        else:
            _make_importable(Path.cwd())
            module = importlib.import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f", at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"Could not import {source} for the {role} `{name}`: {error!r}{where}") from error
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{source} has no function `{attribute}`.{close_match_hint(attribute, vars(module))}")
    return function


@cache
def _module_from_file(path: Path) -> ModuleType:
    """Import a file once, so that the rewards, tools and environments in it share its state."""
    _make_importable(path.parent)
    spec = spec_from_file_location(f"elbowroom_reward_{len(sys.modules)}_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # It goes last, so that a file there cannot shadow a library.
