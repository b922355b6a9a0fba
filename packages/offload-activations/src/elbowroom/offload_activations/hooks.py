"""The context managers. They install saved-tensor hooks that pass autograd's activations to a scheduler."""

import os
import threading
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from .private_api import backward_pass_id, base_of, skip_compilation, storage_id
from .saved import SavedTensor, is_movable
from .schedule import Limits, Scheduler
from .sizes import parse_bytes
from .stats import Stats
from .tiers import make_tier
from .tiers.place import checked_folder

# With half of this budget being written at a time, an uneven disk did not stall a forward pass on two cores.
DEFAULT_BUDGET = 64 * 2**20


class _ThreadState(threading.local):
    """State that each thread has separately, as it has a separate stack of saved-tensor hooks in PyTorch."""

    def __init__(self) -> None:
        self.running_heads: set[int] = set()  # While one of these modules runs, nothing is offloaded.
        self.entered_hooks: list[saved_tensors_hooks] = []


thread_state = _ThreadState()


class _OffloadedTensor(SavedTensor):
    """A saved tensor that a scheduler may offload. When autograd drops it, its space in every tier is freed."""

    __slots__ = ("_number", "_scheduler")

    def __init__(self, tensor: Tensor, scheduler: Scheduler) -> None:
        self._number: int | None = None
        super().__init__(tensor)
        self._scheduler = scheduler
        self._number = scheduler.save(self.tensor, storage_id(tensor.untyped_storage()))

    def unpack(self) -> Tensor:
        """Return the tensor on its device, and wait for it if it was offloaded."""
        assert self._number is not None
        super().unpack()
        if self._scheduler.process != os.getpid():
            raise RuntimeError("A graph with offloaded activations cannot run backward in a forked process.")
        return self._scheduler.load(self._number, backward_pass_id())  # type: ignore[no-any-return]

    def __del__(self) -> None:
        if self._number is not None:
            self._scheduler.release(self._number)


class NoOpManager(saved_tensors_hooks):
    """A context manager that turns activation offloading off for the code inside it.

    Use it inside `OffloadActivations` around code whose activations backward needs first, such as a custom loss. It
    takes no arguments.
    """

    def __init__(self) -> None:
        super().__init__(SavedTensor, SavedTensor.unpack)


class OffloadActivations:
    """A context manager that offloads the tensors that autograd saves for backward.

    Activations move from a GPU to host memory and then to disk, and from a CPU to disk. Loss and gradients are
    bit-equal to a run without offloading. Backward may run inside the context or after it. One instance can serve many
    steps, several live graphs and several threads.

    Sizes are a number of bytes, or text such as "2GiB" or "500MB".

    Example:
        >>> offload = OffloadActivations()
        >>> with offload:
        ...     loss = model(**batch).loss
        >>> loss.backward()

    Args:
        use_pin_memory: Whether to pin the host memory that receives a GPU's tensors.
        use_streams: Whether to copy in the background, on a side stream for a GPU and on threads for the disk.
        min_offload_size: Tensors smaller than this size stay on the device.
        max_fwd_stash_size: How many of the most recent tensors may stay on the device, whatever their size. It is
            ignored when `device_budget` is given.
        offload_dir: The folder for the scratch file. The default is the temporary folder, or `/var/tmp` or `~/.cache`
            if the temporary folder is RAM-backed.
        device_budget: The size of the most recent tensors that stay on each device. The default is 64 MiB, or the last
            `max_fwd_stash_size` tensors if they are larger.
        host_budget: The host memory for each GPU's tensors. Tensors beyond it go to disk. The default is half of the
            machine's memory, divided among its ranks.

    Attributes:
        stats: Counts of the bytes and tensors that were offloaded or kept. `stats.reset()` sets them to zero.

    Raises:
        ValueError: If a size or `max_fwd_stash_size` is invalid, or `offload_dir` is not a writable folder.
        RuntimeError: During backward, if an activation cannot be read back, was edited in place, or was saved before
            the process forked. A failed write only warns, and the activations stay in memory for that step.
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
            DEFAULT_BUDGET if device_budget is None else parse_bytes("device_budget", device_budget),
            max_fwd_stash_size if device_budget is None else 0,
            parse_bytes("min_offload_size", min_offload_size),
        )
        self._make_tier = partial(
            make_tier,
            pin=use_pin_memory,
            background=use_streams,
            folder=None if offload_dir is None else checked_folder(offload_dir),
            host_budget=None if host_budget is None else parse_bytes("host_budget", host_budget),
        )
        self.stats = Stats()
        self._schedulers: dict[torch.device, Scheduler] = {}
        self._process = os.getpid()
        self._head_hooks: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        """Start offloading the tensors that this thread saves, and return the manager."""
        for scheduler in self._process_schedulers().values():
            scheduler.retry_after_failure()
        thread_state.running_heads.clear()  # Ctrl-C inside a head skips the hook that removes it.
        hooks = saved_tensors_hooks(skip_compilation(self._pack), skip_compilation(_unpack))
        hooks.__enter__()
        thread_state.entered_hooks.append(hooks)
        return self

    def __exit__(self, error_type: type[BaseException] | None = None, *_: object) -> None:
        """Stop offloading new tensors. Unless the block raised, offload those that are still over the budget."""
        thread_state.entered_hooks.pop().__exit__()
        if error_type is None:
            for scheduler in list(self._process_schedulers().values()):
                scheduler.make_room(check_all=True)

    def close(self) -> None:
        """Remove this manager's hooks from the model, and free its pinned memory and scratch file.

        Graphs that are still alive can run backward. The memory and the file are freed when the last of them is gone.
        """
        while self._head_hooks:
            self._head_hooks.pop().remove()
        self._schedulers = {}

    def update_model_params(self, model: nn.Module) -> None:
        """Do nothing. This method exists so that scripts written for TRL run unchanged.

        Args:
            model: Ignored. Parameters are never offloaded, so they need not be listed.
        """

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedulers": {}, "_head_hooks": []}

    def _pack(self, tensor: Tensor) -> SavedTensor:
        """Wrap a tensor that autograd is saving, and pass it to its device's scheduler if it can be offloaded."""
        if isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter):
            return SavedTensor(tensor)
        # A tensor saved during backward, such as by checkpoint recomputation, is needed right away.
        is_needed_soon = thread_state.running_heads or backward_pass_id() != -1
        if is_needed_soon or not is_movable(tensor) or not self._is_worth_moving(tensor):
            self.stats.kept_tensors += 1
            self.stats.kept_bytes += tensor.numel() * tensor.element_size()
            return SavedTensor(tensor)
        scheduler = self._process_schedulers().get(tensor.device) or self._schedulers.setdefault(
            tensor.device, Scheduler(self._make_tier(tensor.device), self._limits, self.stats)
        )
        saved = _OffloadedTensor(tensor, scheduler)
        scheduler.make_room(check_all=False)
        return saved

    def _process_schedulers(self) -> dict[torch.device, Scheduler]:
        """Return the schedulers that this process made, by device."""
        if self._process != os.getpid():  # A forked child has no workers, and must not write to its parent's file.
            self._schedulers, self._process = {}, os.getpid()
        return self._schedulers

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        """Tell whether the tensor's storage is large enough to offload, and no CUDA graph is being captured."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return tensor.untyped_storage().nbytes() >= self._limits.min_bytes


def _unpack(saved: SavedTensor) -> Tensor:
    return saved.unpack()
