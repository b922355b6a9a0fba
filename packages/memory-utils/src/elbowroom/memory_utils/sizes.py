"""Parse, validate and format the sizes that users pass and read."""

import operator
import re
from typing import SupportsIndex

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(name: str, value: object) -> int:
    """Convert the argument called `name`, a number or a string such as "2GiB", to a number of bytes."""
    if isinstance(value, str) and (parts := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())):
        if parts[2] in _UNITS:
            return int(float(parts[1]) * _UNITS[parts[2]])
    elif isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return int(min(value, 2**63))
    raise ValueError(f'`{name}` must be 0 or more bytes, or a string such as "2GiB" or "500MB", not {value!r}.')


def format_bytes(count: int, sign: str = "") -> str:
    """Format a number of bytes in binary units, such as "1.50 GiB". A `sign` of "+" always shows the sign."""
    power = min(max((abs(count).bit_length() - 1) // 10, 0), 4)
    return f"{count / 1024**power:{sign}.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def check_integer(name: str, value: object, minimum: int) -> int:
    """Return the argument called `name` as an int. Raise ValueError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, not {value!r}.")
    return operator.index(value)
