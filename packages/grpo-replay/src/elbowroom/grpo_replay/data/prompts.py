"""Between rows and tokens: checking prompts, encoding them, and decoding completions for rewards."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..types import InputError, Messages, Prompt, Row
from .thinking import UnfinishedThinking, ends_in_thinking, opened_thinking
from .tokenizing import ChatTemplate, content_text, encode_text, ends_in_answer

_EXCERPT_LENGTH = 200
_MARKER_TOKENS = 16  # at a prompt's end, which is more than any marker of thinking takes
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool")


def prompt_fault(prompt: Any) -> str | None:
    """What is wrong with a prompt, if anything."""
    if prompt is None or (isinstance(prompt, str | list) and not prompt):
        return "the prompt is empty"
    if _HALF_CHARACTER.search(
        prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
    ):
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
            if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
                return f"message {number} holds more than text, and only text is supported"
        elif not isinstance(content, str) and not message.get("tool_calls"):
            return f"message {number} needs text as its `content`"
    return None


def check_row(row: Any, where: str) -> None:
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: a row must be a mapping with a `prompt`, not {type(row).__name__}.")
    if "prompt" not in row:
        raise InputError(f"{where}: there is no `prompt` among the columns {list(row)}.")
    if fault := prompt_fault(row["prompt"]):
        raise InputError(f"{where}: {fault}.")
    for column in ("image", "images"):
        if row.get(column) is not None and not isinstance(row[column], str):
            raise InputError(f"{where}: it has `{column}`, and only text is supported.")


def text_of(value: Any) -> str:
    """The text of a prompt or a completion: itself, or its last message's."""
    return value if isinstance(value, str) else content_text(value[-1].get("content"))


def excerpt(value: Any) -> str:
    """That text, short and quoted, with control characters escaped."""
    text = text_of(value)
    half = _EXCERPT_LENGTH // 2
    return repr(text if len(text) <= _EXCERPT_LENGTH else f"{text[:half]} ... {text[-half:]}")


class PromptCodec:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None, context: int | None) -> None:
        self._tokenizer = tokenizer
        self._template_options = dict(template_options or {})
        self._template = ChatTemplate(tokenizer, template_options)
        self._context = context

    def most_tokens(self, rows: Sequence[Row]) -> int:
        return max((len(self.encode(row).token_ids) for row in rows), default=1)

    def encode(self, row: Row) -> Prompt:
        prompt, where = row["prompt"], f"{row.where}: " if hasattr(row, "where") else ""
        try:
            ids = self._text_ids(prompt) if isinstance(prompt, str) else self._bare_ids(self._template.prompt(prompt))
        except InputError as error:
            raise InputError(f"{where}{error}") from error.__cause__
        if not ids:
            raise InputError(f"{where}The prompt {excerpt(prompt)} has no tokens.")
        if self._context is not None and len(ids) >= self._context:
            raise InputError(
                f"{where}The prompt {excerpt(prompt)} has {len(ids)} tokens, which leaves no room in the model's "
                f"context of {self._context}."
            )
        return Prompt(row, tuple(ids))

    def could_give(self, row: Row, token_ids: list[int]) -> bool:
        """Whether a checkpoint's tokens are this row's. Older ones have a prompt just as the tokenizer gives it."""
        if list(self.encode(row).token_ids) == token_ids:
            return True
        if isinstance(prompt := row["prompt"], str):
            return bool(self._tokenizer(prompt)["input_ids"] == token_ids)
        options = {"add_generation_prompt": True, **self._template_options, "tokenize": False}
        return self._bare_ids(self._tokenizer.apply_chat_template(prompt, **options)) == token_ids

    def decode(self, prompt: Prompt, token_ids: Sequence[int]) -> str | Messages:
        """A completion as rewards take it: text for a text prompt, one assistant message for a chat."""
        text: str = self._tokenizer.decode(list(token_ids), skip_special_tokens=True)
        if ends_in_thinking(self._start_of_answer(prompt) + self._tokenizer.decode(list(token_ids))):
            text = UnfinishedThinking(text)
        if isinstance(prompt.row["prompt"], str):
            return text
        return [self._parsed(prompt, token_ids) or {"role": "assistant", "content": text}]

    def stop_ids(self, model: Any, chat: bool, rows: Sequence[Row] = ()) -> set[int]:
        """Every token that the model, the tokenizer or the chat template ends a completion with.

        The template's counts with `chat`, or if one of `rows` is a chat that has been rendered to text.
        """
        declared = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ids = {self._tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
        turn_end = self._template.turn_end
        if turn_end not in ids and (chat or any(turn_end in self.encode(row).token_ids for row in rows)):
            ids.add(turn_end)
        return {token for token in ids if token is not None}

    def _text_ids(self, text: str) -> list[int]:
        """A tokenizer that ends each text with EOS would tell the model that the prompt is all there is."""
        ids, ending = encode_text(self._tokenizer, text), [self._tokenizer.eos_token_id]
        adds_eos = ids[-1:] == ending and self._tokenizer("a")["input_ids"][-1:] == ending
        return ids[:-1] if adds_eos else ids

    def _bare_ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return ids

    def _start_of_answer(self, prompt: Prompt) -> str:
        """What the prompt has of the answer, as far as it bears on thinking."""
        chat = prompt.row["prompt"]
        started = text_of(chat) if not isinstance(chat, str) and ends_in_answer(chat) else ""
        return started + opened_thinking(self._tokenizer.decode(list(prompt.token_ids[-_MARKER_TOKENS:])))

    def _parsed(self, prompt: Prompt, token_ids: Sequence[int]) -> dict[str, Any] | None:
        """The message with its reasoning set apart, where the tokenizer knows how and the text allows."""
        if getattr(self._tokenizer, "response_template", None) is None:
            return None
        try:
            message = self._tokenizer.parse_response(list(token_ids), prefix=list(prompt.token_ids))
        except (ValueError, TypeError):
            return None
        if not message:
            return None
        content = (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
        return {"role": "assistant", **message, "content": content}
