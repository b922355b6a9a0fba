"""A file's row before it is checked, in the form in which it is kept on disk."""

import json
from functools import lru_cache
from typing import Any, NamedTuple, Self

_ARROW_STREAM = b"\xff\xff\xff\xff"  # Arrow's streams start with this, and UTF-8 never has it.


class TypedFloat(float):
    """A number from JSON that prints in another way than it was typed, such as 3.10. `text` has it as typed."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Record(NamedTuple):
    where: str  # as in "data.csv, line 3"
    data: bytes  # JSON, or an Arrow stream of one row for types that JSON lacks

    def values(self) -> Any:
        if self.data.startswith(_ARROW_STREAM):
            import pyarrow

            return pyarrow.ipc.open_stream(self.data).read_all().to_pylist()[0]
        return _DECODER.decode(self.data.decode())


def json_record(where: str, values: Any) -> Record:
    return Record(where, _ENCODER.encode(values).encode())


@lru_cache(maxsize=4096)
def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


_DECODER, _ENCODER = json.JSONDecoder(parse_float=_number), json.JSONEncoder(ensure_ascii=False)
