"""Replaying a decode step as a CUDA graph, so that a token costs the host one launch."""

import logging
from collections.abc import Callable, Hashable

import torch

from ..oom_retry import is_any_oom

logger = logging.getLogger(__name__)


class StepGraphs:
    """The graphs of one rollout, which hold the addresses of its KV cache. They share one memory pool.

    `stream` is where they are captured. It should last, as cuBLAS keeps a workspace for each stream that it has seen.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._has_failed = False

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step`, which must use the same tensors whenever it has the same `key`.

        Its first run is eager, so that kernels are compiled and workspaces exist before the second is captured.
        """
        is_warm, graph = key in self._graphs, self._graphs.setdefault(key, None)
        if is_warm and graph is None and not self._has_failed:
            graph = self._graphs[key] = self._captured(step)
        if graph is None or self._has_failed:
            self._on_capture_stream(step)
        else:
            graph.replay()

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """Capture a step, which computes nothing. Return None if that fails, as it does if any thread synchronizes."""
        graph = torch.cuda.CUDAGraph()

        def capture() -> None:
            # `torch.cuda.graph` would also wait for the whole device. With async rollouts, another thread is using it.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()

        torch.cuda.empty_cache()  # During a capture, the allocator cannot free what the eager step has left.
        try:
            self._on_capture_stream(capture)
        except RuntimeError as error:
            if is_any_oom(error):
                raise
            logger.warning("A CUDA graph could not be captured, so this rollout goes on eagerly: %s", error)
            self._has_failed = True
            return None
        return graph

    def _on_capture_stream(self, action: Callable[[], None]) -> None:
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                action()
        finally:
            current.wait_stream(self._stream)
