"""The largest input that is accepted. docs/data.md lists these limits."""

from typing import Any

from ..errors import InputError

MAX_ROW_SIZE = 64 * 2**20  # in characters, or in a Parquet file in bytes
MAX_COLUMNS = 10_000
MAX_NESTING = 100
MAX_YAML_SIZE = 2**20  # in characters, with its aliases written out
MAX_YAML_VALUES = 20_000  # with its aliases written out

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"

_CONTAINERS = (dict, list, tuple)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def check_columns(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{where}: there are more columns than the limit of {MAX_COLUMNS:,}.")


def check_nesting(value: Any, where: str) -> None:
    """Refuse lists and mappings that are too deep to copy or print. It goes level by level, with no recursion."""
    if isinstance(value, dict) and _SCALARS.issuperset(map(type, value.values())):  # This is the usual row.
        return
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_NESTING):
        members = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        # A container that appears many times is walked once.
        if not (level := list({id(item): item for item in members if isinstance(item, _CONTAINERS)}.values())):
            return
    raise InputError(f"{where}: {TOO_DEEP}.")
