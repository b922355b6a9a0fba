"""One pass over the data before the model loads, so that a bad row does not end a run hours into it."""

import heapq
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice, zip_longest
from os import PathLike
from typing import Any

from ..errors import InputError
from ..types import Messages, Row
from .cache import cached_value
from .feed import checked_rows, is_indexable
from .image_reader import ImageSize
from .mapped import without_resident_pages
from .pictures import image_blocks, names_a_picture, open_picture
from .prompts import LONG_TEXT, PromptCodec
from .rows import naming_row

logger = logging.getLogger(__name__)

_BATCH_ROWS = 256
_FIRST_ROWS = 100  # This many rows are checked before anything is downloaded.
_LARGEST_ROWS = 64  # The sizes of this many rows are kept.
_DROPPED_TOKENS = 2  # `PromptCodec.encode` may leave out a second BOS and an EOS.


@dataclass
class DatasetStats:
    """What one pass over the data sets found: their columns, whether they have chats, and the longest prompt."""

    columns: dict[str, None] = field(default_factory=dict)  # This is an ordered set.
    has_chat: bool = False  # A chat counts both as messages and as rendered text.
    longest_prompt: int = 1  # This is an upper bound in tokens. It is tight only if the scan was `exact`.
    largest_rows: list[int] = field(default_factory=list)  # These are bytes, once a row is read from its data set.
    images: list[int] = field(default_factory=list)  # This has the largest of each `ImageSize` field in any row.

    def row_bytes(self, count: int) -> int:
        """Return the most memory that any `count` rows take, with the two copies made while one is parsed."""
        sizes = sorted(self.largest_rows, reverse=True) or [0]
        return 2 * sizes[0] + sum(sizes[:count]) + max(count - len(sizes), 0) * sizes[-1]


def check_first_rows(datasets: Iterable[tuple[str, Any]]) -> dict[str, None]:
    """Validate the first rows of each named data set, which is quick and needs no tokenizer.

    Return the columns if no data set has more rows than were read, and an empty dict otherwise.
    """
    columns: dict[str, None] = {}
    has_more = False
    for name, dataset in datasets:
        if isinstance(dataset, Iterator):
            raise InputError(f"`{name}` is an iterator, which can be read only once. Pass a list.")
        for row in islice(checked_rows(dataset, name), _FIRST_ROWS if is_indexable(dataset) else 1):
            columns.update(dict.fromkeys(row))
        has_more |= is_indexable(dataset) and len(dataset) > _FIRST_ROWS
    return {} if has_more else columns


def scan_datasets(datasets: Iterable[tuple[str, Any]], codec: PromptCodec, exact: bool) -> DatasetStats:
    """Check and measure all rows of each data set, or the first of a stream. For large data the result is cached.

    Args:
        datasets: Pairs of a name for error messages and a data set.
        codec: Tokenizes the prompts, and knows the model's context length.
        exact: Whether the longest prompt's length is needed. If not, a prompt that surely fits is not tokenized.
    """
    found = DatasetStats()
    for name, given in datasets:
        dataset = without_resident_pages(given)
        subject = getattr(dataset, "cache_version", None)
        version = subject and _first_prompts(dataset, name, codec)
        measure = partial(_measure, dataset, name, codec, exact)
        part = DatasetStats(**cached_value((subject, codec.identity(), exact), version, measure))
        found.columns |= part.columns
        found.has_chat |= part.has_chat
        found.largest_rows += part.largest_rows
        found.longest_prompt = max(found.longest_prompt, part.longest_prompt)
        found.images = _largest(found.images, part.images)
    return found


def _first_prompts(dataset: Any, name: str, codec: PromptCodec) -> list[Any] | None:
    """Return what stands for the vocabulary and the image processor, or None if the scan must not be cached."""
    found: list[Any] = []
    for index, row in enumerate(islice(checked_rows(dataset, name), 8)):
        found.append(codec.encode(row, where := f"Row {index} of `{name}`").token_ids)
        if shown := codec.read_images(row, where):
            if any(isinstance(block["image"], str | PathLike) for block in image_blocks(codec.chat_with_images(row))):
                return None  # An image's file may change while the data does not.
            found.append(shown.token_ids)
    return found


def _largest(sizes: Sequence[int], others: Sequence[int]) -> list[int]:
    return list(map(max, zip_longest(sizes, others, fillvalue=0)))


