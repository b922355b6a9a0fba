"""The default folder for offloaded weights."""

import os
import tempfile
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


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
