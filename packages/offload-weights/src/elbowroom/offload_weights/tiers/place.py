"""Where a file of our own goes."""

import os
import tempfile
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def default_folder() -> Path:
    """The temporary folder, unless that is memory and a usual other place is not."""
    usual = Path(tempfile.gettempdir())
    others = [Path("/var/tmp"), Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))]  # noqa: PTH111
    writable = [path for path in (usual, *others) if path.is_dir() and os.access(path, os.W_OK | os.X_OK)]
    return next((path for path in writable if not is_ram_backed(path)), usual)


def is_ram_backed(folder: Path) -> bool:
    """As far as Linux tells."""
    try:
        mounts, device = Path("/proc/self/mountinfo").read_text(errors="replace"), folder.stat().st_dev
    except OSError:
        return False
    for line in mounts.splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            kind, source = [*file_system.split(" "), ""][:2]
            return kind in _IN_MEMORY or source.startswith(("/dev/zram", "/dev/ram"))
    return False
