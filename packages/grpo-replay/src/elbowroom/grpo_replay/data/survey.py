"""One pass over the data before the model loads, so that a bad row does not end a run hours into it."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from ..errors import InputError
from ..types import Row
from .cache import cached_value
from .feed import checked_rows, is_indexable
from .mapped import without_resident_pages
from .prompts import LONG_TEXT, PromptCodec

_BATCH_ROWS = 256
_FIRST_ROWS = 100  # that are checked before anything is downloaded
_DROPPED_TOKENS = 2  # that `PromptCodec.encode` may leave out: a second BOS, and an EOS


@dataclass
class Survey:
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    has_chat: bool = False  # as messages, or rendered to text
    longest_prompt: int = 1  # in tokens. No prompt has more. It is close only if the survey was `exact`.


def check_first_rows(datasets: Iterable[tuple[str, Any]]) -> dict[str, None]:
    """Of each named data set. That takes no time and no tokenizer. Gives the columns, if these were all the rows."""
    columns: dict[str, None] = {}
    has_more = False
    for name, dataset in datasets:
        if isinstance(dataset, Iterator):
            raise InputError(f"`{name}` is an iterator, which can be read only once. Pass a list.")
        for row in islice(checked_rows(dataset, name), _FIRST_ROWS if is_indexable(dataset) else 1):
            columns.update(dict.fromkeys(row))
        has_more |= is_indexable(dataset) and len(dataset) > _FIRST_ROWS
    return {} if has_more else columns


def survey(datasets: Iterable[tuple[str, Any]], codec: PromptCodec, exact: bool) -> Survey:
    """Check and measure all rows of each data set, or the first of a stream. For large data the result is cached.

    Args:
        datasets: Each with its name, for errors.
        codec: Makes the prompts' tokens, and knows the model's context.
        exact: Whether the longest prompt's length is needed. If not, one that surely fits is not tokenized.
    """
    found = Survey()
    for name, given in datasets:
        dataset = without_resident_pages(given)
        subject = getattr(dataset, "cache_version", None)
        # The first prompts' tokens stand for the vocabulary.
        version = subject and [codec.encode(row).token_ids for row in islice(checked_rows(dataset, name), 8)]
        measure = partial(_measure, dataset, name, codec, exact)
        part = Survey(**cached_value((subject, codec.identity(), exact), version, measure))
        found.columns |= part.columns
        found.has_chat |= part.has_chat
        found.longest_prompt = max(found.longest_prompt, part.longest_prompt)
    return found


def _measure(dataset: Any, name: str, codec: PromptCodec, exact: bool) -> dict[str, Any]:
    found, lengths, turn_end = Survey(), _Lengths(codec, exact), codec.turn_end_text
    for index, row in enumerate(islice(checked_rows(dataset, name), None if is_indexable(dataset) else 1)):
        found.columns.update(dict.fromkeys(row))
        prompt = row["prompt"]
        found.has_chat = found.has_chat or not isinstance(prompt, str) or bool(turn_end and turn_end in prompt)
        lengths.add(row, getattr(row, "where", f"Row {index} of `{name}`"))
    found.longest_prompt = lengths.longest()
    return asdict(found)


class _Lengths:
    """Counts prompts' tokens in batches of bounded size, and refuses a prompt that cannot be used."""

    def __init__(self, codec: PromptCodec, exact: bool) -> None:
        self._codec, self._exact, self._context = codec, exact, codec.context or float("inf")
        self._batch: list[tuple[str, Row, str]] = []  # the text, the row's prompt alone, and its place
        self._characters, self._longest = 0, 1

    def add(self, row: Row, where: str) -> None:
        text = self._codec.render(row, where)
        bound = _most_tokens(text)
        if bound <= self._longest or (bound < self._context and not self._exact):
            self._longest = max(self._longest, bound)
        elif len(text) > LONG_TEXT:
            self._note(self._codec.bound_tokens(text, row, where), row, where)
        else:
            self._batch.append((text, {"prompt": row["prompt"]}, where))
            self._characters += len(text)
            if self._characters > LONG_TEXT or len(self._batch) == _BATCH_ROWS:
                self._count_batch()

    def longest(self) -> int:
        self._count_batch()
        return self._longest

    def _count_batch(self) -> None:
        for is_text in (True, False):  # A chat template writes the special tokens itself.
            entries = [entry for entry in self._batch if isinstance(entry[1]["prompt"], str) == is_text]
            counts = self._codec.count_tokens([text for text, _, _ in entries], add_special_tokens=is_text)
            for count, (_, row, where) in zip(counts, entries, strict=True):
                self._note(count, row, where)
        self._batch, self._characters = [], 0

    def _note(self, count: int, row: Row, where: str) -> None:
        if not _DROPPED_TOKENS < count < self._context:  # Only its real tokens tell whether it can be used.
            count = len(self._codec.encode(row, where).token_ids)
        self._longest = max(self._longest, count)


def _most_tokens(text: str) -> int:
    """A token has a byte at least, and may follow a mark for a space. Normalizing makes at most 11 bytes of one."""
    return 2 * (len(text) if text.isascii() else 11 * len(text.encode())) + 16
