"""Support for code that takes a streamed weight's address, such as a Triton launcher or a file writer.

Such code gets the address of a copy outside the window. There is no way to know when an address stops being used, so
the copy lives until the module call or backward function that asked for it returns. Outside of those calls, it lives
as long as the tensor, or until a model runs again.
"""

import threading
import weakref
from collections import deque
from typing import Any

from torch import Tensor

from ..private_api import WeakIdKeyDictionary, running_calls
from .window import Weight

_RECENT = 4  # This many copies outlive their tensor, which may have been a temporary view.


class _ThreadCopies(threading.local):
    """The copies that one thread keeps alive."""

    def __init__(self) -> None:
        self.by_source: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self.for_calls: dict[int, list[Tensor]] = {}
        self.for_tensors = WeakIdKeyDictionary()
        self.recent: deque[Tensor] = deque(maxlen=_RECENT)


_copies = _ThreadCopies()


def addressable_copy(tensor: Tensor, weight: Weight) -> Tensor:
    """Copy all of `weight` and keep the copy alive, so that its views' addresses differ as they would in memory."""
    calls = release_copies() or running_calls()
    key = weight.source, weight.dtype
    copy = _copies.by_source[key] = weight.read() if (known := _copies.by_source.get(key)) is None else known
    if calls:
        _copies.for_calls.setdefault(calls[0], []).append(copy)
    else:
        _copies.for_tensors[tensor] = copy
        _copies.recent.append(copy)
    return copy


def release_copies() -> list[int]:
    """Free the copies that have expired. Return the running calls, or an empty list if there were no copies."""
    if not _copies.for_calls and not _copies.recent:
        return []
    calls = running_calls()
    _copies.for_calls = {call: copies for call, copies in _copies.for_calls.items() if call in calls}
    if calls:
        _copies.for_tensors.clear()
        _copies.recent.clear()
    return calls


class StorageStub:
    """A stand-in for a streamed weight's storage, for tools that compare storages to find tied weights."""

    def __init__(self, weight: Weight) -> None:
        self._weight, self._cdata, self.device = weight, id(weight), weight.window.device

    def data_ptr(self) -> int:
        return 1 << 62 | self._cdata  # No real memory has this address.

    def nbytes(self) -> int:
        return self._weight.numel * self._weight.dtype.itemsize

    size = nbytes
