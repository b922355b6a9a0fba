"""Keeping text from outside, such as a tool's result, from being tokenized as the chat's own control tokens."""

import re
import secrets
from typing import Any

# This marks a place in a rendered chat where the tokenizer must start again. It is random, so no text has it, and it
# is letters and digits, so a template prints it as it is.
CUT = f"cut{secrets.token_hex(16)}"


class Escaper:
    """Knows a tokenizer's control tokens: the special ones, and the other added ones that `chat_template` writes."""

    def __init__(self, tokenizer: Any, chat_template: Any) -> None:
        template = str(chat_template)
        added = tokenizer.added_tokens_decoder.values()
        spellings = [token.content for token in added if token.special or token.content in template]
        rests: dict[str, list[str]] = {}
        for spelling in (spelling for spelling in spellings if len(spelling.strip()) > 1):
            rests.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
        starts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._first_characters = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        """Put a `CUT` inside each control token's spelling. Half of a character becomes a question mark."""
        return self._first_characters.sub(rf"\g<0>{CUT}", text.encode(errors="replace").decode())


def encode_escaped(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a rendered chat, piece by piece between its cuts, with no special tokens added."""
    pieces = tokenizer(text.split(CUT), add_special_tokens=False, verbose=False)["input_ids"]
    return [token for piece in pieces for token in piece]
