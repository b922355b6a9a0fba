"""The room that Linux's control groups leave the process, as a container's limit does."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# For each kind of mount: its files for the limit and the use, and the prefix of its statistics.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def rooms(process: Path = Path("/proc/self")) -> Iterator[int]:
    """For each limit on its group and on those above. Cached files count as free, since the kernel drops them."""
    for kind, folder in _groups(process):
        limit_file, usage_file, prefix = _FILES[kind]
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            stats = dict(line.split() for line in _lines(folder / "memory.stat"))
            yield max(room + sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")), 0)


def _groups(process: Path) -> Iterator[tuple[str, Path]]:
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, details = line.partition(" - ")
        kind, options = details.split(" ")[0], details.split(" ")[-1]
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            root, point = map(_unescape, mount.split(" ")[3:5])
            # A container may see only its own part of the tree, mounted as the top.
            inner = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            yield from ((kind, Path(point, each)) for each in (inner, *inner.parents) if ".." not in each.parts)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
