"""From text or a chat to the tokens that a model was trained to read."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError
from ..types import Messages

_SAMPLE = "the text of a message"


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's special tokens, but for a first one that the text has already, as a rendered chat does."""
    ids: list[int] = tokenizer(text)["input_ids"]
    first = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.cls_token_id
    if ids[:2] == [first, first] and tokenizer(text, add_special_tokens=False)["input_ids"][:2] != [first, first]:
        return ids[1:]
    return ids


def content_text(content: Any) -> str:
    """A message's content is text, a list of text parts, or None."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content or ())


def ends_in_answer(messages: Messages) -> bool:
    """Whether the last message is the start of the assistant's answer."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


class ChatTemplate:
    """A tokenizer's chat template. `options` are keywords for `apply_chat_template`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._options = tokenizer, dict(options or {})

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.chat_template or self._options.get("chat_template"))

    def prompt(self, messages: Messages) -> str:
        """The chat, up to where the model goes on: in a new turn, or in an answer that has been started."""
        asked = self._options
        continues = ends_in_answer(messages) and asked.get(
            "continue_final_message", not asked.get("add_generation_prompt")
        )
        if asked.get("continue_final_message") and asked.get("add_generation_prompt") is False:
            continues = asked["continue_final_message"]  # whoever's the last message is
        if continues and not content_text(messages[-1].get("content")) and len(messages[-1]) == 2 and messages[1:]:
            return self.render(messages[:-1], add_generation_prompt=True)  # An empty answer is a new turn.
        if continues:
            return self.render(messages, continue_final_message=continues)
        return self.render(messages, add_generation_prompt=asked.get("add_generation_prompt", True))

    def render(self, messages: Messages, **ending: Any) -> str:
        """`ending` is how the text ends. By default, the last turn is closed."""
        if not self.exists:
            raise InputError("The prompts are chat messages, but the tokenizer has no chat template.")
        try:
            return self._apply([self._in_known_form(message) for message in messages], **ending)
        except (TemplateError, ValueError) as error:
            raise InputError(f"The chat template refuses a chat: {str(error)[:300]}") from error

    @cached_property
    def turn_end(self) -> int | None:
        """The special token that closes the assistant's turn, if there is one."""
        if not self.exists:
            return None
        try:
            text = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE}])
        except InputError:
            return None
        _, found, closing = text.rpartition(_SAMPLE)
        ids = self._tokenizer(closing.strip() if found else "", add_special_tokens=False)["input_ids"]
        return ids[-1] if ids and ids[-1] in self._tokenizer.get_added_vocab().values() else None

    def _in_known_form(self, message: dict[str, Any]) -> dict[str, Any]:
        """Some templates take only text, and others only parts. Given the other form, they print nothing or a list."""
        content = message.get("content")
        if content is None or self._takes[type(content) is list] or not any(self._takes):
            return message
        return message | {"content": content_text(content) if self._takes[0] else [{"type": "text", "text": content}]}

    @cached_property
    def _takes(self) -> tuple[bool, bool]:
        """Whether it prints a content that is text, and one that is a list of parts."""

        def prints(content: Any) -> bool:
            try:
                text = self._apply([{"role": "user", "content": content}], add_generation_prompt=True)
            except (TemplateError, TypeError, ValueError):
                return False
            return _SAMPLE in text and "'type'" not in text

        return prints(_SAMPLE), prints([{"type": "text", "text": _SAMPLE}])

    def _apply(self, messages: Messages, **ending: Any) -> str:
        closed = {"add_generation_prompt": False, "continue_final_message": False, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **self._options | closed | ending))
