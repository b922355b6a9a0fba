"""Sizes, as users write and read them."""

import operator
import re
from typing import SupportsIndex

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def byte_count(name: str, value: object) -> int:
    if isinstance(value, str) and (parts := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())):
        if parts[2] in _UNITS:
            return int(float(parts[1]) * _UNITS[parts[2]])
    elif isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return int(min(value, 2**63))
    raise ValueError(f'`{name}` must be a number of bytes from 0, or text such as "2GiB" or "500MB", not {value!r}.')


def size_text(count: int, sign: str = "") -> str:
    power = min(max((abs(count).bit_length() - 1) // 10, 0), 4)
    return f"{count / 1024**power:{sign}.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise ValueError(f"`{name}` must be a whole number from {least}, not {value!r}.")
    return operator.index(value)
