"""`TrainingBudget`, which gives a plain loop what `budgeted` gives a trainer."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..devices import Device
from ..microbatch.batch import Batch
from ..microbatch.weights import WeightFunction, weight_function
from .tuner import Tuner, random_state_restorer

logger = logging.getLogger("elbowroom.memory_utils")


class TrainingBudget:
    """A context manager that keeps a training loop of your own within a budget. `str` of it says what it has chosen.

    Example:
        >>> with TrainingBudget("8GiB") as budget:
        ...     model = budget.load("Qwen/Qwen3-1.7B", trainable=True)
        ...     optimizer = budget.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
        ...     for batch in loader:
        ...         loss = budget.backward(lambda part: model(**part).loss, batch, weight="tokens")
        ...         optimizer.step()

    Args:
        budget: A number of bytes, or text such as "8GiB". It limits the process's GPU memory, or on a CPU its RSS.
        device: The device to train on. None means the current GPU, or the CPU if there is none.
        offload_dir: A folder on disk for what is offloaded. By default that goes to host memory for a GPU, and to a
            temporary folder for a CPU.
        autocast_dtype: The dtype of the `torch.autocast` block in your loss function, if it has one. Streamed
            trainable weights then reach the device in that dtype.

    Raises:
        ValueError: If `budget` is not a size, or the process holds more than it.
        ImportError: If offload-weights or offload-activations is not installed.
    """

    def __init__(
        self,
        budget: int | str,
        *,
        device: Device | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        self._tuner, self._stack = Tuner(budget, device, offload_dir), ExitStack()
        self._tuner.weights.autocast_dtype = autocast_dtype

    def __enter__(self) -> Self:
        self._stack.enter_context(self._tuner.enforced())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if self._tuner.activations is not None:
            self._tuner.activations.restore()

    def __str__(self) -> str:
        return str(self._tuner)

    def load(self, name_or_path: str | os.PathLike[str], *, trainable: bool = False, **options: Any) -> Any:
        """Load a transformers model without holding its weights.

        Args:
            name_or_path: A model's name or folder.
            trainable: Whether all weights train. Otherwise they are frozen, for you to add an adapter.
            **options: Other arguments of offload-weights' `load_streamed`, such as `dtype`.

        Returns:
            The model on the budget's device, in eval mode.
        """
        return self._tuner.weights.load(name_or_path, trainable, self._tuner.room_for(), **options)

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Put a model on the device, streamed unless it fits easily. Make any learning-rate schedule afterwards.

        Args:
            model: The model, with its adapter if it has one. It is changed in place.
            optimizer: Its optimizer.

        Returns:
            The optimizer to use: `optimizer` itself, or a wrapper that offloads its state.

        Raises:
            TypeError: If the model's trainable weights are streamed, and the optimizer cannot be offloaded.
        """
        tuner = self._tuner
        tuner.weights.can_stream_trainable = tuner.weights.can_offload(optimizer)
        tuner.attach(model, tuner.room_for(model))
        prepared: torch.optim.Optimizer = tuner.weights.offloaded(optimizer)
        logger.warning("%s", tuner)
        return prepared

    def backward(
        self, loss_fn: Callable[[Any], Tensor], *batches: Any, weight: str | WeightFunction | None = None
    ) -> Tensor:
        """Compute the gradients of one optimizer step, in place of any earlier ones. After an OOM, it starts again.

        Args:
            loss_fn: Takes a batch, and returns its mean loss. It may be called again for the same batch.
            *batches: The step's batch, or several to accumulate.
            weight: What the loss is a mean over, as for `MicroBatcher`: "examples", "tokens" or a function. It lets
                batches be split. With None they stay whole, and count alike.

        Returns:
            The mean loss of all the batches, detached.

        Raises:
            RuntimeError: If `prepare` was not called, or the step does not fit with every saving.
            ValueError: If there is no batch, or one cannot be split or weighted.
        """
        tuner, model = self._tuner, self._tuner.weights.model
        if model is None:
            raise RuntimeError("Call `prepare(model, optimizer)` before `backward`.")
        if not batches:
            raise ValueError("`backward` needs at least one batch.")
        tuner.start_step()
        restore_random = random_state_restorer(tuner.device)
        weigh = None if weight is None else weight_function(weight, model)
        divisible = [] if weight is None else [Batch(batch) for batch in batches]
        if any(batch.detached for batch in divisible):
            raise ValueError("A batch has a tensor that requires a gradient. Compute that inside `loss_fn`.")

        def parts(size: int | None) -> Iterator[tuple[Any, float]]:
            """Yield each micro-batch with its weight."""
            if weight is None:
                yield from ((batch, 1.0) for batch in batches)
            for batch in divisible:
                for start in range(0, batch.rows, step := size or max(batch.rows, 1)):
                    part = batch.slice(start, start + step)
                    yield part, float(weigh(part) if weigh else min(step, batch.rows - start))

        def attempt(size: int | None) -> Tensor:
            restore_random()
            model.zero_grad()
            mean, weighted = torch.zeros((), device=tuner.device), list(parts(size))
            total = sum(count for _, count in weighted)
            for part, count in weighted:
                if share := count / (total or 1):
                    with tuner.micro_batch():
                        (loss := loss_fn(part) * share).backward()
                    mean += loss.detach()
                    del loss
            return mean

        return tuner.run(attempt, True, max((batch.rows for batch in divisible), default="no `weight` was given"))

    def saving(self) -> AbstractContextManager[None]:
        """Make room to save: `with budget.saving(): model.save_pretrained(folder)`.

        Returns:
            A context in which a streamed model is written in small shards, and no allocation is refused.
        """
        return self._tuner.saving()
