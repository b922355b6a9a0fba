"""Tokenizing text and rendering chats in the form that a model was trained on."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError
from ..types import Messages
from .escaping import Escaper

_SAMPLE = "the text of a message"


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Tokenize text with special tokens, without doubling a BOS that it already has, as a rendered chat does."""
    ids: list[int] = tokenizer(text)["input_ids"]
    first = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.cls_token_id
    if ids[:2] == [first, first] and tokenizer(text, add_special_tokens=False)["input_ids"][:2] != [first, first]:
        return ids[1:]
    return ids


def content_text(content: Any) -> str:
    """Return the text of a message's content, which is a string, a list of blocks or None."""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or ())


def ends_in_answer(messages: Messages) -> bool:
    """Return whether a chat's last message is the start of the assistant's answer."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


class ChatTemplate:
    """A tokenizer's chat template. `options` are keywords for `apply_chat_template`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._options = tokenizer, dict(options or {})

    @cached_property
    def escape(self) -> Escaper:
        """A function that makes text safe to put into a message."""
        return Escaper(self._tokenizer, self._options.get("chat_template") or self._tokenizer.chat_template)

    def prompt(self, messages: Messages, tools: Sequence[Any] = ()) -> str:
        """Render a chat up to where the model continues, in a new turn or in an answer that has been started.

        `tools` has the JSON schemas of those that the model may call.
        """
        # Given an empty list, Llama's template would describe how to call tools.
        options, render = self._options, partial(self.render, tools=list(tools)) if tools else self.render
        continues = options.get("continue_final_message", not options.get("add_generation_prompt"))
        # A last message of another role is continued only if both options ask for that.
        is_forced = options.get("continue_final_message") and options.get("add_generation_prompt") is False
        continues = (ends_in_answer(messages) or is_forced) and continues
        if continues and not content_text(messages[-1].get("content")) and len(messages[-1]) == 2 and messages[1:]:
            return render(messages[:-1], add_generation_prompt=True)  # An empty answer is a new turn.
        if continues:
            return render(messages, continue_final_message=continues)
        return render(messages, add_generation_prompt=options.get("add_generation_prompt", True))

    def render(self, messages: Messages, **ending: Any) -> str:
        """Render a chat. `ending` has keywords for `apply_chat_template`. By default, the last turn is closed."""
        if not (self._tokenizer.chat_template or self._options.get("chat_template")):
            raise InputError("The prompts are chat messages, but the tokenizer has no chat template.")
        try:
            return self._apply([self._in_known_form(message) for message in messages], **ending)
        except (TemplateError, ValueError) as error:
            raise InputError(f"The chat template refuses a chat: {str(error)[:300]}") from error

    @cached_property
    def turn_end(self) -> int | None:
        """Return the special token that closes the assistant's turn, or None if there is none."""
        try:
            text = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE}])
        except InputError:
            return None
        _, found, closing = text.rpartition(_SAMPLE)
        ids = self._tokenizer(closing.strip() if found else "", add_special_tokens=False)["input_ids"]
        return ids[-1] if ids and ids[-1] in self._tokenizer.get_added_vocab().values() else None

    def _in_known_form(self, message: dict[str, Any]) -> dict[str, Any]:
        """Convert a message's content to a string or to a list of parts, whichever the template accepts.

        Given the wrong form, a template prints nothing or prints the list.
        """
        content = message.get("content")
        if content is None or self._accepts[type(content) is list] or not any(self._accepts):
            return message
        return message | {"content": content_text(content) if self._accepts[0] else [{"type": "text", "text": content}]}

    @cached_property
    def _accepts(self) -> tuple[bool, bool]:
        """Return whether the template prints content that is a string, and content that is a list of parts."""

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
