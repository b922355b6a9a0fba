"""Encoding prompts as tokens, and decoding completions for reward functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import InputError
from ..types import Messages, Prompt, Row
from .escaping import encode_escaped
from .image_reader import ImageReader
from .pictures import chat_with_images, image_blocks, open_picture, with_sources
from .rows import excerpt, location_of, naming_row, text_of
from .thinking import TextWithThinking, after_thinking, opened_thinking
from .tokenizing import ChatTemplate, encode_text, ends_in_answer

LONG_TEXT = 2**16  # A tokenizer is given at most this many characters at once.
_TOKENS_AT_A_CUT = 32  # Cutting a text, and the tokenizer's special tokens, change its count by at most this.
_LONGEST_TOKEN = 32  # On average, no text has more characters in a token.
_MARKER_TOKENS = 16  # Every thinking marker at a prompt's end fits in this many tokens.


@dataclass(frozen=True)
class ToolSchemas:
    """The JSON schemas of the tools that prompts describe, by the environment's name. None names the only one."""

    by_environment: Mapping[str | None, list[dict[str, Any]]]

    def name_for(self, row: Row) -> str | None:
        """Return the name of a row's environment, or raise an `InputError` if it names none."""
        if None in self.by_environment:
            return None
        if not isinstance(name := row.get("environment"), str) or name not in self.by_environment:
            raise InputError(f"Its `environment` is {name!r:.100}, which is not one of {list(self.by_environment)}.")
        return name


