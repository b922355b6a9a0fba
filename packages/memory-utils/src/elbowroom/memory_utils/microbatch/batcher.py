"""`MicroBatcher`: gradient accumulation with a micro-batch size that adapts to the available memory."""

import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..oom import clear_traceback_locals, is_oom
from ..private_api import graph_leaves
from ..release import clear_device_cache
from ..sizes import check_integer
from .batch import Batch
from .ddp import ranks_of, rejecting_other_wrappers
from .gradients import GradientStash
from .sizing import MicroBatchSize
from .weights import WeightFunction, weight_function

logger = logging.getLogger("elbowroom.memory_utils")

_LossFunction = Callable[[Any], Tensor]


class MicroBatcher:
    """Runs a batch's forward and backward in as few micro-batches as fit in memory.

    The loss and gradients equal those of the whole batch, up to rounding. Layers and losses that depend on the batch
    itself, such as dropout and BatchNorm, see only their micro-batch.

    Args:
        model: The model to train. Under DDP, pass the `DistributedDataParallel` wrapper.
        weight: What the loss is a mean over. "examples" counts rows. "tokens" counts the batch's "labels" other than
            -100, leaving out each row's first label for a causal transformers model. A function takes a micro-batch
            and returns the count.
        max_size: The most rows in a micro-batch. None starts with the whole batch.
        grow_after: How many batches must succeed in a row before larger micro-batches are tried. None never grows.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.
        ValueError: If an option is invalid, or the model uses FSDP, several DDP wrappers, or DDP with
            `SyncBatchNorm`, `static_graph` or a communication hook.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        weight: str | WeightFunction = "examples",
        max_size: int | None = None,
        grow_after: int | None = 16,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a `torch.nn.Module`, not a {type(model).__name__}.")
        self._model, self._weight_fn, self._ranks = model, weight_function(weight, model), ranks_of(model)
        self._size = MicroBatchSize(
            None if max_size is None else check_integer("max_size", max_size, 1),
            None if grow_after is None else check_integer("grow_after", grow_after, 1),
        )

    @property
    def size(self) -> int | None:
        """The most rows in a micro-batch of the next batch, or None if that batch will be tried whole."""
        return self._size.value

    def backward(self, batch: Any, loss_fn: _LossFunction) -> Tensor:
        """Accumulate the gradients of `loss_fn(batch).backward()`, splitting the batch if it runs out of memory.

        If the call raises, the gradients are left as they were. Under DDP every rank must make the call, and the loss
        and gradients are those of all ranks' batches together.

        Args:
            batch: A tensor, array or list with one row per example along its first dimension, or tuples and mappings
                of those. Other values, and fields with a single row, go to every micro-batch.
            loss_fn: Takes a micro-batch with the structure of `batch`, and returns its mean loss as a tensor with one
                element.

        Returns:
            The mean loss of the whole batch, as a detached scalar tensor in at least float32.

        Raises:
            RuntimeError: If a single row does not fit in memory, gradients are disabled, or another rank has failed.
            TypeError: If `batch` has no rows to split, or `loss_fn` does not return a tensor with one element.
            ValueError: If the fields of `batch` cannot be split or weighted, or `loss_fn` uses another DDP wrapper.
        """
        batch, total_weight = self._prepare_batch(batch)
        stash = GradientStash()
        stash.add(parameter for parameter in self._model.parameters() if parameter.requires_grad)
        stash.add(graph_leaves([tensor for pair in batch.detached for tensor in pair]))
        scale = self._ranks.world_size / total_weight if total_weight else 0.0
        try:
            try:
                with self._ranks.without_collectives(), rejecting_other_wrappers(self._model, loss_fn):
                    loss = self._run_batch(batch, loss_fn, stash, scale)
                    if inputs := [(tensor, leaf.grad) for tensor, leaf in batch.detached if leaf.grad is not None]:
                        torch.autograd.backward([tensor for tensor, _ in inputs], [grad for _, grad in inputs])
            except Exception as error:
                if self._ranks.world_size > 1:
                    clear_traceback_locals(error, None)  # Telling the other ranks takes a little memory.
                self._ranks.prepare_average(stash, has_failed=True)
                raise
            if self._ranks.prepare_average(stash, has_failed=False):
                raise RuntimeError("Another rank failed in this batch, so the batch's gradients were discarded.")
        except BaseException:
            stash.discard_new()
            raise
        finally:
            stash.merge()
        self._ranks.average_gradients()
        self._size.record_success(batch.rows)
        if self._ranks.world_size > 1:
            loss.fill_(self._ranks.sum([loss.item()])[0] / self._ranks.world_size)
        return loss

    def _prepare_batch(self, data: Any) -> tuple[Batch, float]:
        """Validate this rank's batch, and return it with the total weight of all ranks' batches."""
        try:
            if not torch.is_grad_enabled():
                raise RuntimeError("`MicroBatcher.backward` needs gradients, but they are disabled.")
            batch = Batch(data)
            weight = self._weight(batch.slice(0, batch.rows), batch.rows)
        except Exception:
            self._ranks.sum([0, 1])  # The other ranks are waiting in the sum below.
            raise
        total_weight, failures = self._ranks.sum([weight, 0])
        if failures:
            raise RuntimeError("Another rank's batch was invalid.")
        return batch, total_weight

    def _weight(self, micro_batch: Any, rows: int) -> float:
        weight = rows if self._weight_fn is None or not rows else float(self._weight_fn(micro_batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"`weight` must return a finite number of at least 0, but returned {weight}.")
        return weight

    def _run_batch(self, batch: Batch, loss_fn: _LossFunction, stash: GradientStash, scale: float) -> Tensor:
        """Run all micro-batches of `batch`, with smaller ones after an OOM error, and return this rank's loss."""
        losses: list[Tensor] = []
        spans, outer_error = self._size.spans(0, batch.rows), sys.exception()
        while spans:
            (start, end), fingerprint = spans.pop(0), stash.fingerprint()
            try:
                losses += self._run_micro_batch(batch.slice(start, end), end - start, loss_fn, stash, scale)
                continue
            except Exception as error:
                if not is_oom(error, outer_error):
                    raise
                clear_traceback_locals(error, outer_error)
                if end - start == 1:
                    raise RuntimeError(f"Row {start} of the batch does not fit in memory, even alone.") from error
            self._size.record_oom(end - start)
            logger.warning("A micro-batch of %d rows ran out of memory. Trying at most %d.", end - start, self.size)
            # A failure in backward leaves a partial gradient in the sums, so the batch restarts.
            # That costs time, whereas keeping a copy to roll back to would cost memory.
            if stash.fingerprint() != fingerprint:
                stash.discard_new()
                losses, start = [], 0
            spans = self._size.spans(start, batch.rows)
            clear_device_cache(garbage_collection=True)
        return torch.stack(losses).sum() if losses else torch.zeros(())

    def _run_micro_batch(
        self, micro_batch: Any, rows: int, loss_fn: _LossFunction, stash: GradientStash, scale: float
    ) -> list[Tensor]:
        """Run one forward and backward. Return the weighted loss in a list, which is empty if the weight is 0."""
        if not (share := self._weight(micro_batch, rows) * scale):  # The mean loss would be 0 / 0.
            return []
        loss = loss_fn(micro_batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"`loss_fn` must return the mean loss as a tensor with one element, not {found}.")
        stash.add(graph_leaves([loss]))
        loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
        loss.backward()
        return [loss.detach()]
