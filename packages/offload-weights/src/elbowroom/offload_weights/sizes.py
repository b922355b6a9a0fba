"""Parsing of sizes such as "2GiB"."""

import re

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(name: str, value: object) -> int:
    """Convert a number or text such as "500MB" to bytes. Anything else raises a `ValueError` naming the option."""
    if isinstance(value, str) and (parts := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())):
        if parts[2] in _UNITS:
            return int(float(parts[1]) * _UNITS[parts[2]])
    elif isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return int(min(value, 2**63))
    raise ValueError(f'`{name}` must be 0 or more bytes, or text such as "2GiB" or "500MB", not {value!r}.')
