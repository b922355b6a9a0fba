"""Triton's launches on the simulated device: checked, counted, captured, and run by the interpreter."""

import ctypes
import hashlib
import threading
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from .graphs import capturing_graph
from .native import SETTINGS, native
from .triton_interpreter import Interpreter

_MOST_REMEMBERED_BYTES = 2**21  # Of one launch's tensors.


@dataclass(frozen=True)
class _Pointer:
    """All that a kernel knows of a tensor. It keeps no memory alive."""

    address: int  # On the device.
    size: int  # Bytes from the tensor's first element to the end of its last.
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return native.host_address(self.address)

    def read(self) -> bytes:
        return ctypes.string_at(self.data_ptr(), self.size)


def install(module: Any) -> None:
    launcher = _Launcher(Interpreter(module))
    module.InterpretedFunction.run = lambda *arguments, **keywords: launcher.launch(*arguments, **keywords)


class _Launcher:
    """A block of a grid takes milliseconds. So what a launch wrote is remembered, for when the same one comes again."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._lock = interpreter, threading.Lock()
        self._writes: dict[Any, dict[int, bytes]] = {}  # The new bytes, by the pointer's place in the call.

    def launch(self, kernel: Any, /, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        if warmup:
            return
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, arguments, strict=False)) | keywords)
        arguments = tuple(map(_as_passed, arguments))
        keywords = {name: _as_passed(value) for name, value in keywords.items()}
        pointers = [each for each in (*arguments, *keywords.values()) if isinstance(each, _Pointer)]
        for pointer in pointers:  # In shapes-only mode, any of them may be an output that is never written.
            native.skipped_write(pointer.address)
        run = partial(self._run, kernel, tuple(grid), arguments, keywords, pointers)
        if (graph := capturing_graph()) is not None:
            graph.add_launch(kernel.fn.__name__, run, [pointer.address for pointer in pointers])
        else:
            native.count_launch(f"triton.{kernel.fn.__name__}")
            run()

    def _run(self, kernel: Any, grid: Any, arguments: Any, keywords: Any, pointers: list[_Pointer]) -> None:
        if SETTINGS.shapes_only:
            return
        with self._lock:  # The interpreter keeps its state in globals.
            spans = sorted((pointer.data_ptr(), pointer.data_ptr() + pointer.size) for pointer in pointers)
            overlaps = any(end > start for (_, end), (start, _) in pairwise(spans))
            if overlaps or sum(pointer.size for pointer in pointers) > _MOST_REMEMBERED_BYTES:
                self._interpreter.run(kernel, grid, arguments, keywords)
                return
            key = kernel.fn, grid, *map(_identity, (*arguments, *keywords, *keywords.values()))
            if key in self._writes:
                for place, written in self._writes[key].items():
                    ctypes.memmove(pointers[place].data_ptr(), written, len(written))
                return
            before = [pointer.read() for pointer in pointers]
            accessed = self._interpreter.run(kernel, grid, arguments, keywords)
            # A kernel that reaches past its tensors depends on bytes that are not in the key.
            if all(any(start <= low and high < end for start, end in spans) for low, high in accessed):
                after = enumerate(pointer.read() for pointer in pointers)
                self._writes[key] = {place: written for place, written in after if written != before[place]}


def _as_passed(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.device != torch.device("cuda", torch.cuda.current_device()):
        raise ValueError(f"Pointer argument cannot be accessed from Triton (a tensor on {argument.device})")
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    return _Pointer(argument.data_ptr(), (last + 1) * argument.itemsize if argument.numel() else 0, argument.dtype)


def _identity(argument: Any) -> Any:
    if isinstance(argument, _Pointer):
        return argument.dtype, hashlib.sha1(argument.read()).digest()
    return repr(argument)
