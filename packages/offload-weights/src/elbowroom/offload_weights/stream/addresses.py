"""For code that takes a streamed weight's address, as a Triton kernel's launcher or a file writer does.

It gets a copy outside the window. Nothing says when an address is no longer used, so the copy lasts for the module
call or backward function that asked. Outside of those it lasts as long as the tensor, or until a model runs again.
"""

import sys
import threading
import weakref
from collections import deque
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from .window import Weight

_CALLS = nn.Module._call_impl.__code__, BackwardCFunction.apply.__code__
_LATEST = 4  # copies that outlive their tensor, which may have been a passing view


class _Held(threading.local):
    def __init__(self) -> None:
        self.copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self.for_calls: dict[int, list[Tensor]] = {}
        self.for_tensors = WeakIdKeyDictionary()
        self.latest: deque[Tensor] = deque(maxlen=_LATEST)


_held = _Held()


def lasting_copy(tensor: Tensor, weight: Weight) -> Tensor:
    """Of the whole weight, so that the addresses of its views relate as they would in memory."""
    calls = release_copies() or _running_calls()
    key = weight.source, weight.dtype
    copy = _held.copies[key] = weight.read() if (known := _held.copies.get(key)) is None else known
    if calls:
        _held.for_calls.setdefault(calls[0], []).append(copy)
    else:
        _held.for_tensors[tensor] = copy
        _held.latest.append(copy)
    return copy


def release_copies() -> list[int]:
    """Those whose time is over. Gives the running calls, if it had to look."""
    if not _held.for_calls and not _held.latest:
        return []
    calls = _running_calls()
    _held.for_calls = {call: copies for call, copies in _held.for_calls.items() if call in calls}
    if calls:
        _held.for_tensors.clear()
        _held.latest.clear()
    return calls


def _running_calls() -> list[int]:
    """The modules and backward functions, innermost first."""
    frame: Any = sys._getframe()
    calls = []
    while frame := frame.f_back:
        if frame.f_code in _CALLS:
            calls.append(id(frame.f_locals["self"]))
    return calls


class StorageName:
    """Stands for a streamed weight's storage, for tools that compare storages to find tied weights."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self._cdata, self.device = weight, id(weight), weight.window.device

    def data_ptr(self) -> int:
        return 1 << 62 | self._cdata  # no memory lies there

    def nbytes(self) -> int:
        return self._weight.source.numel * self._weight.dtype.itemsize

    size = nbytes
