"""The context managers, which stand between autograd and the scheduler."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .saved import Kept, is_movable
from .schedule import Limits, Scheduler
from .sizes import byte_count
from .stats import Stats
from .tiers import TierOptions, tier_for
from .tiers.place import checked_folder

# With half of it on its way, a disk's uneven pace does not reach a forward pass on two cores.
DEFAULT_BUDGET = 64 * 2**20


class _Heads(threading.local):
    def __init__(self) -> None:
        self.running: set[int] = set()  # the modules, in this thread, that are to be left alone


heads = _Heads()


class _Offloaded(Kept):
    """Autograd drops this when it is done with the tensor, and that frees whatever the tensor has in any tier."""

    __slots__ = ("_number", "_scheduler")

    def __init__(self, tensor: Tensor, scheduler: Scheduler) -> None:
        self._number: int | None = None
        super().__init__(tensor)
        self._scheduler = scheduler
        self._number = scheduler.save(self.tensor, tensor.untyped_storage()._cdata)

    def unpack(self) -> Tensor:
        assert self._number is not None
        super().unpack()
        if self._scheduler.process != os.getpid():
            raise RuntimeError("A graph with offloaded activations cannot run backward in a forked process.")
        return self._scheduler.bring(self._number, torch._C._current_graph_task_id())  # type: ignore[no-any-return]

    def __del__(self) -> None:
        if self._number is not None:
            self._scheduler.forget(self._number)


class NoOpManager(saved_tensors_hooks):
    """Nothing that is saved inside it is offloaded."""

    def __init__(self) -> None:
        super().__init__(Kept, Kept.unpack)


class OffloadActivations:
    """Inside, what autograd saves for backward leaves the device: from a GPU to host memory and on to disk, and
    from a CPU to disk. Loss and gradients are bit for bit those of a plain run.

    Backward may run inside or afterwards. One instance serves many steps, and several live graphs.

    `device_budget` bytes of the latest tensors stay on each device. Unset, it is 64 MiB or the latest
    `max_fwd_stash_size` tensors, whichever is more. `host_budget` bounds the host memory that takes a GPU's
    tensors, and is half of the machine's unless set. Sizes are bytes, or text such as "2GiB".
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        min_offload_size: int | str = 1024,
        max_fwd_stash_size: int = 5,
        *,
        offload_dir: str | os.PathLike[str] | None = None,
        device_budget: int | str | None = None,
        host_budget: int | str | None = None,
    ) -> None:
        if not isinstance(max_fwd_stash_size, int) or max_fwd_stash_size < 0:
            raise ValueError(f"`max_fwd_stash_size` must be a count of tensors, not {max_fwd_stash_size!r}.")
        self._limits = Limits(
            DEFAULT_BUDGET if device_budget is None else byte_count("device_budget", device_budget),
            max_fwd_stash_size if device_budget is None else 0,
            byte_count("min_offload_size", min_offload_size),
        )
        self._options = TierOptions(
            pinned=use_pin_memory,
            in_background=use_streams,
            folder=None if offload_dir is None else checked_folder(offload_dir),
            host_budget=None if host_budget is None else byte_count("host_budget", host_budget),
        )
        self.stats = Stats()
        self._schedulers: dict[torch.device, Scheduler] = {}
        self._process = os.getpid()
        self._on_close: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        for scheduler in self._own_schedulers().values():
            scheduler.try_again()
        heads.running.clear()  # Ctrl-C inside a head leaves it marked
        saved_tensors_hooks(_uncompiled(self._pack), _uncompiled(_unpack)).__enter__()
        return self

    def __exit__(self, error_type: type[BaseException] | None = None, *_: object) -> None:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        for scheduler in list(self._own_schedulers().values()) if error_type is None else ():
            scheduler.make_room(thorough=True)

    def close(self) -> None:
        """Take the hooks off the model, and give back pinned memory and disk as soon as no graph needs them."""
        while self._on_close:
            self._on_close.pop()()
        self._schedulers = {}

    def update_model_params(self, model: nn.Module) -> None:
        """For scripts that were written for TRL. Parameters stay without being listed."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedulers": {}, "_on_close": []}

    def _pack(self, tensor: Tensor) -> Kept:
        if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
            return Kept(tensor)
        # What backward itself saves, as when a checkpoint runs again, is needed at once.
        is_needed_soon = heads.running or torch._C._current_graph_task_id() != -1
        if is_needed_soon or not is_movable(tensor) or not self._is_worth_moving(tensor):
            self.stats.kept_tensors += 1
            self.stats.kept_bytes += tensor.numel() * tensor.element_size()
            return Kept(tensor)
        scheduler = self._own_schedulers().get(tensor.device) or self._schedulers.setdefault(
            tensor.device, Scheduler(tier_for(tensor.device, self._options), self._limits, self.stats)
        )
        saved = _Offloaded(tensor, scheduler)
        scheduler.make_room(thorough=False)
        return saved

    def _own_schedulers(self) -> dict[torch.device, Scheduler]:
        if self._process != os.getpid():  # a fork has no threads, and must not write to its parent's file
            self._schedulers, self._process = {}, os.getpid()
        return self._schedulers

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return tensor.untyped_storage().nbytes() >= self._limits.smallest


def _unpack(saved: Kept) -> Tensor:
    return saved.unpack()


def _uncompiled(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The compiler would trace a hook that runs between two of its graphs. It is not imported just to be told so."""
    return torch.compiler.disable(hook) if "torch._dynamo" in sys.modules else hook
