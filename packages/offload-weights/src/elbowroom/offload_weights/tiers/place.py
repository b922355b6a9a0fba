"""Where offloaded values go by default, and how much room is there."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
# For cgroups v2 and v1: the folder, the file with the limit, and the statistic of memory that cannot be reclaimed.
_CGROUPS = (("/sys/fs/cgroup", "memory.max", "anon"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"))


def default_folder() -> Path:
    """Return the temporary folder, or `/var/tmp` or the user's cache folder if only those are on a disk."""
    temporary = Path(tempfile.gettempdir())
    others = [Path("/var/tmp"), Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))]  # noqa: PTH111
    writable = [path for path in (temporary, *others) if path.is_dir() and os.access(path, os.W_OK | os.X_OK)]
    return next((path for path in writable if not is_ram_backed(path)), temporary)


def is_ram_backed(folder: Path) -> bool:
    """Tell whether a folder is on tmpfs or a RAM disk. Outside of Linux the answer is always False."""
    try:
        mounts, device = Path("/proc/self/mountinfo").read_text(errors="replace"), folder.stat().st_dev
    except OSError:
        return False
    for line in mounts.splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            file_system_type, source = [*file_system.split(" "), ""][:2]
            return file_system_type in _IN_MEMORY or source.startswith(("/dev/zram", "/dev/ram"))
    return False


def available_host_memory() -> int | None:
    """Return the bytes of host memory that are free for this process, within its container's limit. It needs Linux."""
    amounts = []
    with suppress(OSError):
        amounts.append(_field("/proc/meminfo", "MemAvailable:") * 1024)
    for folder, limit, used in _CGROUPS:
        with suppress(OSError, ValueError):  # A limit of "max" is no limit.
            amounts.append(int(Path(folder, limit).read_text()) - _field(f"{folder}/memory.stat", used))
    return min(amounts, default=None)


def _field(path: str, name: str) -> int:
    if (match := re.search(rf"^{name}\s+(\d+)", Path(path).read_text(), re.MULTILINE)) is None:
        raise OSError(f"{path} has no {name}")
    return int(match[1])
