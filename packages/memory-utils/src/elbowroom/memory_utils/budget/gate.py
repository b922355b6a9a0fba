"""Building and loading `gate.c`. It is compiled at its first use, as Triton's launchers are, so wheels stay pure."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

_LARGEST = 2**62


class Gate:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.set_limit.argtypes, library.call_count.restype = (ctypes.c_long,), ctypes.c_long

    def set(self, limit: int | None) -> None:
        if not self._library.set_limit(-1 if limit is None else min(limit, _LARGEST)):
            raise OSError("this build of PyTorch allocates in another way")

    def check(self) -> None:
        self.set(_LARGEST)
        try:
            torch.UntypedStorage(1, device="cpu")
        finally:
            self.set(None)
        if not self._library.call_count():
            raise OSError("this build of PyTorch allocates in another way")


@cache
def load_gate() -> Gate | str:
    """Or why there is none."""
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "")]
    if not compiler[0]:
        return "there is no C compiler"
    try:
        with tempfile.TemporaryDirectory() as folder:
            built, source = Path(folder, "gate.so"), Path(__file__).with_name("gate.c")
            subprocess.run([*compiler, "-shared", "-fPIC", "-O2", "-o", built, source], check=True, capture_output=True)
            # The folder may forbid running code. It stays open, as the loader knows a library by this name.
            memory = os.memfd_create("elbowroom-gate")
            os.write(memory, built.read_bytes())
        gate = Gate(ctypes.CDLL(f"/proc/self/fd/{memory}"))
        gate.check()
    except (OSError, subprocess.CalledProcessError) as error:
        return str(error)
    return gate
