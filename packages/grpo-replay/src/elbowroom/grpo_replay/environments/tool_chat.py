"""Between tokens and messages in a chat with tools: reading the model's calls, and writing the tools' results."""

import json
import logging
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ..data.escaping import encode_escaped
from ..data.pictures import image_blocks, with_sources
from ..data.prompts import PromptCodec
from ..data.rows import naming_row
from ..data.tokenizing import ChatTemplate, content_text
from ..errors import InputError
from ..types import Images, Messages, Prompt, Reply
from .call_formats import CALL_FORMATS

logger = logging.getLogger(__name__)

_ARGUMENT, _RESULT = "the argument of a call", "the result of a call"
_PARSING_ERRORS = (ValueError, TypeError, KeyError, RecursionError)


class ToolChat:
    """A chat template's format for tools. Making one checks that the template can show calls and results.

    Attributes:
        stop_ids: The tokens that end a turn. The trainer adds the sampler's own.
        expects_images: Whether the run was set up for images, so that results may have them.
    """

    def __init__(self, tokenizer: Any, codec: PromptCodec, response_template: dict[str, Any] | None) -> None:
        self._tokenizer, self._codec = tokenizer, codec
        self._template: Any = response_template or getattr(tokenizer, "response_template", None)
        self._is_ours, self.stop_ids = self._template is None, set[int]()
        self._has_text_arguments = _needs_text_arguments(codec.template)
        self.expects_images, call = False, self._sample_call()
        result = {"role": "tool", "name": "sample", "content": _RESULT}
        if _RESULT not in self._render_results([result], codec.template)[1]:
            raise InputError("The chat template does not show a tool's result. Use one that was made for tools.")
        self._choose_format(call)

    def parse(self, turn: Sequence[int], before: Prompt | list[int], tools: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a turn as an assistant's message. One with a malformed call has its text, and no `tool_calls`.

        `before` is the prompt, or for a later turn the tokens of the tools' results.
        """
        codec = self._codec
        prefix = list(before.token_ids) if isinstance(before, Prompt) else before
        start = codec.start_of_answer(before) if isinstance(before, Prompt) else codec.opened_thinking(before)
        try:
            if self._is_ours:
                body = list(turn[:-1] if turn[-1] in self.stop_ids else turn)
                message = self._parse(self._template, body, start, tools)
            else:
                message = self._parse(self._template, list(turn), prefix, tools)
        except _PARSING_ERRORS:
            return {"role": "assistant", "content": codec.decode_text(start, turn)}
        return message

    def encode_results(self, results: Messages) -> Reply:
        """Return the tokens between the end of a turn of calls and the start of the model's next turn."""
        escape, images = self._codec.template.escape, None
        if image_blocks(results):
            _, text = self._render_results(self._escaped_with_images(results), self._codec.image_template)
            token_ids, images = self._read_images(results, text)
        else:
            escaped = [m | {"name": escape(m["name"]), "content": escape(content_text(m["content"]))} for m in results]
            ending, text = self._render_results(escaped, self._codec.template)
            # Tokenized alone, the text could gain a space at its start.
            before, whole = (encode_escaped(self._tokenizer, part) for part in (ending, ending + text))
            is_prefix = whole[: len(before)] == before
            token_ids = whole[len(before) :] if is_prefix else encode_escaped(self._tokenizer, text)
        # GLM's results open with the token at which the model has stopped.
        return Reply(token_ids[1:] if token_ids[0] in self.stop_ids else token_ids, images)

    def _escaped_with_images(self, results: Messages) -> Messages:
        """Return results as blocks, with placeholders for their pictures. Refuse them if the run cannot take those."""
        if self._codec.image_reader is None or not self.expects_images:
            reason = self._codec.image_obstacle or "the trainer expects none. Pass a processor as `processing_class`"
            raise InputError(f"A tool returned an image, but {reason}.")
        escape, escaped = self._codec.image_template.escape, list(map(dict, with_sources(results, ())))
        for message in escaped:
            message["name"] = escape(message["name"])
            blocks = [{"type": "text", "text": c}] if isinstance(c := message["content"], str) else c
            message["content"] = [b | {"text": escape(b["text"])} if "text" in b else b for b in blocks]
        return escaped

    def _read_images(self, results: Messages, text: str) -> tuple[list[int], Images]:
        reader, blocks = self._codec.image_reader, image_blocks(results)
        assert reader is not None
        if text.count(reader.placeholder) != len(blocks):
            raise InputError("A tool returned an image, but the chat template does not show one in a tool's result.")
        with naming_row({}, "A tool's result"):
            return reader.read(text, [block["image"] for block in blocks])

    def _render_results(self, results: Messages, template: ChatTemplate) -> tuple[str, str]:
        """Render a sample chat without and with the results. Return the end of its call, and what they add to that.

        Only the text after the call's argument is compared, as Qwen3's template drops the thinking of earlier turns.
        """
        chat, render = _sample_chat(results[0]["name"], self._has_text_arguments), template.render
        # Without an id, Gemma 4's template would match every result to this call, and give it the call's name.
        chat[1]["tool_calls"][0]["id"] = "sample000"
        ending = render(chat).partition(_ARGUMENT)[2].rstrip()
        _, found, text = render(chat + results, add_generation_prompt=True).partition(_ARGUMENT + ending)
        if not found:
            raise InputError(
                "The chat template changes a turn of calls once results follow it, so a rollout's tokens cannot be "
                "added to. Use a template whose earlier turns stay as they are."
            )
        return ending, text

    def _sample_call(self) -> str:
        """Return the text of a turn in which the model calls a tool."""
        chat, render = _sample_chat("sample", self._has_text_arguments), self._codec.template.render
        text = render(chat)
        if _ARGUMENT not in text:
            raise InputError(
                "The chat template does not show tool calls, so the model cannot use tools. Set the tokenizer's "
                "`chat_template` to one that does."
            )
        prompt, whole = (
            encode_escaped(self._tokenizer, t) for t in (render(chat[:1], add_generation_prompt=True), text)
        )
        shared = sum(takewhile(bool, map(int.__eq__, prompt, whole)))
        return str(self._tokenizer.decode(whole[shared:], clean_up_tokenization_spaces=False)).rstrip()

    def _choose_format(self, call: str) -> None:
        """Find which of our formats reads the template's own call. It is used unless a response template was given."""
        vocabulary = self._tokenizer.get_added_vocab()
        bare = call.removesuffix(self._codec.turn_end_text or "")
        for template, stop in CALL_FORMATS.values():
            if self._reads(template, bare.removesuffix(stop or "")):
                self._template = self._template or template
                self.stop_ids.update([vocabulary[stop]] if stop in vocabulary else [])
                break
        if self._template is None:
            raise InputError(
                f"The chat template writes a tool call as {call!r:.300}, which is none of the formats that we read: "
                f"{', '.join(CALL_FORMATS)}. Give a `response_template` for it."
            )
        if not self._is_ours:
            try:
                self._tokenizer.get_response_parser(self._template, prefix="")
            except (ValueError, TypeError) as error:
                raise InputError(f"The response template cannot be used: {error}") from error
            if not self._reads(self._template, call):
                logger.warning("The response template finds no call in the chat template's own %.300r.", call)

    def _reads(self, template: dict[str, Any], call: str) -> bool:
        try:
            message = self._parse(template, call, "", [])
            return bool(message.get("tool_calls") == _sample_chat("sample")[1]["tool_calls"])
        except _PARSING_ERRORS:
            return False

    def _parse(self, template: Any, turn: str | list[int], prefix: str | list[int], tools: Any) -> dict[str, Any]:
        """Parse a turn, and raise one of `_PARSING_ERRORS` if a call in it is malformed."""
        parsed = self._tokenizer.parse_response(turn, template, prefix=prefix, tools=tools) if turn else {}
        content = (parsed.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
        message = {"role": "assistant", **parsed, "content": content}
        if parsed.get("tool_calls"):
            message["tool_calls"] = list(map(_checked_call, parsed["tool_calls"]))
        return message


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("A call has no name.")
    arguments = {} if function.get("arguments") is None else function["arguments"]
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _needs_text_arguments(template: ChatTemplate) -> bool:
    """Tell whether a template takes a call's arguments only as JSON text, as DeepSeek V3's does."""
    try:
        template.render(_sample_chat("sample"))
    except TypeError:
        return True
    return False


def _sample_chat(name: str, has_text_arguments: bool = False) -> Messages:
    arguments = json.dumps({"text": _ARGUMENT}) if has_text_arguments else {"text": _ARGUMENT}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
