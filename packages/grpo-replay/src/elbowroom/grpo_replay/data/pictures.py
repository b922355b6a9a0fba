"""Finding a row's images, and opening them."""

import base64
import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..errors import InputError
from ..types import Messages, Row

MAX_PIXELS = 2**26
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jfif", ".heic")
_SOURCE_KEYS = ("image", "path", "url")  # An image block has its picture under one of these.
READING_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)  # Pillow raises all of these.


def names_a_picture(value: Any) -> bool:
    """Tell whether a value is text that points to a picture: by its suffix, as a URL, or as a file that exists."""
    if not isinstance(value, str):
        return False
    is_url = value.startswith(("data:", "http://", "https://"))
    # Unlike `Path.is_file`, this does not raise for text that is too long to be a path.
    return is_url or value.strip().lower().endswith(_SUFFIXES) or os.path.isfile(value)  # noqa: PTH113


def with_text_joined(blocks: Sequence[Any]) -> list[Any]:
    """Join text blocks that are neighbours. Escaped one by one, their ends could together spell a control token."""
    joined: list[Any] = []
    for is_text, run in groupby(blocks, has_text):
        if is_text:
            joined.append({"type": "text", "text": "".join(block["text"] for block in run)})
        else:
            joined += run
    return joined


def has_text(block: Any) -> bool:
    return isinstance(block, Mapping) and isinstance(block.get("text"), str) and not _is_image(block)


def image_blocks(chat: Any) -> list[Mapping[str, Any]]:
    contents = () if isinstance(chat, str) else (message.get("content") for message in chat)
    return [block for content in contents if isinstance(content, list) for block in content if _is_image(block)]


def source_of(block: Mapping[str, Any]) -> Any:
    """Return an image block's picture in whatever form it has, or None if the block is a placeholder."""
    return next((block[key] for key in _SOURCE_KEYS if block.get(key) is not None), None)


def chat_with_images(row: Row, reads_file_names: bool) -> Messages | None:
    """Return a row's chat with each picture in an image block, or None if the row has no images.

    A column's images fill the chat's placeholders, or else go at the start of the first user message. A column of text
    is data for rewards, unless there are placeholders, or it is a picture's file name and `reads_file_names` is set.
    """
    chat, value = row["prompt"], row.get("images")
    # With the command line's flag, an empty list stands for an empty cell, whatever the column `image` has.
    if value is None or (isinstance(value, list | tuple) and not value and not hasattr(row, "where")):
        value = row.get("image")
    blocks = image_blocks(chat)
    empty = sum(source_of(block) is None for block in blocks)
    is_file_name = reads_file_names and names_a_picture(value) and not isinstance(chat, str)
    if isinstance(value, str) and not (empty or is_file_name):
        value = None
    sources = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if not (sources or blocks):
        return None
    if isinstance(chat, str):
        raise InputError("It has an image, so its prompt must be chat messages, and not text.")
    if empty and empty != len(sources):
        raise InputError(f"Its messages have {empty} empty image blocks, and its columns have {len(sources)} images.")
    chat = [message | {"content": _as_blocks(message.get("content"))} for message in chat]
    if not empty and sources:
        first = next((message for message in chat if message["role"] == "user"), None)
        if first is None:
            raise InputError("It has an image, and no user's message to put it in.")
        first["content"] = [*[{"type": "image"}] * len(sources), *first["content"]]
    unused = iter(sources)
    for message in chat:
        message["content"] = [_filled(block, unused) if _is_image(block) else block for block in message["content"]]
    return chat


def with_sources(chat: Messages, sources: Sequence[Any]) -> Messages:
    """Return a chat with other pictures in its image blocks. With none, the blocks are placeholders."""
    unused = iter(sources)

    def replaced(block: Any) -> Any:
        return {"type": "image"} | ({"image": next(unused)} if sources else {}) if _is_image(block) else block

    return [m | {"content": list(map(replaced, _as_blocks(m["content"])))} if image_blocks([m]) else m for m in chat]


def open_picture(source: Any) -> Image.Image:
    """Decode a PIL image, an array, a path, a file's bytes or a data URL, upright and in RGB."""
    try:
        picture = _opened(source)
        if picture.width * picture.height > MAX_PIXELS:  # A file's header tells this, so nothing is decoded yet.
            raise InputError(f"it has {picture.width} x {picture.height} pixels, and the limit is {MAX_PIXELS:,}")
        picture = ImageOps.exif_transpose(picture)
        if picture.mode == "F" or (picture.mode == "I" and picture.getextrema()[1] >= 2**16):  # type: ignore[operator]
            raise InputError("it has 32 bits a pixel, whose range is not known. Convert it to 8 bits first")
        # Pillow would clip 16 bits to 8, and not scale them. It opens some files of 16 bits in the mode "I".
        if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.getextrema()[1] >= 2**8):  # type: ignore[operator]
            picture = picture.convert("I").point(lambda value: value * (1 / 257))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    except (*READING_ERRORS, TypeError) as error:
        name = f" {os.fspath(source)!r:.200}" if isinstance(source, str | os.PathLike) else ""
        reason = "there is no such file" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"The image{name} cannot be used: {reason}.") from None


def digest_of(pictures: Sequence[Image.Image]) -> str:
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(repr(picture.size).encode())
        digest.update(picture.tobytes())
    return digest.hexdigest()[:32]


def _opened(source: Any) -> Image.Image:
    if isinstance(source, Mapping):  # `datasets` stores an image in this form.
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError("training does not download images. Save it to a file first")
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source))
    if isinstance(source, str | os.PathLike):
        return Image.open(Path(source).expanduser())
    if hasattr(source, "__array_interface__"):
        return Image.fromarray(source)
    raise InputError(f"it is a {type(source).__name__}, and not a PIL image, an array, a path or a file's bytes")


def _is_image(block: Any) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "image"


def _as_blocks(content: Any) -> list[Any]:
    # `datasets` gives every block all the keys that any has. Qwen's template would take an `image` of None for one.
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [block if _is_image(block) else {"type": "text", "text": block["text"]} for block in blocks]


def _filled(block: Mapping[str, Any], unused: Any) -> dict[str, Any]:
    return {"type": "image", "image": next(unused) if (source := source_of(block)) is None else source}
