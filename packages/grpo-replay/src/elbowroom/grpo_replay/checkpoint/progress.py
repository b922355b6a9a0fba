"""Converting prompts and groups to and from JSON. A row may hold anything, so only its serial number is stored."""

from typing import Any

from ..types import Completion, Group, Prompt

_TYPES_BY_FIELD = {"serial": Prompt, "sampling_logps": Completion, "policy_version": Group}


def to_json(value: Prompt | Completion | Group) -> dict[str, Any]:
    """Return an object's fields without its row. This is the `default` hook of `json.dumps`."""
    return {name: member for name, member in vars(value).items() if name != "row"}


def from_json(value: Any) -> Any:
    """Rebuild the objects in a stored position. Lists become tuples, and prompts get empty rows."""
    if isinstance(value, list):
        return tuple(map(from_json, value))
    if not isinstance(value, dict):
        return value
    members = {name: from_json(member) for name, member in value.items()}
    data_type = next((_TYPES_BY_FIELD[name] for name in members if name in _TYPES_BY_FIELD), dict)
    return Prompt({}, **members) if data_type is Prompt else data_type(**members)
