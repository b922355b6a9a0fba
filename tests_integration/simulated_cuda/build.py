"""Compiling the native part against the installed torch."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
COMPILER = os.environ.get("CXX", "c++")


def obstacle() -> str | None:
    """Why the device cannot be simulated here, or None if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    if shutil.which(COMPILER) is None:
        return f"there is no C++ compiler (`{COMPILER}`). Install g++ 11 or newer, or set CXX"
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return "this torch is built for a GPU, and so has CUDA kernels of its own. Install its CPU build"
    if not version("torch").startswith("2.13."):
        return f"it is written for the internals of torch 2.13, and this is {version('torch')}"
    return None


def built_library() -> Path:
    """The compiled library. It is kept in the environment until its sources or torch change."""
    digest = hashlib.sha256(version("torch").encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = Path(sys.prefix if os.access(sys.prefix, os.W_OK) else Path.home() / ".cache", "simulated-cuda")
    library = folder / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch = _torch_folder()
        command = [COMPILER, "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
        command += [SOURCES / "library.cpp", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # No other process sees half a file.
            subprocess.run([*command, "-o", Path(scratch, library.name)], check=True)
            Path(scratch, library.name).replace(library)
    return library


def _torch_folder() -> Path:
    return Path(find_spec("torch").origin).parent
