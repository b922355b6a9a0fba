"""Resolving a reward from text: a built-in's name, `model:NAME`, or the user's own function."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from .. import rewards
from ..config.options import close_match_hint
from ..data.cache import cached_value
from ..data.loading import LocatedRow, Rows
from ..errors import InputError
from .recipe_rewards import RECIPE_REWARDS
from .specs import load_callable, name_and_options, source_and_attribute


def load_reward(spec: Any, datasets: Sequence[Rows]) -> Callable[..., Any] | str:
    """Return the function or the reward model's name that `spec` names. A built-in is first tried on the data."""
    name, options = name_and_options(spec, "reward")
    if name.startswith("model:"):
        return name.removeprefix("model:")
    if name in rewards.__all__:
        return _built_in(name, options, datasets)
    if name in RECIPE_REWARDS and not options:
        if "accuracy" in name:
            _built_in("math_answer", {"column": "solution"}, datasets)
        return RECIPE_REWARDS[name]
    if not source_and_attribute(name)[0]:
        raise InputError(
            f"There is no reward `{name}`.{close_match_hint(name, rewards.__all__)} Give one of "
            f"{', '.join(rewards.__all__)}, or module.function, file.py:function or model:NAME."
        )
    return load_callable(spec, "reward")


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