class PromptCodec:
    """Encodes rows as prompt tokens, and decodes completion tokens for reward functions.

    `images` reads the rows' images, or says why the run cannot have any.

    Attributes:
        context: The model's context length in tokens, or None if it has no limit.
        max_length: A longer prompt keeps this many of its last tokens. None cuts nothing.
        template: The tokenizer's chat template.
    """

    def __init__(
        self,
        tokenizer: Any,
        template_options: Mapping[str, Any] | None,
        context: int | None,
        tools: ToolSchemas | None = None,
        images: ImageReader | str = "the model reads only text",
        max_length: int | None = None,
    ) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self.image_reader = None if isinstance(images, str) else images
        self.image_obstacle = images if isinstance(images, str) else None
        self._template_options = dict(template_options or {})
        self.template = ChatTemplate(tokenizer, template_options)
        self.context, self.max_length = context, max_length

    @property
    def turn_end_text(self) -> str | None:
        """Return the text of the token that ends the assistant's turn in a rendered chat, if there is one."""
        token = self.template.turn_end
        return None if token is None else str(self._tokenizer.convert_ids_to_tokens(token))

    def identity(self) -> object:
        """Return everything that a prompt's tokens depend on, except the vocabulary's entries."""
        tokenizer = self._tokenizer
        vocabulary = type(tokenizer).__name__, tokenizer.name_or_path, len(tokenizer), tokenizer.all_special_ids
        sees = self.image_reader is not None
        limits = self.context, self.max_length
        return vocabulary, tokenizer.chat_template, self._template_options, limits, self._tools, sees

    def render(self, row: Row, where: str | None = None) -> str:
        """Return a row's prompt as the text that the model reads. `where` names the row in errors."""
        prompt = row["prompt"]
        with naming_row(row, where):
            tools = self._tools.by_environment[self._tools.name_for(row)] if self._tools else []
            if isinstance(prompt, str) and self._tools:
                raise InputError("Tools and environments need chat messages as the prompt, and this one is text.")
            if (chat := self.chat_with_images(row)) is None:
                return prompt if isinstance(prompt, str) else self.template.prompt(prompt, tools)
            assert self.image_reader is not None
            text, placeholder = (
                self.image_template.prompt(with_sources(chat, ()), tools),
                self.image_reader.placeholder,
            )
            if text.count(placeholder) != len(image_blocks(chat)):
                raise InputError(
                    f"It has {len(image_blocks(chat))} images, and its rendered chat has {placeholder} "
                    f"{text.count(placeholder)} times. The chat template writes that, so leave it out of the text."
                )
            return text

    def chat_with_images(self, row: Row) -> Messages | None:
        """Return a row's chat with each of its images in a block, or None if it has none."""
        # In the command line's data, only a flag makes a column of text into images.
        chat = chat_with_images(row, reads_file_names=self.image_reader is not None and not hasattr(row, "where"))
        if chat is not None and self.image_reader is None:
            raise InputError(f"It has an image, but {self.image_obstacle}.")
        return chat

    def read_images(self, row: Row, where: str | None = None) -> Prompt | None:
        """Decode and process a row's images, and return its prompt with their tokens. Return None if it has none."""
        text = self.render(row, where)
        if self.image_reader is None or (chat := self.chat_with_images(row)) is None:
            return None
        with naming_row(row, where):
            ids, images = self.image_reader.read(text, [open_picture(block["image"]) for block in image_blocks(chat)])
        self._check_room(len(ids), str(len(ids)), row, where)
        if self.max_length and len(ids) > self.max_length:
            raise InputError(
                f"{location_of(row, where)}The prompt has {len(ids)} tokens with its images, and such a prompt cannot "
                "be cut. Raise `max_prompt_length`, or leave it out."
            )
        return Prompt(row, tuple(ids), images=images)

    @cached_property
    def image_template(self) -> ChatTemplate:
        """The processor's chat template. The tokenizer's may know only text."""
        assert self.image_reader is not None
        own = {"chat_template": self.image_reader.processor.chat_template}
        return ChatTemplate(self._tokenizer, own | self._template_options)

    def count_tokens(self, texts: Sequence[str], add_special_tokens: bool) -> list[int]:
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
        return list(map(len, self._tokenizer(list(texts), **options)["input_ids"])) if texts else []

    def encode(self, row: Row, where: str | None = None) -> Prompt:
        """Tokenize a row's prompt. Raise an `InputError` naming `where` if it has no tokens or fills the context."""
        text, location = self.render(row, where), location_of(row, where)
        if self.max_length:
            text = text[-max(LONG_TEXT, _LONGEST_TOKEN * self.max_length) :]
        if len(text) > LONG_TEXT:
            self.bound_tokens(text, row, where)
        ids = self._text_ids(text) if isinstance(row["prompt"], str) else self._bare_ids(text)
        ids = ids[-self.max_length :] if self.max_length else ids
        if not ids:
            raise InputError(f"{location}The prompt {excerpt(row['prompt'])} has no tokens.")
        self._check_room(len(ids), str(len(ids)), row, where)
        return Prompt(row, tuple(ids))

    def bound_tokens(self, text: str, row: Row, where: str | None) -> int:
        """Return an upper bound on a long text's token count. Raise as soon as it surely exceeds the context.

        A tokenizer needs 200 bytes of memory for each character of its input, so it gets one piece at a time.
        """
        if self.max_length and self.max_length < (self.context or math.inf):
            return self.max_length
        total = error = 0
        for start in range(0, len(text), LONG_TEXT):
            total += self.count_tokens([text[start : start + LONG_TEXT]], add_special_tokens=False)[0]
            error += _TOKENS_AT_A_CUT
            self._check_room(total - error, f"over {total - error}", row, where)
        return total + error

    def _check_room(self, tokens: int, amount: str, row: Row, where: str | None) -> None:
        if self.context is not None and tokens >= self.context:
            raise InputError(
                f"{location_of(row, where)}The prompt {excerpt(row['prompt'])} has {amount} tokens, which leaves no "
                f"room in the model's context of {self.context}."
            )

    def matches_tokens(self, row: Row, token_ids: list[int]) -> bool:
        """Return whether a checkpoint's tokens match a row. Older checkpoints hold the tokenizer's raw output."""
        if list(self.encode(row).token_ids) == token_ids:
            return True
        if isinstance(prompt := row["prompt"], str):
            return bool(self._tokenizer(prompt)["input_ids"] == token_ids)
        options = {"add_generation_prompt": True, **self._template_options, "tokenize": False}
        return self._bare_ids(self._tokenizer.apply_chat_template(prompt, **options)) == token_ids

    def decode(self, prompt: Prompt, token_ids: Sequence[int]) -> str | Messages:
        """Decode a completion for rewards: text for a text prompt, and one assistant message for a chat."""
        text = self.decode_text(self.start_of_answer(prompt), token_ids)
        if isinstance(prompt.row["prompt"], str):
            return text
        return [self._parsed(prompt, token_ids) or {"role": "assistant", "content": text}]

    def decode_text(self, start: str, token_ids: Sequence[int]) -> str:
        """Decode a turn without special tokens. `start` is the part of the answer that came before it."""
        text: str = self._tokenizer.decode(list(token_ids), skip_special_tokens=True)
        marked = start + self._tokenizer.decode(list(token_ids))
        if (answer := after_thinking(marked)) != marked:
            text = TextWithThinking(text)
            text.answer = self._tokenizer.decode(self._bare_ids(answer), skip_special_tokens=True)
        return text

    def stop_ids(self, model: Any, chat: bool) -> set[int]:
        """Return the EOS tokens of the model and the tokenizer, and for a `chat` the end-of-turn token too."""
        declared = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ids = {self._tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
        if chat:
            ids.add(self.template.turn_end)
        return {token for token in ids if token is not None}

    def _text_ids(self, text: str) -> list[int]:
        """Tokenize a text prompt without an added EOS, which would tell the model that the text is over."""
        ids, ending = encode_text(self._tokenizer, text), [self._tokenizer.eos_token_id]
        adds_eos = ids[-1:] == ending and self._tokenizer("a")["input_ids"][-1:] == ending
        return ids[:-1] if adds_eos else ids

    def _bare_ids(self, text: str) -> list[int]:
        return encode_escaped(self._tokenizer, text)

    def start_of_answer(self, prompt: Prompt) -> str:
        """Return the part of the answer that is in the prompt, as far as it can open or close thinking."""
        chat = prompt.row["prompt"]
        started = text_of(chat) if not isinstance(chat, str) and ends_in_answer(chat) else ""
        return started + self.opened_thinking(prompt.token_ids)

    def opened_thinking(self, token_ids: Sequence[int]) -> str:
        """Return the marker that opens thinking, if the tokens end with one, or else ""."""
        return opened_thinking(self._tokenizer.decode(list(token_ids[-_MARKER_TOKENS:])))

    def _parsed(self, prompt: Prompt, token_ids: Sequence[int]) -> dict[str, Any] | None:
        """Parse a completion into reasoning and content. Return None if the tokenizer cannot parse it."""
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
