"""The trainer: it puts the parts together, and runs the loop."""

import copy
import logging
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import nn
from transformers import set_seed
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from .checkpoint.identity import ModelIdentity
from .checkpoint.keeper import Keeper, Resumption
from .checkpoint.signals import StopRequests, leave
from .config import GRPOConfig
from .data.feed import checked_rows
from .data.prompts import PromptCodec
from .data.survey import Survey, check_first_rows, survey
from .early_exit import close_quietly, saving_on_exit
from .evaluation import evaluate_rows
from .experience import Collector
from .learner import Learner
from .locks import run_lock
from .memory.planner import make_plan
from .memory.savers import Savers, release_leftovers
from .memory.sizes import size_text
from .memory.workload import describe_work
from .model.architecture import adapter_names, context_length, unwrapped
from .model.hardware import Hardware, choose_hardware
from .model.loading import load_tokenizer, prepare_model
from .model.origin import ModelSource, Origin, find_origin, hub_options
from .model.policy import Policy
from .model.reference import Reference
from .model.refusals import check_can_train
from .model.rescoring import Rescorer
from .optimizer import Stepper
from .output_folder import clear_unfinished_saves
from .parallel.replicas import copy_from_first
from .parallel.sharding import trainable
from .parallel.world import world
from .report.files import without_nan
from .report.reporter import say
from .report.trackers import tracker_names
from .rewards.models import reward_callables, reward_models_among
from .rewards.scorer import Scorer
from .rollout.local import LocalRollout
from .rollout.sampling import Sampling
from .rollout.vllm.engine import VllmRollout
from .run import Run
from .saving import ModelSaver, processor_files, stop_at, whole_state
from .script_helpers import ScriptHelpers
from .source import Dispatch
from .types import Group, InputError, Metrics

logger = logging.getLogger(__name__)

_MODES = ("async_grpo", "sequence_parallel")

_Init = TypeVar("_Init", bound=Callable[..., None])
Reward = Callable[..., Any] | nn.Module | str


def _frees_when_refused(init: _Init) -> _Init:
    """A caller may try again while it holds the error, whose frames would keep a tokenizer against the budget."""

    @wraps(init)
    def checked(self: Any, *arguments: Any, **options: Any) -> None:
        try:
            init(self, *arguments, **options)
        except InputError as refusal:
            vars(self).clear()
            traceback.clear_frames(refusal.__traceback__)
            raise

    return cast("_Init", checked)


