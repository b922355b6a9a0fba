"""Counts of bytes, as users write and read them."""

import re

from ..errors import InputError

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
    raise InputError(f'`{name}` must be a number of bytes from 0, or text such as "2GiB" or "500MB", not {value!r}.')


def size_text(count: float) -> str:
    """Rounded up, so that it can be given as a budget."""
    return f"{-(-count // 2**20):.0f}MiB" if count < 2**30 else f"{-(-count * 100 // 2**30) / 100:.2f}GiB"
