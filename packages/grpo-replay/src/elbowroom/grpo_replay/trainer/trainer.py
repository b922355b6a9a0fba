"""`GRPOTrainer`, with TRL's interface. `assembly.py` builds its parts, and `loop.py` has the algorithm."""

import copy
import logging
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput

from ..checkpoint.identity import ModelIdentity
from ..checkpoint.manager import CheckpointManager, Snapshot
from ..checkpoint.signals import StopRequests
from ..config import GRPOConfig, settings
from ..config.grpo_config import changed_options
from ..config.launcher import world
from ..config.sizes import size_text
from ..config.validation import METRIC_SCHEDULES
from ..data.feed import checked_rows
from ..environments.pool import Factory
from ..environments.tools import Tool
from ..errors import InputError
from ..files.output_dir import lock_output_dir
from ..inference.vllm.colocated import check_is_installed
from ..memory.runtime import MemoryRuntime
from ..model.loading.spec import ModelSource, ModelSpec, hub_options
from ..model.saving import ModelSaver, processor_files, unsharded_state
from ..report.files import without_nan
from ..report.page import RunDescription
from ..report.reporter import Reporter, print_above_bar
from ..report.trackers import Trackers, tracker_names
from ..rollout.collector import GenerationBatch
from ..rollout.custom import RolloutFunc
from ..rollout.source import AsyncGroupSource, GroupSource
from ..types import Metrics
from .assembly import build_collector, build_learner, choose_sampling, load_policy
from .best_model import follow_metric, load_best_model
from .compatibility.late_changes import LateChanges
from .compatibility.overrides import refuse_overrides
from .compatibility.script_helpers import ScriptHelpers
from .early_exit import close_quietly, saving_on_exit
from .evaluation import evaluate_rows
from .inputs import Inputs, Reward, named_parts, rows_of
from .loop import TrainingLoop
from .optimizer_factory import follows_a_metric

logger = logging.getLogger(__name__)

_MODES = ("async_grpo", "sequence_parallel")
_NOT_AT_THE_END = ("loss", "grad_norm", "learning_rate")

_Init = TypeVar("_Init", bound=Callable[..., None])


