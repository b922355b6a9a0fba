"""Replaying a decode step as a CUDA graph, so that a token costs the host one launch."""

from collections.abc import Callable, Hashable

import torch


class StepGraphs:
    """The graphs of one rollout, which hold the addresses of its KV cache. They share one memory pool.

    `stream` is where they are captured. It should last, as cuBLAS keeps a workspace for each stream that it has seen.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step`, which must use the same tensors whenever it has the same `key`.

        Its first run is eager, so that kernels are compiled and workspaces exist before the second is captured.
        """
        if key not in self._graphs:
            self._graphs[key] = None
            self._on_capture_stream(step)
            return
        if (graph := self._graphs[key]) is None:
            graph = self._graphs[key] = torch.cuda.CUDAGraph()
            self._on_capture_stream(lambda: self._capture(graph, step))
        graph.replay()

    def _capture(self, graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> None:
        # `torch.cuda.graph` would also wait for the whole device. With async rollouts, another thread is using it.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()

    def _on_capture_stream(self, action: Callable[[], None]) -> None:
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                action()
        finally:
            current.wait_stream(self._stream)