def _measure(dataset: Any, name: str, codec: PromptCodec, exact: bool) -> dict[str, Any]:
    """Validate and measure one data set, and return its `DatasetStats` as a JSON value."""
    found, lengths, turn_end = DatasetStats(), _Lengths(codec, exact), codec.turn_end_text
    for index, row in enumerate(islice(checked_rows(dataset, name), None if is_indexable(dataset) else 1)):
        found.columns.update(dict.fromkeys(row))
        if not isinstance(dataset, list | tuple):  # Their rows are in memory already.
            keep = heapq.heappush if len(found.largest_rows) < _LARGEST_ROWS else heapq.heappushpop
            keep(found.largest_rows, _bytes_of(row))
        prompt = row["prompt"]
        found.has_chat = found.has_chat or not isinstance(prompt, str) or bool(turn_end and turn_end in prompt)
        size = lengths.add(row, getattr(row, "where", f"Row {index} of `{name}`"))
        found.images = _largest(found.images, size or ())
        if (
            hasattr(row, "where")
            and codec.image_reader
            and not size
            and names_a_picture(row.get("image"))
            and not index
        ):
            logger.warning(
                "The column `image` is only data for rewards. To show its pictures, add --image-column image."
            )
    found.longest_prompt = lengths.longest()
    return asdict(found)


class _Lengths:
    """Counts prompts' tokens in batches of bounded size, and refuses a prompt that cannot be used."""

    def __init__(self, codec: PromptCodec, exact: bool) -> None:
        self._codec, self._exact, self._context = codec, exact, codec.context or float("inf")
        self._batch: list[tuple[str, Row, str]] = []  # Each entry has the text, a bare row and its location.
        self._characters, self._longest = 0, 1

    def add(self, row: Row, where: str) -> ImageSize | None:
        """Measure a row's prompt, now or in a later batch, and return the size of its images if it has any.

        A prompt whose upper bound is enough is not tokenized.
        """
        text = self._codec.render(row, where)
        if (chat := self._codec.chat_with_images(row)) is not None:
            return self._add_with_images(row, chat, where)
        bound = _most_tokens(text)
        if bound <= self._longest or (bound < self._context and not self._exact):
            self._longest = max(self._longest, bound)
        elif len(text) > LONG_TEXT:
            self._record_length(self._codec.bound_tokens(text, row, where), row, where)
        else:
            self._batch.append((text, {"prompt": row["prompt"], "environment": row.get("environment")}, where))
            self._characters += len(text)
            if self._characters > LONG_TEXT or len(self._batch) == _BATCH_ROWS:
                self._count_batch()
        return None

    def _add_with_images(self, row: Row, chat: Messages, where: str) -> ImageSize:
        """Decode a row's pictures, which shows any damage. They are processed only if they might fill the context."""
        codec = self._codec
        assert codec.image_reader is not None
        with naming_row(row, where):
            size = codec.image_reader.size_of([open_picture(block["image"]) for block in image_blocks(chat)])
        count = len(codec.encode(row, where).token_ids) + size.tokens
        if count >= min(self._context, codec.max_length or self._context) and (shown := codec.read_images(row, where)):
            count = len(shown.token_ids)
        self._longest = max(self._longest, count)
        return size

    def longest(self) -> int:
        self._count_batch()
        return min(self._longest, self._codec.max_length or self._longest)

    def _count_batch(self) -> None:
        """Tokenize the waiting prompts, and record their lengths."""
        for is_text in (True, False):  # A chat template writes the special tokens itself.
            entries = [entry for entry in self._batch if isinstance(entry[1]["prompt"], str) == is_text]
            counts = self._codec.count_tokens([text for text, _, _ in entries], add_special_tokens=is_text)
            for count, (_, row, where) in zip(counts, entries, strict=True):
                self._record_length(count, row, where)
        self._batch, self._characters = [], 0

    def _record_length(self, count: int, row: Row, where: str) -> None:
        if not _DROPPED_TOKENS < count < self._context:  # Only its real tokens tell whether it can be used.
            count = len(self._codec.encode(row, where).token_ids)
        self._longest = max(self._longest, count)


def _bytes_of(value: Any) -> int:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + sum(map(_bytes_of, members))


def _most_tokens(text: str) -> int:
    """Return an upper bound on a text's token count, without tokenizing it.

    A token covers at least one byte, and may follow a space marker. Normalization turns one byte into at most 11.
    """
    return 2 * (len(text) if text.isascii() else 11 * len(text.encode())) + 16
