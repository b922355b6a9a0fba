"""Copying of gradients from a GPU to the host, on a side stream and a thread, while backward goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .buffer import PIECE, pieces
from .gpu import Gpu

Consumer = Callable[[int, Tensor], None]  # It takes the index of a piece's first element, and the piece on the CPU.


class Downloader:
    """Hands flat tensors to consumers piece by piece. One tensor is in flight at a time, which bounds device memory."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = Gpu(device) if device.type == "cuda" else None
        self._running: Future[None] | None = None
        if self._gpu is not None:
            self._stream = self._gpu.new_stream()
            self._staging = [self._gpu.pinned_memory(PIECE * torch.float64.itemsize) for _ in range(2)]
            self._worker = ThreadPoolExecutor(1, "elbowroom-gradients", self._gpu.enter_thread)

    def start(self, values: Tensor, consume: Consumer) -> None:
        """Start on `values`, which must not change until `wait` returns. On a CPU the work is done at once."""
        self.wait()
        if self._gpu is None:
            for first, stop in pieces(len(values)):
                consume(first, values[first:stop])
        else:
            self._stream.wait_stream(self._gpu.current_stream())  # The values must be computed before they are copied.
            self._running = self._worker.submit(self._download, self._gpu, [values], consume)

    def wait(self) -> None:
        """Wait until the tensor in flight is consumed, and raise its error if it had one."""
        if (running := self._running) is not None:
            running.exception()
            self._running = None
            running.result()

    def _download(self, gpu: Gpu, pending: list[Tensor], consume: Consumer) -> None:
        """Copy each piece of the one tensor in `pending`, while the piece before it is consumed."""
        # The pool holds a job's arguments until after `wait` returns, so this frame must own the tensor alone.
        values = pending.pop()

        def copy(index: int) -> tuple[Tensor, Any]:
            part = values[index * PIECE : (index + 1) * PIECE]
            staging = self._staging[index % 2][: part.nbytes].view(part.dtype)
            gpu.copy(staging, part, self._stream)
            return staging, self._stream.record_event()

        upcoming = copy(0)
        for index, (first, stop) in enumerate(pieces(len(values))):
            staging, copied = upcoming
            if stop < len(values):
                upcoming = copy(index + 1)
            copied.synchronize()
            consume(first, staging)
