"""Converting prompts and groups to and from JSON. A row may hold anything, so only its serial number is stored."""

from pathlib import Path
from typing import Any

from ..data.pictures import open_picture
from ..types import Completion, Group, Images, Prompt

_TYPES_BY_FIELD = {"serial": Prompt, "sampling_logps": Completion, "policy_version": Group}


def to_json(value: Prompt | Completion | Group | Images, folder: Path) -> dict[str, Any]:
    """Return an object's fields without its row, as the `default` hook of `json.dumps`. Pictures go to `folder`."""
    if not isinstance(value, Images):
        return {name: member for name, member in vars(value).items() if name != "row"}
    for index, picture in enumerate(value.pictures):
        if not (path := _picture_path(folder, value.digest, index)).exists():
            path.parent.mkdir(exist_ok=True)
            picture.save(path, compress_level=1, icc_profile=None)
    return {"digest": value.digest, "pictures": len(value.pictures), "grids": value.grids}


def from_json(position: Any, folder: Path) -> Any:
    """Rebuild the objects in a stored position. Lists become tuples, and prompts get empty rows."""
    images: dict[str, Images] = {}

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(rebuilt, value))
        if not isinstance(value, dict):
            return value
        members = {name: rebuilt(member) for name, member in value.items()}
        if digest := members.get("digest"):
            if digest not in images:
                paths = (_picture_path(folder, digest, index) for index in range(members["pictures"]))
                images[digest] = Images(digest, tuple(map(open_picture, paths)), members["grids"])
            return images[digest]
        data_type = next((_TYPES_BY_FIELD[name] for name in members if name in _TYPES_BY_FIELD), dict)
        return Prompt({}, **members) if data_type is Prompt else data_type(**members)

    return rebuilt(position)


def _picture_path(folder: Path, digest: str, index: int) -> Path:
    return folder / "pictures" / f"{int(digest, 16):032x}-{index}.png"