class GRPOTrainer(ScriptHelpers):
    """Trains a causal language model with GRPO. The arguments are those of TRL's trainer, in the same order.

    `model` is a hub name, a folder or a model. A reward function takes `prompts`, `completions`,
    `completion_ids` and the data's other columns as keywords, and returns a number or None for each
    completion. A data set is a `datasets` one, or any sequence or stream of mappings with a "prompt".
    """

    _mode: ClassVar[str | None] = None  # the option that stands for this class

    @_frees_when_refused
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
        self.args = args = self._own_config(GRPOConfig() if args is None else args)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._check_arguments(optimizers[0])
        hardware = choose_hardware(args, getattr(model, "device", None))
        self._ranks = hardware.ranks
        if args.tf32 is not None and hardware.device.type == "cuda":
            torch.backends.cuda.matmul.fp32_precision = "tf32" if args.tf32 else "ieee"
        named = [("train_dataset", train_dataset), *_named_parts(eval_dataset, "eval_dataset")]
        columns = check_first_rows(datasets := [(name, dataset) for name, dataset in named if dataset is not None])
        scorer = Scorer(rewards := reward_callables(reward_funcs, reward_processing_classes, args, hardware), args)
        scorer.check_arguments(columns)
        source = find_origin(model, args, hardware, peft_config, quantization_config)
        check_can_train(source, args, peft_config)
        self.processing_class = tokenizer = load_tokenizer(model, processing_class, args, source)
        codec = PromptCodec(tokenizer, args.chat_template_kwargs, context_length(source))
        data = survey(datasets, codec, exact=args.memory_budget is not None or args.sequence_parallel)
        scorer.check_arguments(data.columns)

        plan = None
        if args.memory_budget is not None:
            release_leftovers()
            plan = make_plan(describe_work(source, rewards, data.longest_prompt, args, hardware, peft_config))
        self._savers = Savers(args, hardware, plan)
        # A model that is loaded already may be over the budget until it is streamed.
        with self._savers.within_budget() if isinstance(source, Origin) else nullcontext():
            for judge in reward_models_among(rewards):
                judge.load(self._savers.own_size("A reward model"))
            self._set_up_learning(source, hardware, peft_config, optimizers)
            stop_ids = self._set_up_sampling(data, codec, scorer)
        files = processor_files(self.model, source.hub_options if isinstance(source, Origin) else hub_options(args))
        preprocessors = [tokenizer, *([processing_class] if hasattr(processing_class, "tokenizer") else [])]
        self._saver = ModelSaver(self.model, preprocessors, files, stop_ids, args)

        self.state, self.control = TrainerState(), TrainerControl()
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())], self.model, self.processing_class, self.optimizer, None
        )
        self._run: Run | None = None
        self._keeper: Keeper | None = None  # the last run's
        self._notify("on_init_end")

    @property
    def optimizer(self) -> Any:
        return self._stepper.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._stepper.schedule

    def train(self, resume_from_checkpoint: str | PathLike[str] | bool | None = None) -> TrainOutput:
        """Run for `max_steps`, or else `num_train_epochs`. Calling it again goes on from the trained weights.

        `resume_from_checkpoint` is a checkpoint's folder, or True for the last one in `output_dir`.
        """
        if self.train_dataset is None:
            raise InputError("`train()` needs a `train_dataset`.")
        started = time.perf_counter()
        with ExitStack() as resources:
            given = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
            self._ranks.on_first(lambda: self._take_output_dir(resources))
            with self._savers.within_budget():
                run = self._begin_run(given, resources)
            first_step = self.state.global_step
            stop_requests = resources.enter_context(StopRequests(is_launched=self._ranks.count > 1))
            resources.enter_context(saving_on_exit(run, stop_requests, self._ranks))
            resources.enter_context(self._savers.within_budget(self.model))  # It ends first, so it refuses no save.
            if self._savers.plan is not None and self.is_world_process_zero():
                say(str(self._savers.plan))
            self._notify("on_train_begin")
            if run.resumption is not None:
                self._announce(run.resumption)
                run.resumption.restore_random()
            elif self.args.eval_on_start:
                self.evaluate()
            self._loop(run, stop_requests)
            loss = run.total_loss / max(self.state.global_step, 1)
            metrics = self._run_summary(loss, self.state.global_step - first_step, time.perf_counter() - started)
            self.log(metrics := metrics | (peaks := self._savers.peaks()))
            if peaks and self.is_world_process_zero():
                say("Peak memory: {} measured, {} predicted.".format(*map(size_text, peaks.values())))
            self._notify("on_train_end")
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
            try:
                with self._savers.within_budget(self.model) if self._run is None else nullcontext():
                    figures = evaluate_rows(rows, self._collector, self._measure, self.args, self.state)
            finally:
                if self._run is None:
                    self._collector.close()
            metrics |= without_nan({f"{name}_{key}": value for key, value in figures.items()})
        self.log(metrics)
        self._notify("on_evaluate", metrics=metrics)
        self._note_best(metrics)  # after the callbacks, which compare with the best so far
        return metrics

    def save_model(self, output_dir: str | PathLike[str] | None = None) -> None:
        """Write the adapter or the whole model, with the tokenizer, for plain peft or transformers to load."""
        folder, state = Path(output_dir or self._output_dir).expanduser(), whole_state(self.model, self._ranks)
        if self.is_world_process_zero():
            self._saver.save(folder, state)

    def save_state(self) -> None:
        """Write `state` to trainer_state.json in `output_dir`."""
        if self.is_world_process_zero():
            self._output_dir.mkdir(parents=True, exist_ok=True)
            self.state.save_to_json(str(self._output_dir / "trainer_state.json"))

    def log(self, logs: Mapping[str, Any]) -> None:
        """Add an entry to `state.log_history`, and pass it to trackers and callbacks."""
        logs = without_nan(logs) | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        if self._run is not None:
            self._run.reporter.log(self.state.log_history[-1])
        self._notify("on_log", logs=logs)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def _set_up_learning(
        self, source: Origin | nn.Module, hardware: Hardware, peft_config: Any, optimizers: tuple[Any, Any]
    ) -> None:
        args, ranks, savers = self.args, self._ranks, self._savers
        set_seed(args.seed)
        self.model = prepare_model(source, args, hardware, peft_config, savers)
        if ranks.count > 1:
            copy_from_first(list(trainable(self.model).values()))
            set_seed(args.seed + ranks.index)  # so that dropout differs
        self._policy = Policy(self.model, args, hardware)
        pass_size = savers.pass_size("A pass without gradients", savers.choices.micro_batch_size)
        self._rescorer = Rescorer(args.per_device_train_batch_size, pass_size)
        self._reference = Reference(self._policy, args, self._rescorer) if args.beta else None
        self._identity = ModelIdentity.of(self.model)
        if ranks.is_sharded:
            self._policy.shard()
        self._stepper = Stepper(self.model, args, hardware, *optimizers)
        self._learner = Learner(self._policy, self._stepper, args, savers)

    def _set_up_sampling(self, data: Survey, codec: PromptCodec, scorer: Scorer) -> frozenset[int]:
        """Gives the tokens that end a rollout."""
        args, choices = self.args, self._savers.choices
        if self._ranks.team_size > 1:
            self._policy.check_can_split(data.longest_prompt + (args.max_completion_length or codec.context or 0))
        generation, vocabulary = (
            getattr(unwrapped(self.model), "generation_config", None),
            self._policy.head.out_features,
        )
        stop_ids = codec.stop_ids(self.model, data.has_chat)
        sampling = Sampling.from_config(args, stop_ids, vocabulary, generation)
        if generation is not None:  # So that `generate` stops there too, and a merged model does.
            stop_at(generation, stop_ids, is_adapted=bool(adapter_names(self.model)))
        sampler, self._stop = self._sampler(), threading.Event()  # set to end a producer's work
        engine = (
            VllmRollout(sampler, sampling, args, self._stop, choices.micro_batch_size)
            if args.use_vllm
            else LocalRollout(
                sampler, sampling, self._stop, self._savers.own_size("A rollout", choices.rollout_batch_size)
            )
        )
        self._collector = Collector(engine, codec, scorer, args, self._ranks, self._version_reader())
        return sampling.stop_ids

    def _loop(self, run: Run, stop_requests: StopRequests) -> None:
        state = self.state
        while run.is_in_epoch or (state.global_step < state.max_steps and not self.control.should_training_stop):
            run.mark()
            steps_left = run.begin_epoch()
            self._notify("on_epoch_begin")
            for _ in range(steps_left):
                self._notify("on_step_begin")
                started = time.perf_counter()
                metrics = self._learner.accumulate(run.batches.next_step(), state.global_step)
                with stop_requests.held():
                    metrics |= self._update(run)
                run.total_loss += metrics["loss"]
                run.reporter.add_step(metrics | {"step_time": time.perf_counter() - started})
                self._notify("on_step_end")
                self._log_evaluate_save(run, stop_requests)
                run.mark()
                if self.control.should_epoch_stop or self.control.should_training_stop:
                    break
            run.is_in_epoch = False
            self._notify("on_epoch_end")
            self._log_evaluate_save(run, stop_requests)

    def _update(self, run: Run) -> Metrics:
        try:
            return self._stepper.step(
                before=lambda: self._notify("on_pre_optimizer_step"), after=lambda: self._notify("on_optimizer_step")
            )
        finally:
            if self._stepper.version > self.state.global_step:  # The step counts, even if a callback then fails.
                self.state.global_step += 1
                self.state.epoch = self.state.global_step / run.steps_per_epoch
                if self._reference is not None:
                    self._reference.follow_policy(self.state.global_step)

    def _sampler(self) -> Policy:
        """The policy that rollouts use. Other trainers change this, and the next two."""
        return self._policy

    def _version_reader(self) -> Callable[[], int]:
        stepper = self._stepper
        return lambda: stepper.version

    def _dispatch(self, resources: ExitStack) -> Dispatch:
        return lambda work: work  # done when its result is asked for

    def _take_output_dir(self, resources: ExitStack) -> None:
        resources.enter_context(run_lock(self._output_dir))
        clear_unfinished_saves(self._output_dir)

    def _announce(self, resumption: Resumption) -> None:
        if self.is_world_process_zero():
            say(f"Resuming from {resumption.folder}.")
            for change in resumption.changes:
                logger.warning(change)

    def _begin_run(self, resume_from: str | PathLike[str] | bool | None, resources: ExitStack) -> Run:
        resources.callback(setattr, self, "_run", None)
        resources.callback(close_quietly, self._collector.close)
        self._keeper = Keeper(self._policy, self._identity, self._stepper, self._reference, self._saver, self.args)
        parts = self._collector, self._stepper, self._keeper, self._dispatch(resources), self._prepare
        self._run = run = Run(self.train_dataset, self.args, *parts, resume_from)
        resources.callback(close_quietly, run.reporter.close)
        self.state, self.control = run.state, TrainerControl()
        self.callback_handler.lr_scheduler = self.lr_scheduler
        return run

    def _log_evaluate_save(self, run: Run, stop_requests: StopRequests) -> None:
        # A callback's wish, or a signal, may come to one rank alone.
        control, wishes = self.control, self._ranks.gather(vars(self.control))
        vars(control).update({name: any(each[name] for each in wishes) for name in vars(control)})
        if control.should_log and (averages := run.reporter.take_averages()):
            self.log(averages)
        if self.control.should_evaluate:
            self.evaluate()
        with stop_requests.held():
            should_save = any(self._ranks.gather(self.control.should_save))
            if should_save:
                self._save(run)
            if signal := max(self._ranks.gather(stop_requests.received)):
                stop_requests.stop_clock()
                if not run.is_saved:
                    self._save(run)
                leave(signal)

    def _save(self, run: Run) -> None:
        run.save()
        self._notify("on_save")

    def _notify(self, event: str, **details: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **details)

    def _prepare(self, groups: list[Group]) -> list[Group]:
        """A new generation batch gets the log-probabilities that later steps could not compute."""
        outlasts_a_step = self.args.steps_per_generation_batch().numerator > 1
        if outlasts_a_step and (corrected := [group for group in groups if group.is_corrected]):
            anchored = iter(self._rescorer.with_logps("anchor_logps", corrected, self._policy))
            groups = [next(anchored) if group.is_corrected else group for group in groups]
        return groups if self._reference is None else self._reference.with_logps(groups)

    def _measure(self, groups: list[Group]) -> tuple[Metrics, Metrics]:
        return self._learner.measure(self._prepare(groups), groups[0].policy_version)

    def _note_best(self, metrics: Mapping[str, Any]) -> None:
        if not self.args.metric_for_best_model or self._run is None:
            return
        name = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        if name not in metrics:
            raise InputError(f"`metric_for_best_model` is {name!r}, and the metrics are {sorted(metrics)}.")
        value, best = metrics[name], self.state.best_metric
        if value is not None and (best is None or (value > best if self.args.greater_is_better else value < best)):
            self.state.best_metric, self.state.best_global_step = value, self.state.global_step

    def _run_summary(self, loss: float, steps: int, seconds: float) -> Metrics:
        completions = steps * self.args.global_batch_size() * self.args.gradient_accumulation_steps
        return {
            "train_runtime": seconds,
            "train_samples_per_second": completions / seconds,
            "train_steps_per_second": steps / seconds,
            "train_loss": loss,
        }

    def _own_config(self, args: GRPOConfig) -> GRPOConfig:
        """One that names this class. The caller's may go on to another."""
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"`args` must be elbowroom's GRPOConfig, not {type(args).__module__}.{type(args).__name__}."
            )
        if self._mode is not None and not getattr(args, self._mode):
            setattr(args := copy.copy(args), self._mode, True)
        GRPOConfig.__post_init__(args)
        for mode in (mode for mode in _MODES if getattr(args, mode) and mode != self._mode):
            raise InputError(f"`{mode}` is set, so use the class from `GRPOStrategy.get_trainer_class({mode}=True)`.")
        return args

    def _check_arguments(self, optimizer: Any) -> None:
        args = self.args
        if args.fsdp and world()[1] > 1 and optimizer is not None:
            raise InputError(
                "`fsdp` replaces the model's weights, so it cannot use `optimizers` that were made before."
            )
        if self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("`eval_strategy` or `eval_on_start` is set, but there is no `eval_dataset`.")
        tracker_names(args)


def _named_parts(dataset: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(dataset, Mapping):
        return [(f"{name}_{key}", part) for key, part in dataset.items()]
    return [(name, dataset)]
