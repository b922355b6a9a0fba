"""The base class of torch.cuda.CUDAGraph. The native part holds its operators, and this its Triton launches."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .native import native

_MODES = ("global", "thread_local", "relaxed")
_pool_numbers = itertools.count(1)
_by_handle: "weakref.WeakValueDictionary[int, GraphBase]" = weakref.WeakValueDictionary()


def new_pool() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def capturing_graph() -> "GraphBase | None":
    """The graph that the current stream is being captured into."""
    return _by_handle.get(native.current_capture())


class GraphBase:
    def __new__(cls, keep_graph: bool = False) -> Any:
        graph = super().__new__(cls)
        graph._handle, graph._is_captured = None, False
        return graph

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if self._handle is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool = pool or new_pool()
        self._handle = native.graph_begin(self._pool[1], _MODES.index(capture_error_mode))
        self._destroy = weakref.finalize(self, native.graph_destroy, self._handle)
        self._launches: list[tuple[int, Callable[[], None]]] = []  # Each follows this many native nodes.
        _by_handle[self._handle] = self

    def capture_end(self) -> None:
        native.graph_end(self._handle)
        self._is_captured = True

    def add_launch(self, name: str, launch: Callable[[], None], addresses: Iterable[int]) -> None:
        """Record a kernel that is not one of torch's, with the device memory that it uses."""
        for address in addresses:
            native.graph_use(self._handle, address, name)
        self._launches.append((native.graph_size(self._handle), launch))

    def replay(self) -> None:
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        native.graph_launch(self._handle)
        done = 0
        for position, launch in self._launches:
            native.graph_run(self._handle, done, position)
            launch()
            done = position
        native.graph_run(self._handle, done, native.graph_size(self._handle))

    def reset(self) -> None:
        if self._handle is not None:
            self._destroy()
        self._handle, self._is_captured = None, False

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        """There is nothing to prepare."""

    def register_generator_state(self, generator: Any) -> None:
        """Every generator goes on from its present state at each replay."""
