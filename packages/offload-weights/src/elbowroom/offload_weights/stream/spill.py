"""Hooks that move each gradient off the device as soon as backward completes it."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..tiers.backing import release_freed_memory
from ..tiers.download import Downloader
from ..tiers.stores import Store
from .binding import BoundTensor, flat, is_dense
from .gradient import Gradient
from .stats import Stats
from .tensor import StreamedTensor
from .window import Window

_TRIM_EVERY = 2**26


class GradientSpill:
    """Reserves room in `store` for the gradients of `parameters`, which are given by name."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device, store: Store, stats: Stats) -> None:
        window, downloader = Window.unscheduled(device, store), Downloader(device)
        window.stats.link_bytes = stats.link_bytes
        heap = _Heap()
        self._hooks = [
            (parameter, _Hook(name, parameter, window, downloader, heap)) for name, parameter in parameters.items()
        ]
        self._handles: list[RemovableHandle] = []

    def start(self) -> None:
        """Install the hooks, and spill the gradients that exist already."""
        for parameter, hook in self._hooks:
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
            hook(parameter)

    def stop(self) -> None:
        """Remove the hooks, and read the gradients back onto the device."""
        while self._handles:
            self._handles.pop().remove()
        while self._hooks:
            parameter, _ = self._hooks.pop()
            if isinstance(parameter.grad, BoundTensor):
                parameter.grad = parameter.grad.read()


class _Heap:
    """Trims glibc's heap now and then. Freed gradients leave holes between small tensors, which would add up."""

    def __init__(self) -> None:
        self._freed = 0

    def note_freed(self, size: int) -> None:
        self._freed += size
        if self._freed > _TRIM_EVERY:
            self._freed = 0
            release_freed_memory()


class _Hook:
    """Replaces a parameter's new gradient with a streamed one. Autograd then adds to that with `add_`."""

    def __init__(self, name: str, parameter: Tensor, window: Window, downloader: Downloader, heap: _Heap) -> None:
        self._heap = heap
        self._name, self._window, self._downloader = f"{name}.grad", window, downloader
        self._buffer = window.store.allocate(parameter.numel(), parameter.dtype)
        self._user: weakref.ref[Gradient] | None = None  # This is the gradient that the buffer was last given to.

    def __call__(self, parameter: Tensor) -> None:
        grad = parameter.grad
        self._heap.note_freed(parameter.numel() * parameter.itemsize if parameter.is_cpu else 0)
        if type(grad) is not Tensor or grad.requires_grad or grad.layout != torch.strided or not is_dense(grad):
            return
        self._downloader.wait()  # A download keeps its gradient alive.
        is_taken = self._user is not None and self._user() is not None  # The caller kept an earlier gradient.
        if is_taken or (self._buffer.numel, self._buffer.dtype) != (grad.numel(), grad.dtype):
            self._buffer = self._window.store.allocate(grad.numel(), grad.dtype)
        gradient = Gradient(self._window, self._buffer, self._name, self._downloader)
        gradient.add(flat(grad))
        self._user = weakref.ref(gradient)
        parameter.grad = StreamedTensor.of(gradient, grad.dtype, grad.shape, grad.stride(), 0)
