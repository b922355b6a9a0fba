"""What lasts for one call of `train()`: its groups, its reports and its checkpoints."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerState

from .batching import StepBatches
from .checkpoint.keeper import Keeper, Snapshot
from .checkpoint.position import dump_position, load_position
from .config import GRPOConfig
from .experience import Collector
from .optimizer import Stepper
from .parallel.world import local_rank, world
from .report.reporter import Reporter
from .source import Dispatch, GroupSource
from .types import Group, InputError


class Run:
    def __init__(
        self,
        dataset: Any,
        config: GRPOConfig,
        collector: Collector,
        stepper: Stepper,
        keeper: Keeper,
        dispatch: Dispatch,
        prepare: Callable[[list[Group]], list[Group]],
        resume_from: str | os.PathLike[str] | bool | None,
    ) -> None:
        self.resumption = resumption = keeper.open(resume_from) if resume_from else None
        self.state = state = replace(
            TrainerState() if resumption is None else resumption.state,
            train_batch_size=config.per_device_train_batch_size,
            is_world_process_zero=world()[0] == 0,
            is_local_process_zero=local_rank() == 0,
        )
        self._keeper, self._stepper, self._prepare = keeper, stepper, prepare
        self._before_step: Snapshot | None = None
        self._source = GroupSource(dataset, collector, config, state, dispatch)
        self.batches = StepBatches(self._next_generation, self._source.feed.batches_per_epoch, config)
        state.max_steps = config.max_steps
        if config.max_steps <= 0:
            if self.batches.steps_per_epoch is None:
                raise InputError("`train_dataset` is a stream with no length, so `max_steps` must be set.")
            state.max_steps = math.ceil(config.num_train_epochs * self.batches.steps_per_epoch)
        self.steps_per_epoch = self.batches.steps_per_epoch or state.max_steps
        state.num_train_epochs = math.ceil(state.max_steps / self.steps_per_epoch)
        state.compute_steps(config, state.max_steps)

        if resumption is not None:
            position = resumption.progress["position"]
            load_position(position, resumption.batch_size, self._source, self.batches, collector.codec)
            if state.max_steps != resumption.state.max_steps:
                old, new = resumption.state.max_steps, state.max_steps
                resumption.changes.append(f"The schedule was for {old} steps, and is for {new} from here on.")
        stepper.start(state.max_steps, state.global_step)
        if resumption is not None:
            resumption.restore_tensors()
        self.total_loss: float = 0.0 if resumption is None else resumption.progress["total_loss"]
        self.is_in_epoch: bool = resumption is not None and resumption.progress["is_in_epoch"]  # its end is still due
        self.reporter = Reporter(config, state, None if resumption is None else resumption.progress["report"])

    @property
    def is_saved(self) -> bool:
        return self._keeper.last_step == self.state.global_step

    @property
    def has_trained(self) -> bool:
        return self.state.global_step > self._keeper.first_step

    @property
    def last_checkpoint(self) -> Path | None:
        return self._keeper.last_folder

    def whole_checkpoint_text(self) -> str:
        return self._keeper.whole_checkpoint_text()

    def begin_epoch(self) -> int:
        """Or go on with the one that a checkpoint was saved in. Gives the steps that it has left."""
        step, was_in_epoch, self.is_in_epoch = self.state.global_step, self.is_in_epoch, True
        return min(-step % self.steps_per_epoch if was_in_epoch else self.steps_per_epoch, self.state.max_steps - step)

    def mark(self) -> None:
        """Call it between steps. The next one moves through the data before it changes any weight."""
        self._before_step = self._snapshot()

    def save(self) -> None:
        self._keeper.save(snapshot := self._snapshot())
        self.state.best_model_checkpoint = snapshot.state.best_model_checkpoint

    def save_last_step(self, alone: bool) -> bool:
        """After an error at any point. Gives whether that was in the middle of an update.

        Args:
            alone: Whether this rank saves without the others.
        """
        is_torn, marked = self._stepper.abandon_step(), self._before_step
        is_in_step = marked is not None and marked.state.global_step == self.state.global_step
        self._keeper.save(marked if marked is not None and is_in_step else self._snapshot(), alone)
        return is_torn

    def _snapshot(self) -> Snapshot:
        position = dump_position(self._source, self.batches)
        progress = {"position": position, "total_loss": self.total_loss, "report": self.reporter.progress()}
        return self._keeper.snapshot(self.state, progress | {"is_in_epoch": self.is_in_epoch})

    def _next_generation(self) -> list[Group]:
        groups, experience, metrics = self._source.next_generation()
        self.reporter.add_rollout(experience, metrics)
        return self._prepare(groups)
