"""Collectives among the ranks. With one process, they communicate nothing."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..config.launcher import join_process_group, world
from ..config.settings import HardwareSettings

_Value = TypeVar("_Value")
_MEETING_TIME = timedelta(seconds=10)


@dataclass(frozen=True)
class Ranks:
    """This rank's place in the job, and its collectives. The defaults describe a single process.

    The ranks of one sequence-parallel group split each sequence. Those groups are data parallel to each other.

    Attributes:
        index: This process's rank.
        count: The world size.
        sequence_parallel_size: The number of ranks that split one sequence.
        is_sharded: Whether FSDP2 shards the model. Then every rank must run every micro-batch.
        sequence_parallel_group: The process group of the ranks that split this rank's sequences.
        host_group: A gloo group of all ranks, so that Python objects do not wait behind a GPU's kernels.
        exit_group: A group with a short timeout, for `all_exit_at`. A failure may leave the other groups stuck.
    """

    index: int = 0
    count: int = 1
    sequence_parallel_size: int = 1
    is_sharded: bool = False
    sequence_parallel_group: Any = None
    host_group: Any = None
    exit_group: Any = None

    @property
    def data_parallel_rank(self) -> int:
        return self.index // self.sequence_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return self.count // self.sequence_parallel_size

    @property
    def sequence_parallel_rank(self) -> int:
        return self.index % self.sequence_parallel_size

    @property
    def are_in_lockstep(self) -> bool:
        """Whether ranks wait for each other inside a forward pass, so that none can retry one alone."""
        return self.is_sharded or self.sequence_parallel_size > 1

    def share(self, count: int) -> slice:
        """Return this rank's part of a list of `count` items."""
        return slice(-(-count * self.index // self.count), -(-count * (self.index + 1) // self.count))

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's `value`, in the order of the ranks."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_results(self, action: Callable[[], _Value]) -> list[_Value]:
        """Run `action` and gather its results. If it fails on one rank, all raise, so none is left waiting."""
        try:
            result: Any = action()
        except BaseException as error:
            with suppress(Exception):  # Another rank may be gone, and this error came first.
                self.gather((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed with {failure}")
        return [value for value, _ in outcomes]

    def run_on_rank_0(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on rank 0 while the other ranks wait, and give its result to all."""
        return cast("_Value", self.gather_results(action if self.index == 0 else lambda: None)[0])

    def all_exit_at(self, step: int) -> bool:
        """On the way out of a run, tell whether every rank gets here within a few seconds, and is at `step`."""
        steps = [step] * self.count
        try:
            if self.count > 1:
                dist.all_gather_object(steps, step, self.exit_group)
        except RuntimeError:
            return False
        return set(steps) == {step}


def join_ranks(settings: HardwareSettings, device: torch.device) -> Ranks:
    """Start or join the job's process groups."""
    index, count = world()
    if count == 1:
        return Ranks()
    size = settings.ranks_per_sequence
    return Ranks(
        index,
        count,
        size,
        bool(settings.fsdp),
        *_process_groups(join_process_group(device, settings.ddp_timeout), size),
    )


@cache
def _process_groups(host_group: Any, sequence_parallel_size: int) -> tuple[Any, Any, Any]:
    """Create the sequence-parallel, host and exit groups, once for the job."""
    atexit.register(_process_groups.cache_clear)  # This runs before the default group is destroyed.
    sequence_group = dist.new_subgroups(sequence_parallel_size)[0] if sequence_parallel_size > 1 else None
    dist.barrier(host_group)  # The next group's short timeout also applies to creating it.
    return sequence_group, host_group, dist.new_group(backend="gloo", timeout=_MEETING_TIME)
