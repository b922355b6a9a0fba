"""`budgeted`, which makes a subclass of a transformers trainer that stays within a budget."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..sizes import parse_bytes
from .splitting import is_paired, split, splittable_rows
from .step_logs import logs_restorer, merge_logs
from .trainer_models import has_elementwise_optimizer, narrow_heads, stream_models
from .tuner import Tuner, random_state_restorer

logger = logging.getLogger("elbowroom.memory_utils")

_Trainer = TypeVar("_Trainer")
_OPTIMIZER, _SCHEDULER, _STATE = "optimizer.pt", "scheduler.pt", "trainer_state.json"


def budgeted(
    trainer_class: type[_Trainer], budget: int | str, *, offload_dir: str | os.PathLike[str] | None = None
) -> type[_Trainer]:
    """Make a subclass of a trainer that loads, trains, evaluates and saves within a budget, with the same losses.

    It starts with streamed weights and with checkpointed and offloaded activations, and after two steps gives what is
    spare to resident weights. A step that runs out of memory is done again with more savings. It logs each choice, and
    the trainer's `memory_savings` describes the present one.

    Example:
        >>> trainer = budgeted(SFTTrainer, "8GiB")(model="Qwen/Qwen3-8B", args=args, train_dataset=data)
        >>> trainer.train()

    Args:
        trainer_class: transformers' `Trainer` or a subclass, such as TRL's `SFTTrainer` or `DPOTrainer`.
        budget: A number of bytes, or text such as "8GiB". It limits the process's GPU memory, or on a CPU its RSS.
        offload_dir: A folder on disk for what is offloaded. By default that goes to host memory for a GPU, and to a
            temporary folder for a CPU.

    Returns:
        The subclass. It takes the same arguments, and `model` may always be a name or a folder.

    Raises:
        TypeError: If `trainer_class` is not such a class.
        ValueError: If `budget` is not a size.
    """
    ancestors = getattr(trainer_class, "__mro__", ())
    if not any(f"{cls.__module__}.{cls.__name__}" == "transformers.trainer.Trainer" for cls in ancestors):
        advice = " elbowroom's GRPO trainer has a `memory_budget` option." if "GRPO" in str(trainer_class) else ""
        raise TypeError(f"`budgeted` takes transformers' `Trainer` or a subclass, not {trainer_class!r}.{advice}")
    if _WithinBudget in ancestors:
        raise TypeError(f"{trainer_class.__name__} has a budget already.")
    members = {"_budget": parse_bytes("budget", budget), "_offload_dir": offload_dir, "__doc__": trainer_class.__doc__}
    return type(trainer_class.__name__, (_WithinBudget, trainer_class), members)


class _Step:
    """The batches of the present optimizer step. After an OOM its gradient is partial, so all are done again."""

    def __init__(self, trainer: Any, device: torch.device) -> None:
        self.number: int = trainer.state.global_step
        self.batches: list[tuple[Any, Any]] = []
        self._restorers = random_state_restorer(device), logs_restorer(trainer), trainer.model.zero_grad

    def start_again(self) -> None:
        for restore in self._restorers:
            restore()


class _WithinBudget:
    """The methods that `budgeted` puts before those of a trainer."""

    _budget: ClassVar[int]
    _offload_dir: ClassVar[str | os.PathLike[str] | None]
    args: Any
    model: Any
    state: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        signature = inspect.signature(self._parent.__init__)
        arguments = _by_name(signature, positional, keywords)
        args = arguments.get("args")
        _check_supported(arguments.get("model"), args)
        self._tuner = tuner = Tuner(self._budget, None if args is None else args.device, self._offload_dir)
        self._step: _Step | None = None
        self._loss_share = 1.0
        tuner.weights.can_stream_trainable = has_elementwise_optimizer(arguments, tuner)
        if args is not None and (args.bf16 or args.fp16):
            tuner.weights.autocast_dtype = torch.bfloat16 if args.bf16 else torch.float16
        was_loaded = stream_models(arguments, tuner, has_reference=_takes_reference(type(self), signature))
        with (
            tuner.enforced(),
            _without_loading_options(args if was_loaded and not _loads_reference(self, arguments) else None),
        ):
            self._parent.__init__(**arguments)
            tuner.attach(self.model, tuner.room_for(self.model))
        if tuner.device.type == "cpu":
            narrow_heads(self.model, getattr(self, "ref_model", None))

    @property
    def _parent(self) -> Any:
        return super()

    @property
    def memory_savings(self) -> str:
        """A sentence that says how the trainer saves memory at present."""
        return str(self._tuner)

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **keywords: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_complete_checkpoint(Path(self.args.output_dir))
        self._step = None
        assert self._tuner.activations is not None
        try:
            with self._tuner.enforced():
                return self._parent.train(resume_from_checkpoint, *positional, **keywords)
        finally:
            self._step = None
            self._tuner.activations.restore()

    def evaluate(self, *positional: Any, **keywords: Any) -> Any:
        with self._tuner.enforced():
            return self._parent.evaluate(*positional, **keywords)

    def predict(self, *positional: Any, **keywords: Any) -> Any:
        with self._tuner.enforced():
            return self._parent.predict(*positional, **keywords)

    def create_optimizer(self, *positional: Any, **keywords: Any) -> Any:
        self._parent.create_optimizer(*positional, **keywords)
        if not hasattr(self.optimizer, "optimizer"):  # Otherwise an earlier `train` has given it to accelerate.
            self.optimizer = self._tuner.weights.offloaded(self.optimizer)
        logger.warning("%s", self._tuner)
        return self.optimizer

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._step is None or self._step.number != self.state.global_step:
            self._tuner.start_step()
            self._step = _Step(self, self._tuner.device)
        step, is_retry = self._step, False
        step.batches.append((inputs, num_items_in_batch))

        def attempt(size: int | None) -> Tensor:
            nonlocal is_retry
            if is_retry:
                step.start_again()
            due, is_retry = step.batches if is_retry else step.batches[-1:], True
            return [self._train_on(model, *batch, size) for batch in due][-1]

        return self._tuner.run(attempt, True, self._rows(inputs, training=True))

    def compute_loss(self, *positional: Any, **keywords: Any) -> Any:
        loss = self._parent.compute_loss(*positional, **keywords)
        return loss if self._loss_share == 1 else loss * self._loss_share

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *others: Any, **keywords: Any
    ) -> Any:
        restore_logs = logs_restorer(self)

        def predict(batch: Any) -> Any:
            return self._parent.prediction_step(model, _copy_of(batch), prediction_loss_only, *others, **keywords)

        def attempt(size: int | None) -> Any:
            restore_logs()
            if size is None:
                return predict(inputs)
            parts = split(inputs, size, is_paired(self))
            loss = sum(predict(part.inputs)[0] * part.weight for part in parts) / sum(part.weight for part in parts)
            merge_logs(self, "eval", parts)
            return loss, None, None

        rows = self._rows(inputs, training=False) if prediction_loss_only else "its logits are kept"
        return self._tuner.run(attempt, False, rows)

    def save_model(self, *positional: Any, **keywords: Any) -> None:
        with self._tuner.saving():
            self._parent.save_model(*positional, **keywords)

    def _rows(self, inputs: Any, training: bool) -> int | str:
        return splittable_rows(self, inputs, training, _WithinBudget)

    def _train_on(self, model: Any, inputs: Any, num_items: Any, size: int | None) -> Tensor:
        """Add one batch's gradient, in micro-batches of `size` rows, and return its loss."""

        def train(batch: Any) -> Any:
            with self._tuner.micro_batch():
                return self._parent.training_step(model, _copy_of(batch), num_items)

        if size is None or isinstance(self._rows(inputs, training=True), str):
            return train(inputs)  # type: ignore[no-any-return]
        parts, losses = split(inputs, size, is_paired(self)), []
        try:
            for part in parts:
                # With `num_items`, a loss over tokens is already a share of the whole step's.
                if num_items is None or is_paired(self):
                    self._loss_share = part.weight / sum(other.weight for other in parts)
                losses.append(train(part.inputs))
        finally:
            self._loss_share = 1.0
        merge_logs(self, "train", parts)
        return torch.stack(losses).sum(0)

    # transformers has no public hooks for the four methods below. Each would hold a whole state in memory.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._tuner.weights.offloads_optimizer:
            self._parent._save_optimizer_and_scheduler(output_dir)
            return
        with self._tuner.saving():
            self._tuner.weights.package.save_state(self.optimizer.state_dict(), Path(output_dir, _OPTIMIZER))
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [] if checkpoint is None else [Path(checkpoint, _OPTIMIZER), Path(checkpoint, _SCHEDULER)]
        if not (self._tuner.weights.offloads_optimizer and files and all(map(Path.is_file, files))):
            self._parent._load_optimizer_and_scheduler(checkpoint)
            return
        self.optimizer.load_state_dict(self._tuner.weights.package.load_state(files[0]))
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *others: Any) -> None:
        self._load_weights(
            resume_from_checkpoint, lambda: self._parent._load_from_checkpoint(resume_from_checkpoint, *others)
        )

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint, self._parent._load_best_model)

    def _load_weights(self, folder: str, in_one_piece: Callable[[], None]) -> None:
        is_full_model = Path(folder, "config.json").is_file() and not hasattr(self.model, "peft_config")
        with self._tuner.saving():
            if is_full_model and self._tuner.weights.streams_trainable:
                self._tuner.weights.load_saved(folder)
            else:
                in_one_piece()


