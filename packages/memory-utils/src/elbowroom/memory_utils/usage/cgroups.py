"""Read the memory limits of Linux control groups (cgroups), which is how containers are limited."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Each cgroup filesystem type has a file for the limit, a file for the usage, and a prefix for its statistics.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def headrooms(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Yield the bytes left under each limit on the process's cgroup and its ancestors.

    The page cache counts as free, because the kernel drops it when memory is needed.
    """
    for fs_type, folder in _groups(process):
        limit_file, usage_file, prefix = _FILES[fs_type]
        with contextlib.suppress(OSError, ValueError):  # The controller may be absent, or the limit may be "max".
            free = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            stats = dict(line.split() for line in _lines(folder / "memory.stat"))
            yield max(free + sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")), 0)


def _groups(process: Path) -> Iterator[tuple[str, Path]]:
    """Yield the filesystem type and folder of the process's memory cgroup and of its ancestors."""
    paths = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, details = line.partition(" - ")
        fs_type, options = details.split(" ")[0], details.split(" ")[-1]
        if fs_type in paths and (fs_type == "cgroup2" or "memory" in options.split(",")):
            root, point = map(_unescape, mount.split(" ")[3:5])
            # A container may see only its part of the tree, mounted as the root.
            inner = paths[fs_type].relative_to(root) if paths[fs_type].is_relative_to(root) else PurePosixPath()
            yield from ((fs_type, Path(point, path)) for path in (inner, *inner.parents) if ".." not in path.parts)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _unescape(field: str) -> str:
    """Decode the octal escapes in a field of `mountinfo`."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
