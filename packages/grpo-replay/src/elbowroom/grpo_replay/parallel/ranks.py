"""Talking to the other ranks. With one process, every call is a plain one."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..config import GRPOConfig
from ..types import InputError
from .world import world

_Value = TypeVar("_Value")
_MEETING_TIME = timedelta(seconds=10)


@dataclass(frozen=True)
class Ranks:
    """Ranks that split one sequence are a team. Teams take different groups."""

    index: int = 0
    count: int = 1
    team_size: int = 1
    is_sharded: bool = False  # by FSDP2, so that every rank must make every pass
    team_group: Any = None
    host_group: Any = None  # for plain data, which should not wait behind a GPU's work
    exit_group: Any = None  # for `meet`, as a failure may leave a call open on the others

    @property
    def team(self) -> int:
        return self.index // self.team_size

    @property
    def teams(self) -> int:
        return self.count // self.team_size

    @property
    def place(self) -> int:
        """In its team."""
        return self.index % self.team_size

    def share(self, count: int) -> range:
        return range(-(-count * self.index // self.count), -(-count * (self.index + 1) // self.count))

    def gather(self, value: _Value) -> list[_Value]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_results(self, work: Callable[[], _Value]) -> list[_Value]:
        """If it fails on one rank, all raise, and none is left waiting."""
        try:
            result: Any = work()
        except BaseException as error:
            with suppress(Exception):  # Another rank may be gone, and this error came first.
                self.gather((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed with {failure}")
        return [value for value, _ in outcomes]

    def meet(self, step: int) -> bool:
        """On the way out of a run. Whether every rank comes here within a few seconds, and at this step."""
        steps = [step] * self.count
        try:
            if self.count > 1:
                dist.all_gather_object(steps, step, self.exit_group)
        except RuntimeError:
            return False
        return set(steps) == {step}

    def on_first(self, work: Callable[[], object]) -> None:
        """The others wait for it."""
        self.gather_results(lambda: self.index == 0 and work() is None)


def join_ranks(config: GRPOConfig, device: torch.device) -> Ranks:
    index, count = world()
    if count == 1:
        return Ranks()
    if not dist.is_initialized():
        if "MASTER_ADDR" not in os.environ:
            raise InputError(f"WORLD_SIZE is {count}, and there is no MASTER_ADDR. Start the run with torchrun.")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    team_size = config.ranks_per_sequence()
    return Ranks(index, count, team_size, bool(config.fsdp), *_groups(dist.group.WORLD, team_size))


@cache
def _groups(everyone: Any, team_size: int) -> tuple[Any, Any, Any]:
    team = dist.new_subgroups(team_size)[0] if team_size > 1 else None
    host = everyone if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    dist.barrier(host)  # The next group's short time limit holds for making it too.
    return team, host, dist.new_group(backend="gloo", timeout=_MEETING_TIME)


def _leave() -> None:
    _groups.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