def _by_name(signature: inspect.Signature, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return a trainer's arguments by name."""
    names = [name for name, part in signature.parameters.items() if part.kind is part.POSITIONAL_OR_KEYWORD]
    if len(positional) > len(names):
        raise TypeError("With a budget, give this trainer its arguments by name.")
    signature.bind(*positional, **keywords)
    return dict(zip(names, positional, strict=False)) | keywords


def _takes_reference(trainer_class: type, signature: inspect.Signature) -> bool:
    """Tell whether the trainer has a `ref_model` argument, of its own or through `**keywords` to a parent."""
    passes_on = any(part.kind is part.VAR_KEYWORD for part in signature.parameters.values())
    inits = [vars(cls)["__init__"] for cls in trainer_class.__mro__[:-1] if "__init__" in vars(cls)]
    return any("ref_model" in own.parameters for own in (map(inspect.signature, inits) if passes_on else [signature]))


def _check_supported(model: Any, args: Any) -> None:
    if model is None:
        raise ValueError("A trainer with a budget needs `model`, as an object or a name. It cannot use `model_init`.")
    if args is not None and (args.world_size > 1 or args.n_gpu > 1 or args.deepspeed or args.fsdp):
        raise ValueError("A trainer with a budget runs on one device. Choose one GPU with CUDA_VISIBLE_DEVICES.")


def _loads_reference(trainer: Any, arguments: dict[str, Any]) -> bool:
    """Tell whether the trainer may load a reference model itself, for which it needs `model_init_kwargs`."""
    return is_paired(trainer) and arguments.get("ref_model") is None and arguments.get("peft_config") is None


def _copy_of(inputs: Any) -> Any:
    """Copy a batch's mapping, as trainers remove and add keys."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


@contextmanager
def _without_loading_options(args: Any) -> Iterator[None]:
    """Hide `model_init_kwargs`, which have been applied. TRL would warn that it ignores them."""
    options = getattr(args, "model_init_kwargs", None)
    if options is not None:
        args.model_init_kwargs = None
    try:
        yield
    finally:
        if options is not None:
            args.model_init_kwargs = options


def _last_complete_checkpoint(folder: Path) -> str:
    """Return the last checkpoint whose last file is whole. A kill may have left a later one."""
    steps = (path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*"))
    for step in sorted((step for step in steps if step.isdecimal()), key=int, reverse=True):
        with suppress(OSError, ValueError):
            json.loads((folder / f"checkpoint-{step}" / _STATE).read_bytes())
            return str(folder / f"checkpoint-{step}")
    raise ValueError(f"{folder} has no complete checkpoint to resume from.")
