"""Validating a row, and naming it in a message."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..config.limits import MAX_COLUMNS, check_columns, check_nesting
from ..errors import InputError
from ..types import Row
from .tokenizing import content_text

EMPTY_CHAT = [{"role": "user", "content": ""}]  # A row has this prompt if its environment gives all the text.
_EXCERPT_LENGTH = 200
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool")


def _prompt_problem(prompt: Any) -> str | None:
    """Return what is wrong with a prompt, or None if it is valid."""
    if prompt is None or (isinstance(prompt, str | list) and not prompt):
        return "the prompt is empty"
    text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=lambda _: "")
    if not text.isascii() and _LONE_SURROGATE.search(text):
        return "the prompt has half of a character, as when an emoji is cut in two"
    if isinstance(prompt, str):
        return None if prompt.strip() else "the prompt is empty"
    if not isinstance(prompt, list):
        return f"the prompt must be text or a list of messages, not {type(prompt).__name__}"
    for number, message in enumerate(prompt, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return f"message {number} needs a `role` and a `content`"
        role, content = message["role"], message.get("content")
        # Chat templates print such a role as it is, or drop the message.
        if role not in _ROLES and role.strip().lower() in _ROLES:
            return f"message {number} has the role {role!r}, which chat templates know as {role.strip().lower()!r}"
        if isinstance(content, list):
            if not all(map(_is_block, content)):
                return f"message {number} has a block that is neither text nor an image, and only those are supported"
        elif not isinstance(content, str) and not message.get("tool_calls"):
            return f"message {number} needs text as its `content`"
    return None


def _is_block(part: Any) -> bool:
    block_type = part.get("type") if isinstance(part, Mapping) else None
    return block_type == "image" or (block_type == "text" and isinstance(part.get("text"), str))


def check_row(row: Any, where: str) -> None:
    """Raise an `InputError` that starts with `where` unless `row` is a valid row with a text or chat prompt."""
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: a row must be a mapping with a `prompt`, not {type(row).__name__}.")
    if "prompt" not in row:
        raise InputError(f"{where}: there is no `prompt` among the columns {list(row)!s:.500}.")
    if len(row) > MAX_COLUMNS:
        # A row from a file has each column under two spellings.
        check_columns(len({str(name).strip().lower() for name in row}), where)
    check_nesting(row if isinstance(row, dict) else dict(row), where)
    if problem := _prompt_problem(row["prompt"]):
        raise InputError(f"{where}: {problem}.")


def text_of(value: Any) -> str:
    """Return the text of a prompt or a completion. For a chat, that is its last message's text."""
    return value if isinstance(value, str) else content_text(value[-1].get("content"))


def excerpt(value: Any) -> str:
    """Return the text of a prompt or a completion, shortened and quoted, with control characters escaped."""
    text = text_of(value)
    half = _EXCERPT_LENGTH // 2
    return repr(text if len(text) <= _EXCERPT_LENGTH else f"{text[:half]} ... {text[-half:]}")


def location_of(row: Row, where: str | None) -> str:
    """Return the prefix that names a row in an error message. The row's own location takes precedence."""
    where = getattr(row, "where", where)
    return f"{where}: " if where else ""


@contextmanager
def naming_row(row: Row, where: str | None = None) -> Iterator[None]:
    """Start the message of an `InputError` from inside with the row's location."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location_of(row, where)}{error}") from error.__cause__
