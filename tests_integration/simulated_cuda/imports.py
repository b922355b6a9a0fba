"""Setting the device up while torch and the libraries around it are imported. Nothing is imported for its sake."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import is_active
from .settings import Settings


def _own(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


@contextmanager
def _around_torch(_: ModuleType) -> Iterator[None]:
    _own("native")
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # torch would put compiled kernels in the place of some of ours.
    yield
    _own("runtime").finish()
    _own("attention").install()
    _own("recurrent").install()


@contextmanager
def _around_torch_cuda(_: ModuleType) -> Iterator[None]:
    _own("runtime").add_bindings()
    yield


@contextmanager
def _around_triton_knobs(knobs: Any) -> Iterator[None]:
    yield
    vars(knobs.runtime)["interpret"] = True  # An assignment would set TRITON_INTERPRET for child processes too.


@contextmanager
def _around_triton_interpreter(interpreter: ModuleType) -> Iterator[None]:
    yield
    _own("triton_launches").install(interpreter)


@contextmanager
def _around_pynvml(pynvml: ModuleType) -> Iterator[None]:
    yield
    _own("nvml").install(pynvml)


@contextmanager
def _around_bitsandbytes(_: ModuleType) -> Iterator[None]:
    """Its CUDA library needs a driver. So it loads its CPU library, which then serves the device too."""
    cuda = import_module("torch").cuda
    is_available, cuda.is_available = cuda.is_available, lambda: False
    try:
        yield
    finally:
        cuda.is_available = is_available
    _own("native").native.install_library("bitsandbytes::")


_AROUND: dict[str, Callable[[ModuleType], AbstractContextManager[None]]] = {
    "torch": _around_torch,
    "torch.cuda": _around_torch_cuda,
    "triton.knobs": _around_triton_knobs,
    "triton.runtime.interpreter": _around_triton_interpreter,
    "pynvml": _around_pynvml,
    "bitsandbytes": _around_bitsandbytes,
}


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _AROUND else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_inside(module: ModuleType) -> None:
            with _AROUND[name](module):
                execute(module)

        spec.loader.exec_module = execute_inside
        return spec


def install() -> None:
    if (settings := Settings.from_environment()) is not None:
        sys.modules.update(dict.fromkeys(settings.hidden))
    if is_active():
        sys.meta_path.insert(0, _Finder)