def _frees_when_refused(init: _Init) -> _Init:
    """Free a refused trainer's memory. The caller may hold the error while it tries again under the same budget."""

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

    Example:
        trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", reward, GRPOConfig("out"), rows)
        trainer.train()
        trainer.save_model()

    Args:
        model: A Hub name, a folder with a model or an adapter, or a loaded transformers or peft model.
        reward_funcs: A reward or a list of them. A reward function takes `prompts`, `completions`, `completion_ids`
            and the data's other columns as keywords, and returns a number or None for each completion. It may be
            async. A sequence-classification model, or its name, is a reward too.
        args: The options. If None, the defaults are used.
        train_dataset: A `datasets` data set, or any sequence or stream of mappings. Each row has a "prompt", which
            is text or a list of chat messages. With a vision model, a chat may have image blocks, and a row may have
            an "image" or "images".
        eval_dataset: Held-out rows in the same form, or a mapping from names to such data sets.
        processing_class: The tokenizer or processor. If None, the model's own is loaded.
        reward_processing_classes: A tokenizer or None for each reward. Only reward models use one.
        callbacks: transformers' `TrainerCallback`s.
        optimizers: An optimiser and a learning-rate schedule. Each one that is None is made from `args`.
        quantization_config: How transformers should quantize a model that is given by name, as for QLoRA.
        peft_config: A new adapter to train, such as a `LoraConfig`. If None, the model's trainable weights train.
        tools: Plain or async functions that the model may call, with type hints and docstrings.
        rollout_func: Makes the rollouts in place of the trainer. It takes the prompts and the trainer, and returns
            `prompt_ids`, `completion_ids`, `logprobs` and maybe `env_mask`. Its other keys go to the rewards.
        environment_factory: Makes an environment for each rollout, whose public methods are tools. It has `reset`, and
            may have `get_reward` and `close`. With a mapping of factories, each row's `environment` names one.

    Attributes:
        model: The model that trains, with its adapter.
        state: transformers' `TrainerState`, with `global_step` and `log_history`.
        reward_funcs: The rewards, as a list. `reward_func_names` has their names in the metrics.
        ref_model: The KL reference, or None if there is none or it is `model` with its adapter off.

    Raises:
        InputError: An option, the model or a row cannot be used, the run does not fit in `memory_budget`, or a
            subclass overrides one of TRL's methods that this trainer never calls.
        ServerError: `use_vllm` is set, and the server cannot be used.
    """

    _mode: ClassVar[str | None] = None  # A subclass names the option that it stands for.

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
        tools: Sequence[Tool] | None = None,
        rollout_func: RolloutFunc | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
    ) -> None:
        refuse_overrides(type(self), GRPOTrainer)
        self.args = args = self._validated(GRPOConfig() if args is None else args)
        self.eval_dataset = eval_dataset
        self._check_arguments(*optimizers)
        self._apply_script_options()
        if args.tf32 is not None and args.device.type == "cuda":
            torch.backends.cuda.matmul.fp32_precision = "tf32" if args.tf32 else "ieee"
        inputs = Inputs(
            model,
            reward_funcs,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes,
            quantization_config,
            peft_config,
            tools,
            rollout_func,
            environment_factory,
            has_own_optimizer=optimizers[0] is not None,
        )
        self.train_dataset, self._agent = inputs.train_dataset, inputs.agent
        self._rewards, self.reward_func_names = list(inputs.rewards), inputs.scorer.names
        self.reward_funcs = list(self._rewards)
        self._ranks, self.processing_class = inputs.hardware.ranks, inputs.tokenizer
        if inputs.loading.has_images and inputs.codec.image_reader:
            self.processing_class = inputs.codec.image_reader.processor

        self._memory = memory = MemoryRuntime(inputs.memory, inputs.hardware, inputs.workload)
        spec = inputs.source if isinstance(inputs.source, ModelSpec) else None
        # A model that is loaded already may be over the budget until it is streamed.
        with memory.budget.enforced() if spec else nullcontext():
            policy = load_policy(inputs, args, memory, peft_config)
            self.model, self._identity = policy.model, ModelIdentity.of(policy.model)
            self._learner = build_learner(policy, args, memory, optimizers)
            sampling = choose_sampling(policy, inputs, args)
            self._collector = build_collector(policy, sampling, inputs, args, memory, self)
        files = processor_files(
            self.model, spec.hub_options if spec else hub_options(settings.LoadingSettings.of(args))
        )
        preprocessors = [inputs.tokenizer, *([processing_class] if hasattr(processing_class, "tokenizer") else [])]
        self._saver = ModelSaver(
            self.model, preprocessors, files, sampling.stop_ids, args.to_dict, memory.weights.saving
        )

        self.state, self.control, self._late_changes = TrainerState(), TrainerControl(), LateChanges(args)
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())], self.model, self.processing_class, self.optimizer, None
        )
        self._reporter: Reporter | None = None  # It is set only while `train` runs.
        self._checkpoints: CheckpointManager | None = None  # These are the last run's.
        self._trackers: Trackers | None = None  # So are these, on rank 0.
        self._notify("on_init_end")

    @property
    def optimizer(self) -> Any:
        """The optimiser."""
        return self._learner.optimizer.optimizer

    @property
    def lr_scheduler(self) -> Any:
        """The learning-rate schedule. Unless one was given, it is None until `train` starts."""
        return self._learner.optimizer.schedule

    @property
    def environments(self) -> list[Any] | None:
        """This rank's environment for each rollout of the latest batch, or None if the run has none."""
        return self._agent.environments if self._agent else None

    def train(self, resume_from_checkpoint: str | PathLike[str] | bool | None = None) -> TrainOutput:
        """Train for `max_steps`, or else for `num_train_epochs`. A second call starts from the trained weights.

        If an error or a signal ends the run early, its last complete step is saved as a checkpoint first.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one in `output_dir`. If None, the
                option of the same name applies.

        Returns:
            transformers' `TrainOutput`: the last step, the mean loss, and the run's time and speed.

        Raises:
            InputError: There is no data, `output_dir` is in use, or the checkpoint does not fit this run.
            RewardError: A reward function failed.
            RolloutError: An environment or `rollout_func` failed.
            CheckpointWriteError: A checkpoint could not be written.
            ServerError: vLLM failed and retries did not help, or it no longer samples from the policy.
        """
        if self.train_dataset is None:
            raise InputError("`train()` needs a `train_dataset`.")
        started, budget = time.perf_counter(), self._memory.budget
        wanted = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with ExitStack() as resources:
            self._ranks.run_on_rank_0(lambda: resources.enter_context(lock_output_dir(self._output_dir)))
            with budget.enforced():
                loop, resumed = self._make_loop(wanted, closers := resources.enter_context(ExitStack()))
            stop_requests = resources.enter_context(StopRequests(is_launched=self._ranks.count > 1))
            resources.enter_context(saving_on_exit(loop, stop_requests))
            with budget.enforced(self.model):  # This ends first, so it never refuses that save.
                metrics = self._run(loop, resumed, stop_requests, started)
            with stop_requests.uninterruptible():  # A signal that comes during the plot must still save the run.
                closers.close()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Sample and score each held-out prompt, and log the mean metrics.

        Args:
            eval_dataset: A data set, a mapping of them, or a key of the trainer's mapping. If None, the trainer's.
            ignore_keys: Accepted for compatibility with transformers, and not used.
            metric_key_prefix: The start of each metric's name. With a mapping, the data set's key follows it.

        Returns:
            The metrics, such as "eval_reward". One that these completions do not have is None.

        Raises:
            InputError: There is no data set, or a row cannot be used.
            RewardError: A reward function failed.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, Mapping):
            dataset = self.eval_dataset[dataset]
        if dataset is None:
            raise InputError("`evaluate()` needs an `eval_dataset`.")
        metrics: dict[str, Any] = {}
        self._follow_args()
        with ExitStack() as resources:
            if self._reporter is None:
                resources.callback(self._collector.close)
                resources.enter_context(self._memory.budget.enforced(self.model))
            for name, part in named_parts(dataset, metric_key_prefix):
                rows = checked_rows(rows_of(part, self.environments is not None), "eval_dataset")
                parts = self._collector, self._learner, settings.EvalSettings.of(self.args), self.state
                means = evaluate_rows(rows, *parts, partial(self._after_eval_batch, name))
                metrics |= without_nan({f"{name}_{key}": value for key, value in means.items()})
        self.log(metrics)
        self._notify("on_evaluate", metrics=metrics)
        # This comes after the callbacks, which compare with the best so far.
        if self._reporter is not None and metric_key_prefix == "eval":
            follow_metric(metrics, self.args, self.state, self.control, self.lr_scheduler)
        return metrics

    def save_model(self, output_dir: str | PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Write the adapter or the full model, with its tokenizer, for plain peft or transformers to load.

        Every rank must call it. Another run's weights in the folder are moved aside, and not deleted. With
        `push_to_hub`, the model is uploaded too.

        Args:
            output_dir: The folder to write to. If None, the option of the same name.
            _internal_call: Upload nothing, as in transformers.
        """
        self._save_model(folder := Path(output_dir or self._output_dir).expanduser())
        if self.args.push_to_hub and not _internal_call:
            if folder.resolve() != self._output_dir.resolve():
                self._save_model(self._output_dir)
            self._upload("Model save")

    def save_state(self) -> None:
        """Write `state` to trainer_state.json in `output_dir`."""
        if self.is_world_process_zero():
            self._output_dir.mkdir(parents=True, exist_ok=True)
            self.state.save_to_json(str(self._output_dir / "trainer_state.json"))

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Add an entry to `state.log_history`, and pass it to the trackers and the callbacks.

        Args:
            logs: Values by name. NaN and infinity are logged as None.
            start_time: Accepted for compatibility with transformers, and not used.
        """
        logs = without_nan(logs) | {"epoch": self.state.epoch}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        if self._reporter is not None:
            self._reporter.log(self.state.log_history[-1])
        self._notify("on_log", logs=logs)

    def _save_model(self, folder: Path) -> None:
        state = unsharded_state(self.model, self._ranks)
        try:
            if self.is_world_process_zero():
                self._saver.save(folder, state)
        except OSError as error:
            if self._checkpoints is not None:
                error.add_note(self._checkpoints.describe_last())
            raise

    def _make_loop(
        self, resume_from: str | PathLike[str] | bool | None, resources: ExitStack
    ) -> tuple[TrainingLoop, Snapshot | None]:
        """Build what lasts for one run, and load any checkpoint into it. `resources` closes it all."""
        args, learner = self.args, self._learner
        self._follow_args()
        learner.batches = settings.BatchSettings.of(args)
        self._checkpoints = checkpoints = CheckpointManager(
            learner.policy,
            self._identity,
            learner.optimizer,
            learner.reference,
            self._saver,
            args.to_dict(),
            self._memory.offloading,
        )
        resumed = checkpoints.open(resume_from) if resume_from else None
        state = resumed.state if resumed else TrainerState()
        state.train_batch_size = args.per_device_train_batch_size
        state.is_world_process_zero = self.is_world_process_zero()
        state.is_local_process_zero = self.is_local_process_zero()

        source_class = AsyncGroupSource if args.async_grpo else GroupSource
        rows = rows_of(self.train_dataset, self.environments is not None)
        source = source_class(rows, self._collector, settings.SourceSettings.of(args))
        resources.callback(close_quietly, source.close)
        reporter = Reporter(settings.ReportSettings.of(args), state)
        learner.entropy_bonus.load_state_dict({})
        loop = TrainingLoop(
            self, state, source, learner, reporter, checkpoints, settings.LoopSettings.of(args), self._memory.meter
        )
        state.compute_steps(args, state.max_steps)
        if args.save_strategy != "no":
            checkpoints.check_base_not_overwritten(state.max_steps)
        if resumed:
            loop.load_state_dict(resumed.progress)  # This refuses other data, so nothing lasting has changed yet.
        learner.optimizer.start(state.max_steps, state.global_step)
        if resumed:
            checkpoints.restore_tensors(resumed)
        self.state, self.control = state, TrainerControl()
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler
        if self.is_world_process_zero():
            self._trackers = Trackers(args, self.state, self.model, self.processing_class)
            reporter.open(self._trackers, partial(self._describe_run, changed_options(args)))
        if self._hub is not None:
            resources.callback(self._hub.wait)
        self._reporter = reporter
        resources.callback(setattr, self, "_reporter", None)
        resources.callback(close_quietly, reporter.close)
        return loop, resumed

    def _run(
        self, loop: TrainingLoop, resumed: Snapshot | None, stop_requests: StopRequests, started: float
    ) -> Metrics:
        """Run the loop between its callbacks, and log and return the metrics of the whole run."""
        if self._memory.plan is not None:
            self._print(str(self._memory.plan))
        elif draft := self._memory.strategy.draft_text:
            self._print(f"Rollouts draft {draft}.")
        self._notify("on_train_begin")
        if resumed is not None:
            self._print(f"Resuming from {loop.checkpoints.last_folder}.")
            loop.checkpoints.restore_random(resumed)
        elif self.args.eval_on_start:
            self.evaluate()
        loop.run(stop_requests)
        if self.args.load_best_model_at_end:
            with stop_requests.uninterruptible():
                self._print(load_best_model(loop, self._learner.policy))

        seconds, steps = time.perf_counter() - started, self.state.global_step - loop.checkpoints.first_step
        completions = steps * self.args.global_batch_size() * self.args.gradient_accumulation_steps
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": completions / seconds,
            "train_steps_per_second": steps / seconds,
            "train_loss": loop.total_loss / max(self.state.global_step, 1),
        }
        metrics |= (peaks := self._memory.budget.peaks())
        assert self._reporter is not None
        # As in TRL, the last entry also has the means of any steps that have not been logged.
        unlogged = {name: mean for name, mean in self._reporter.take_averages().items() if name not in _NOT_AT_THE_END}
        self.log(unlogged | metrics)
        if peaks:
            self._print("Peak memory: {} measured, {} predicted.".format(*map(size_text, peaks.values())))
        self._notify("on_train_end")
        return metrics

    def _notify(self, event: str, **details: Any) -> None:
        """Pass an event to the callbacks and the trackers, and do what goes with it."""
        if event == "on_pre_optimizer_step":  # transformers has one for each of a step's batches but the last.
            for _ in range(self.args.gradient_accumulation_steps - 1):
                self._notify("on_substep_end")
        if event in ("on_step_begin", "on_step_end"):
            self._learner.optimizer.use_weights_for(training=event == "on_step_begin")
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, **details)
        if self._trackers is not None:
            self._trackers.notify(event, self.control, **details)
        if event == "on_step_begin":
            self._follow_args()
        if event == "on_save" and self._checkpoints and self._checkpoints.last_folder:
            self._upload_checkpoint(self._checkpoints.last_folder)

    def _describe_run(self, options: dict[str, Any]) -> RunDescription:
        held = self._memory.usage(self.model, self.optimizer)
        return RunDescription(self.model.name_or_path or type(self.model).__name__, options, *held)

    def _follow_args(self) -> None:
        """Copy the options again that a script may schedule while it trains, such as `beta` or `reward_weights`."""
        if self.args.beta and self._learner.reference is None:
            raise InputError("`beta` was 0 when the trainer was made, so it has no reference model. Start above 0.")
        self._late_changes.warn(self.args)
        self._follow_attributes()
        for part in (self._learner, self._learner.optimizer, self._collector):
            part.settings = part.settings.of(self.args)

    def _print(self, text: str) -> None:
        if self.is_world_process_zero():
            print_above_bar(text)

    def _after_eval_batch(self, name: str, batch: GenerationBatch) -> None:
        if self._reporter is not None:
            self._reporter.add_eval_batch(name, batch)
        self._notify("on_prediction_step")

    def _validated(self, args: GRPOConfig) -> GRPOConfig:
        """Validate `args` again. If this class's mode is not set in it, set that in a copy."""
        if not isinstance(args, GRPOConfig):
            raise TypeError(
                f"`args` must be elbowroom's GRPOConfig, not {type(args).__module__}.{type(args).__name__}."
            )
        if self._mode is not None and not getattr(args, self._mode):
            setattr(args := copy.copy(args), self._mode, True)
        GRPOConfig.__post_init__(args)
        for mode in _MODES:
            if getattr(args, mode) and mode != self._mode:
                raise InputError(
                    f"`{mode}` is set, so use the class from `GRPOStrategy.get_trainer_class({mode}=True)`."
                )
        return args

    def _check_arguments(self, optimizer: Any, schedule: Any) -> None:
        args = self.args
        if args.fsdp and world()[1] > 1 and optimizer is not None:
            raise InputError(
                "`fsdp` replaces the model's weights, so it cannot use `optimizers` that were made before."
            )
        if self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("`eval_strategy` or `eval_on_start` is set, but there is no `eval_dataset`.")
        follows = args.lr_scheduler_type in METRIC_SCHEDULES if schedule is None else follows_a_metric(schedule)
        if args.eval_strategy == "no" and (follows or args.keeps_best_checkpoint()):
            needs = "This learning-rate schedule" if follows else "Keeping the best checkpoint"
            raise InputError(f"{needs} goes by an evaluation metric. Set `eval_strategy`, and give an `eval_dataset`.")
        if args.is_colocated():
            check_is_installed()
        if args.sequence_parallel and world()[1] == 1:
            logger.warning("There is one process, so sequences are not split. Start several with torchrun.")
        tracker_names(args.report_to)
