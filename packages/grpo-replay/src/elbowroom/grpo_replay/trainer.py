"""The trainer: it puts the parts together, and runs the loop."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import set_seed
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from .batching import StepBatches
from .config import GRPOConfig
from .data.feed import checked_rows
from .data.prompts import PromptCodec
from .data.survey import survey
from .evaluation import evaluate_rows
from .experience import Collector
from .learner import Learner
from .model.architecture import context_length
from .model.hardware import choose_hardware
from .model.loading import ModelSource, load_tokenizer, prepare_model
from .model.policy import Policy
from .model.reference import Reference
from .optimizer import Stepper
from .report.files import without_nan
from .report.reporter import Reporter
from .report.trackers import tracker_names
from .rewards.models import reward_callables
from .rewards.scorer import Scorer
from .rollout.local import LocalRollout
from .rollout.sampling import Sampling
from .saving import Checkpoints, save_model
from .script_helpers import ScriptHelpers
from .source import GroupSource
from .types import Group, InputError, Metrics

Reward = Callable[..., Any] | nn.Module | str


class GRPOTrainer(ScriptHelpers):
    """Trains a causal language model with GRPO. The arguments are those of TRL's trainer, in the same order.

    `model` is a hub name, a folder or a model. A reward function takes `prompts`, `completions`,
    `completion_ids` and the data's other columns as keywords, and returns a number or None for each
    completion. A data set is a `datasets` one, or any sequence or stream of mappings with a "prompt".
    """

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: Reward | Sequence[Reward] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self.args = args = GRPOConfig() if args is None else args
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._check_arguments()
        hardware = choose_hardware(args, getattr(model, "device", None))
        if args.tf32 is not None and hardware.device.type == "cuda":
            torch.backends.cuda.matmul.fp32_precision = "tf32" if args.tf32 else "ieee"
        datasets = [("train_dataset", train_dataset), *_named_parts(eval_dataset, "eval_dataset")]
        data = survey((name, dataset) for name, dataset in datasets if dataset is not None)
        scorer = Scorer(reward_callables(reward_funcs, reward_processing_classes, args, hardware), args)
        if data.columns:
            scorer.check_arguments(data.columns)

        self.processing_class = load_tokenizer(model, processing_class, args)
        set_seed(args.seed)
        self.model = prepare_model(model, args, hardware, peft_config, quantization_config)
        self._policy = Policy(self.model, args, hardware)
        self._reference = Reference(self._policy, args) if args.beta else None
        self._stepper = Stepper(self.model, args, hardware, *optimizers)
        self._learner = Learner(self._policy, self._stepper, args)

        codec = PromptCodec(self.processing_class, args.chat_template_kwargs, context_length(self.model))
        for row in data.longest_rows:
            codec.encode(row)
        sampling = Sampling.from_config(args, codec.stop_ids(self.model, data.has_chat), self._policy.head.out_features)
        self._collector = Collector(LocalRollout(self._policy, sampling), codec, scorer, args)

        self.state, self.control = TrainerState(), TrainerControl()
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())], self.model, self.processing_class, self.optimizer, None
        )
        self._reporter: Reporter | None = None  # while a run lasts
        self._notify("on_init_end")

    @property
    def optimizer(self) -> Any:
        return self._stepper.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._stepper.schedule

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Run for `max_steps`, or else `num_train_epochs`. Calling it again goes on from the trained weights."""
        if resume_from_checkpoint:
            raise InputError("`resume_from_checkpoint` is not supported. Pass the checkpoint as `model`.")
        if self.train_dataset is None:
            raise InputError("`train()` needs a `train_dataset`.")
        started = time.perf_counter()
        batches = self._begin_run()
        assert self._reporter is not None
        try:
            self._notify("on_train_begin")
            if self.args.eval_on_start:
                self.evaluate()
            loss = self._loop(batches, self._reporter)
            metrics = self._run_summary(loss, time.perf_counter() - started)
            self.log(metrics)
            self._notify("on_train_end")
        finally:
            self._reporter.close()
            self._reporter = None
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Sample and score each held-out prompt. With a mapping of data sets, metrics carry their names."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, Mapping):
            dataset = self.eval_dataset[dataset]
        if dataset is None:
            raise InputError("`evaluate()` needs an `eval_dataset`.")
        metrics: dict[str, Any] = {}
        for name, part in _named_parts(dataset, metric_key_prefix):
            rows = checked_rows(part, "eval_dataset")
            figures = evaluate_rows(rows, self._collector, self._measure, self.args, self.state)
            metrics |= without_nan({f"{name}_{key}": value for key, value in figures.items()})
        self.log(metrics)
        self._notify("on_evaluate", metrics=metrics)
        self._note_best(metrics)  # after the callbacks, which compare with the best so far
        return metrics

    def save_model(self, output_dir: str | PathLike[str] | None = None) -> None:
        """Write the adapter or the whole model, with the tokenizer, for plain peft or transformers to load."""
        save_model(self.model, self.processing_class, self.args, Path(output_dir or self._output_dir))

    def save_state(self) -> None:
        """Write `state` to trainer_state.json in `output_dir`."""
        self._output_dir.mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(str(self._output_dir / "trainer_state.json"))

    def log(self, logs: Mapping[str, Any]) -> None:
        """Add an entry to `state.log_history`, and pass it to trackers and callbacks."""
        logs = without_nan(logs) | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        if self._reporter is not None:
            self._reporter.log(self.state.log_history[-1])
        self._notify("on_log", logs=logs)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def _loop(self, batches: StepBatches, reporter: Reporter) -> float:
        """Gives the mean loss."""
        state, total_loss = self.state, 0.0
        steps_per_epoch = batches.steps_per_epoch or state.max_steps
        while not self.control.should_training_stop:
            self._notify("on_epoch_begin")
            for _ in range(steps_per_epoch):
                self._notify("on_step_begin")
                started = time.perf_counter()
                groups = batches.next_step()
                metrics = self._learner.accumulate(groups, state.global_step)
                metrics |= self._stepper.step(
                    before=lambda: self._notify("on_pre_optimizer_step"),
                    after=lambda: self._notify("on_optimizer_step"),
                )
                state.global_step += 1
                state.epoch = state.global_step / steps_per_epoch
                if self._reference is not None:
                    self._reference.follow_policy(state.global_step)
                total_loss += metrics["loss"]
                reporter.add_step(metrics | {"step_time": time.perf_counter() - started})
                self._notify("on_step_end")
                self._log_evaluate_save(reporter)
                if self.control.should_epoch_stop or self.control.should_training_stop:
                    break
            self._notify("on_epoch_end")
            self._log_evaluate_save(reporter)
        return total_loss / max(state.global_step, 1)

    def _begin_run(self) -> StepBatches:
        args = self.args
        self.state = state = TrainerState(train_batch_size=args.per_device_train_batch_size)
        self.control = TrainerControl()
        source = GroupSource(self.train_dataset, self._collector, args, state)

        def next_generation() -> list[Group]:
            groups, experience, replay_metrics = source.next_generation()
            reporter.add_rollout(experience, replay_metrics)
            return self._with_reference(groups)

        batches = StepBatches(next_generation, source.feed.batches_per_epoch, args)
        state.max_steps = args.max_steps
        if args.max_steps <= 0:
            if batches.steps_per_epoch is None:
                raise InputError("`train_dataset` is a stream with no length, so `max_steps` must be set.")
            state.max_steps = math.ceil(args.num_train_epochs * batches.steps_per_epoch)
        state.num_train_epochs = math.ceil(state.max_steps / (batches.steps_per_epoch or state.max_steps))
        state.compute_steps(args, state.max_steps)
        self._stepper.start(state.max_steps)
        self.callback_handler.lr_scheduler = self.lr_scheduler
        self._checkpoints = Checkpoints(self._output_dir, args.save_total_limit)
        self._reporter = reporter = Reporter(args, state)
        return batches

    def _log_evaluate_save(self, reporter: Reporter) -> None:
        if self.control.should_log and (averages := reporter.take_averages()):
            self.log(averages)
        if self.control.should_evaluate:
            self.evaluate()
        if self.control.should_save:
            self._checkpoints.save(self.model, self.processing_class, self.args, self.state)
            self._notify("on_save")

    def _notify(self, event: str, **details: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **details)

    def _with_reference(self, groups: list[Group]) -> list[Group]:
        return groups if self._reference is None else self._reference.with_logps(groups)

    def _measure(self, groups: list[Group]) -> Metrics:
        return self._learner.measure(self._with_reference(groups), self.state.global_step)

    def _note_best(self, metrics: Mapping[str, Any]) -> None:
        if not self.args.metric_for_best_model or self._reporter is None:
            return
        name = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        if name not in metrics:
            raise InputError(f"`metric_for_best_model` is {name!r}, and the metrics are {sorted(metrics)}.")
        value, best = metrics[name], self.state.best_metric
        if value is not None and (best is None or (value > best if self.args.greater_is_better else value < best)):
            self.state.best_metric, self.state.best_global_step = value, self.state.global_step

    def _run_summary(self, loss: float, seconds: float) -> Metrics:
        args, steps = self.args, self.state.global_step
        completions = steps * args.per_device_train_batch_size * args.gradient_accumulation_steps
        return {
            "train_runtime": seconds,
            "train_samples_per_second": completions / seconds,
            "train_steps_per_second": steps / seconds,
            "train_loss": loss,
        }

    def _check_arguments(self) -> None:
        args = self.args
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"`args` must be elbowroom's GRPOConfig, not {type(args).__module__}.{type(args).__name__}."
            )
        GRPOConfig.__post_init__(args)
        if self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("`eval_strategy` or `eval_on_start` is set, but there is no `eval_dataset`.")
        tracker_names(args)


def _named_parts(dataset: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(dataset, Mapping):
        return [(f"{name}_{key}", part) for key, part in dataset.items()]
    return [(name, dataset)]
