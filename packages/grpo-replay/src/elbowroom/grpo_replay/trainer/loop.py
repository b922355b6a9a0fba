"""The training loop. `TrainingLoop._step` is the GRPO algorithm, and the rest is epochs, callbacks and saving."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any, Protocol

from transformers import TrainerControl, TrainerState

from ..checkpoint.manager import CheckpointManager, Snapshot
from ..checkpoint.signals import StopRequests, exit_for_signal
from ..config.settings import LoopSettings
from ..errors import InputError
from ..memory.link import LinkMeter
from ..report.reporter import Reporter
from ..report.step_times import StepTimes
from ..rollout.source import GroupSource
from ..types import Metrics
from .learner import Learner
from .step_batches import StepBatches

logger = logging.getLogger(__name__)


class Host(Protocol):
    """What the loop needs of the trainer: transformers' callbacks, and two methods that users override."""

    control: TrainerControl

    def log(self, logs: Mapping[str, Any]) -> None: ...
    def evaluate(self) -> dict[str, Any]: ...
    def _notify(self, event: str) -> None: ...


class TrainingLoop:
    """One call of `train()`. The plain and the async trainer differ only in the `source` that they pass."""

    def __init__(
        self,
        host: Host,
        state: TrainerState,
        source: GroupSource,
        learner: Learner,
        reporter: Reporter,
        checkpoints: CheckpointManager,
        settings: LoopSettings,
        meter: LinkMeter,
    ) -> None:
        self._meter = meter
        self._host, self._source, self._learner, self._reporter = host, source, learner, reporter
        self.state, self.checkpoints, self.ranks = state, checkpoints, learner.ranks
        self._batches = StepBatches(settings.batches, source.batches_per_epoch)
        self.total_loss, self._is_in_epoch, self._saves_only_model = 0.0, False, settings.save_only_model
        self._before_step: Snapshot | None = None

        steps, steps_per_epoch = settings.max_steps, self._batches.steps_per_epoch
        if steps <= 0:
            if steps_per_epoch is None:
                raise InputError("`train_dataset` is a stream with no length, so `max_steps` must be set.")
            steps = math.ceil(settings.num_train_epochs * steps_per_epoch)
        if self.state.max_steps not in (0, steps) and self.ranks.index == 0:
            logger.warning("The schedule was for %d steps, and is for %d from here on.", self.state.max_steps, steps)
        self._steps_per_epoch = steps_per_epoch or steps
        self.state.max_steps, self.state.num_train_epochs = steps, math.ceil(steps / self._steps_per_epoch)

    def _step(self, stop_requests: StopRequests) -> None:
        times, moved = StepTimes(), self._meter.totals()
        while not self._batches.has_step():
            # Collect: sample completions, score them, compute advantages, and swap in replayed groups.
            asked_at = time.perf_counter()
            groups, sampled, source_metrics = self._source.collect(self.state)
            if sampled is not None:
                times.add_rollout(sampled, asked_at)
            self._reporter.add_rollout(sampled, source_metrics)
            # Prepare: add the log-probabilities that have to be taken before the weights change.
            self._batches.add(self._learner.prepare(groups))
        # Learn: compute the loss and accumulate its gradient, one micro-batch at a time.
        metrics = self._learner.accumulate(self._batches.take_step(), self.state.global_step)
        # Update: clip the gradient and step the optimiser. A signal waits until that is done.
        with stop_requests.uninterruptible():
            metrics |= self._update()
        # Report.
        self.total_loss += metrics["loss"]
        self._reporter.add_step(metrics | times.metrics() | self._meter.metrics_since(moved))

    def run(self, stop_requests: StopRequests) -> None:
        """Take steps until `max_steps`, a callback or a signal ends the run."""
        host, state = self._host, self.state
        while self._is_in_epoch or (state.global_step < state.max_steps and not host.control.should_training_stop):
            self._before_step = self._snapshot()
            # A checkpoint may have been saved in the middle of an epoch.
            left_in_epoch = -state.global_step % self._steps_per_epoch
            steps = left_in_epoch if self._is_in_epoch else self._steps_per_epoch
            self._is_in_epoch = True
            host._notify("on_epoch_begin")
            for _ in range(min(steps, state.max_steps - state.global_step)):
                host._notify("on_step_begin")
                self._step(stop_requests)
                host._notify("on_step_end")
                self._log_evaluate_save(stop_requests)
                self._before_step = self._snapshot()
                if host.control.should_epoch_stop or host.control.should_training_stop:
                    break
            self._is_in_epoch = False
            host._notify("on_epoch_end")
            self._log_evaluate_save(stop_requests)

    def state_dict(self) -> dict[str, Any]:
        position, report = self._source.state_dict() | self._batches.state_dict(), self._reporter.state_dict()
        parts = {"position": position, "report": report, "entropy_bonus": self._learner.entropy_bonus.state_dict()}
        return parts | {"total_loss": self.total_loss, "is_in_epoch": self._is_in_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state["position"])
        self._batches.load_state_dict(state["position"])
        self._reporter.load_state_dict(state["report"])
        self._learner.entropy_bonus.load_state_dict(state.get("entropy_bonus", {}))
        self.total_loss, self._is_in_epoch = state["total_loss"], state["is_in_epoch"]

    def save_last_step(self, alone: bool) -> bool:
        """Save the last complete step after an error, and return whether that interrupted an optimiser update.

        A step moves through the data before it changes any weight, so the snapshot from before it is saved.
        """
        was_updating, snapshot = self._learner.optimizer.abandon_step(), self._before_step
        if snapshot is None or snapshot.state.global_step != self.state.global_step:
            snapshot = self._snapshot()
        self.checkpoints.save(snapshot, alone, is_partly_updated=was_updating)
        return was_updating

    def _update(self) -> Metrics:
        try:
            return self._learner.optimizer.step(self._host._notify)
        finally:
            weights_changed = self._learner.policy.version > self.state.global_step
            if weights_changed:  # The step counts even if a callback then fails.
                self.state.global_step += 1
                self.state.epoch = self.state.global_step / self._steps_per_epoch
                if self._learner.reference is not None:
                    self._learner.reference.follow_policy(self.state.global_step)

    def _log_evaluate_save(self, stop_requests: StopRequests) -> None:
        # A callback's request, or a signal, may reach one rank alone.
        host, flags = self._host, self.ranks.gather(vars(self._host.control))
        vars(host.control).update({name: any(rank[name] for rank in flags) for name in flags[0]})
        if host.control.should_log and (averages := self._reporter.take_averages()):
            host.log(averages)
        if host.control.should_evaluate:
            host.evaluate()
        with stop_requests.uninterruptible():
            if any(self.ranks.gather(host.control.should_save)):
                self.save()
            if signal := max(self.ranks.gather(stop_requests.received)):
                stop_requests.stop_grace_timer()
                if self.checkpoints.needs_saving(self.state.global_step):
                    self.save(to_resume=True)
                exit_for_signal(signal)

    def save(self, to_resume: bool = False) -> None:
        """Write a checkpoint of the present step. One that is `to_resume` ignores `save_only_model`."""
        self.checkpoints.save(snapshot := self._snapshot(), only_model=self._saves_only_model and not to_resume)
        self.state.best_model_checkpoint = snapshot.state.best_model_checkpoint
        self._host._notify("on_save")

    def _snapshot(self) -> Snapshot:
        return self.checkpoints.snapshot(self.state, self.state_dict())
