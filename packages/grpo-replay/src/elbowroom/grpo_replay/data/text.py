"""Reading a text file in chunks."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from ..errors import InputError

_CHUNK = 2**18  # This many bytes are read at a time.
_LINE_END = re.compile(r"\r{1,8}\n|\r")


def text_chunks(path: Path, name: str) -> Iterator[str]:
    """Yield the text of a file that is UTF-8 or has a byte-order mark, with every line ending as a plain newline.

    Args:
        path: The file.
        name: What errors call it.
    """
    line, held = 1, ""
    with path.open("rb") as file:
        try:
            chunks, _ = webencodings.iter_decode(iter(partial(file.read, _CHUNK), b""), "utf-8", errors="strict")
            for number, chunk in enumerate(chunks):
                if not number and "\0" in chunk[:100]:
                    raise _not_text(name, line + chunk.count("\n", 0, chunk.index("\0")))
                # A line ending may continue in the next chunk, and DOS ends a file with Ctrl-Z.
                chunk = held + chunk
                held = chunk[len(chunk.rstrip("\r\x1a")) :][-8:]
                chunk = _plain_newlines(chunk.removesuffix(held))
                line += chunk.count("\n")
                yield chunk
        except UnicodeDecodeError as error:
            raise _not_text(name, line + error.object[: error.start].count(b"\n")) from None
    yield _plain_newlines(held.rstrip("\x1a"))


def _plain_newlines(text: str) -> str:
    return _LINE_END.sub("\n", text) if "\r\n" in text else text.replace("\r", "\n")


def _not_text(name: str, line: int) -> InputError:
    return InputError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
