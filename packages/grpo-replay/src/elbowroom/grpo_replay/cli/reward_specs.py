r"""Resolving a reward from text: a built-in's name, `module.function`, `file.py:function` or `model:NAME`.

Keyword options follow in brackets, as in Python: `regex_format(pattern=r"\d+")`.
"""

import ast
import importlib
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import rewards
from ..config.options import close_match_hint
from ..data.cache import cached_value
from ..data.loading import LocatedRow, Rows
from ..errors import InputError
from ..rewards.functions import call_signature

_CALL = re.compile(r"(?P<name>.*?\w)\((?P<options>\s*(?:\w+\s*=.*)?)\)", re.DOTALL)


def load_reward(spec: Any, datasets: Sequence[Rows]) -> Callable[..., Any] | str:
    """Return the function or the reward model's name that `spec` names. A built-in is first tried on the data."""
    name, options = _name_and_options(spec)
    if name.startswith("model:"):
        return name.removeprefix("model:")
    if name in rewards.__all__:
        return _built_in(name, options, datasets)
    function = _imported(name)
    try:
        call_signature(function).bind_partial(**options)
    except TypeError as error:
        raise InputError(f"The reward `{name}` cannot take {list(options)}: {error}.") from None
    return partial(function, **options)


def _name_and_options(spec: Any) -> tuple[str, dict[str, Any]]:
    """Split a reward's text or YAML mapping into its name and its keyword options."""
    if isinstance(spec, Mapping) and isinstance(spec.get("name"), str):
        return spec["name"], {key: value for key, value in spec.items() if key != "name"}
    if not isinstance(spec, str):
        raise InputError(f"A reward is a name, or a mapping with a `name` and its options, not {spec!r}.")
    call = _CALL.fullmatch(spec.strip())
    if call is None:
        return spec.strip(), {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Accept "\d" outside a raw string.
            keywords = ast.parse(f"f({call['options']})", mode="eval").body.keywords  # type: ignore[attr-defined]
        return call["name"], {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):  # The parser's stack is small.
        raise InputError(f"The options in {spec!r:.200} must be Python literals, as in length(target=20).") from None


def _built_in(name: str, options: dict[str, Any], datasets: Sequence[Rows]) -> Callable[..., Any]:
    """Bind a built-in reward's options, and try it on the data so that it fails before training starts."""
    function = getattr(rewards, name)
    known = [p for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
    names = [parameter.name for parameter in known]
    for key in options.keys() - names:
        raise InputError(f"The reward `{name}` has no option `{key}`. It has {', '.join(names)}.")
    for parameter in known:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise InputError(f"The reward `{name}` needs an option: {name}({parameter.name}=...).")

    bound = partial(function, **options)
    column = options.get("column", "answer") if "column" in names else ""
    has_column = False
    for rows in datasets if column else ():
        version = getattr(rows, "cache_version", None)
        try_rows = partial(_try_on_rows, bound, name, column, rows)
        has_column |= cached_value((version, name, options), version, try_rows)
    if not has_column:
        _try(bound, name, {}, "")
    return bound


def _try_on_rows(reward: Callable[..., Any], name: str, column: str, rows: Iterable[LocatedRow]) -> bool:
    """Try a built-in reward on the answers in `column`, and return whether any row has that column."""
    has_column = False
    for row in rows:
        if column not in row:
            continue
        # Most answers are whole numbers, which need no second try.
        if not (has_column and re.fullmatch("-?[0-9]{1,100}", str(row[column]))):
            _try(reward, name, {column: [row[column]]}, f"{row.where}: ")
        has_column = True
        if name != "numeric_answer":  # The others take any answer.
            break
    return has_column


def _try(reward: Callable[..., Any], name: str, columns: dict[str, Any], where: str) -> None:
    """Call a built-in reward on an empty completion, and turn its error into an `InputError`."""
    try:
        reward(completions=[""], completion_ids=[[0]], **columns)
    except (ValueError, TypeError, re.error) as error:
        raise InputError(f"{where}The reward `{name}` cannot be used: {error}") from None


def _imported(name: str) -> Callable[..., Any]:
    """Import the function that `module.function` or `file.py:function` names."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or attribute == "py":
        raise InputError(
            f"There is no reward `{name}`.{close_match_hint(name, rewards.__all__)} Give one of "
            f"{', '.join(rewards.__all__)}, or module.function, file.py:function or model:NAME."
        )
    try:
        if source.endswith(".py"):
            module = _module_from_file(Path(source).expanduser().resolve())
        else:
            _make_importable(Path.cwd())
            module = importlib.import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f", at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"Could not import {source} for the reward `{name}`: {error!r}{where}") from error
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise InputError(f"{source} has no function `{attribute}`.{close_match_hint(attribute, vars(module))}")
    return function


@cache
def _module_from_file(path: Path) -> ModuleType:
    """Import a file once, so that the rewards in it share its state."""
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
