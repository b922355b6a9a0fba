"""Where the file goes, and how much host memory there is."""

import os
import tempfile
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(f"`offload_dir` must be a folder that can be written to, and {path} is not: {error}") from None
    return path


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


def default_host_budget() -> int:
    """Half of the machine's or the container's memory, shared among the ranks on it."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            sizes.append(int(text))
    return min(sizes) // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
