"""A stand-in for accelerate's `Accelerator`, on which this trainer does not run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...config.launcher import local_rank
from ...distributed.ranks import Ranks


class Process:
    """The part of accelerate's `Accelerator` that scripts use through `trainer.accelerator`."""

    state = SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=None)

    def __init__(self, device: Any, ranks: Ranks) -> None:
        self.device, self._ranks = device, ranks
        self.num_processes, self.process_index, self.local_process_index = ranks.count, ranks.index, local_rank()
        self.is_main_process, self.is_local_main_process = ranks.index == 0, local_rank() == 0

    def print(self, *values: Any, **options: Any) -> None:
        """Call `print` with these arguments, on each machine's main process only."""
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        """Wait until every rank has got here."""
        self._ranks.gather(None)

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        """Return `model` itself, as the trainer never wraps it."""
        return model

    def gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, joined along the first dimension."""
        return torch.cat(self._ranks.gather(torch.atleast_1d(tensor.detach().cpu()))).to(tensor.device)

    gather_for_metrics = gather

    @contextmanager
    def split_between_processes(self, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield this rank's share of `inputs`."""
        yield inputs[self._ranks.share(len(inputs))]
