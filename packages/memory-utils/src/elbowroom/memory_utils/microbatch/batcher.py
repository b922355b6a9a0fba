"""`MicroBatcher`."""

import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..oom import drop_locals, is_lack_of_memory
from ..release import clear_device_cache
from ..sizes import whole_number
from .gradients import Gradients, leaves_behind
from .pieces import Batch
from .ranks import ranks_of, refusing_others
from .size import PieceSize
from .weights import Weigh, weigher

logger = logging.getLogger("elbowroom.memory_utils")

_LossFunction = Callable[[Any], Tensor]


class MicroBatcher:
    """Runs a batch's forward and backward in as few pieces as fit in memory.

    `weight` says what the loss is a mean of: "examples", "tokens", or a function that counts that in a piece. A piece
    has at most `max_size` rows. After `grow_after` batches with no failure, larger pieces are tried again.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        weight: str | Weigh = "examples",
        max_size: int | None = None,
        grow_after: int | None = 16,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be a `torch.nn.Module`, not a {type(model).__name__}.")
        self._model, self._weigh, self._ranks = model, weigher(weight, model), ranks_of(model)
        self._size = PieceSize(
            None if max_size is None else whole_number("max_size", max_size, 1),
            None if grow_after is None else whole_number("grow_after", grow_after, 1),
        )

    @property
    def size(self) -> int | None:
        """The most rows in a piece of the next batch. None is all of them."""
        return self._size.value

    def backward(self, batch: Any, loss_fn: _LossFunction) -> Tensor:
        """As `(loss := loss_fn(batch)).backward()`, and returns that loss. If it raises, gradients are as they were.

        Under DDP, the batch is that of all ranks together, and each must make the call.
        """
        rows, total = self._measure(batch)
        gradients = Gradients()
        gradients.add(each for each in self._model.parameters() if each.requires_grad)
        gradients.add(leaves_behind(tensor for pair in rows.inputs for tensor in pair))
        try:
            try:
                with self._ranks.apart(), refusing_others(self._model, loss_fn):
                    loss = self._run(rows, loss_fn, gradients, self._ranks.size / total if total else 0.0)
                    if ends := [(tensor, own.grad) for tensor, own in rows.inputs if own.grad is not None]:
                        torch.autograd.backward([tensor for tensor, _ in ends], [grad for _, grad in ends])
            except Exception as error:
                if self._ranks.size > 1:
                    drop_locals(error, None)  # telling the others takes a little memory
                self._ranks.prepare(gradients, has_failed=True)
                raise
            if self._ranks.prepare(gradients, has_failed=False):
                raise RuntimeError("Another rank failed in this batch, so none of its gradients count.")
        except BaseException:
            gradients.discard()
            raise
        finally:
            gradients.join()
        self._ranks.average()
        self._size.finished(rows.rows)
        if self._ranks.size > 1:
            loss.fill_(self._ranks.total([loss.item()])[0] / self._ranks.size)
        return loss

    def _measure(self, batch: Any) -> tuple[Batch, float]:
        """With the weight of all ranks' batches."""
        try:
            if not torch.is_grad_enabled():
                raise RuntimeError("`MicroBatcher.backward` needs gradients, and they are switched off.")
            rows = Batch(batch)
            own = self._weight(rows.piece(0, rows.rows), rows.rows)
        except Exception:
            self._ranks.total([0, 1])
            raise
        total, failures = self._ranks.total([own, 0])
        if failures:
            raise RuntimeError("Another rank's batch was refused.")
        return rows, total

    def _weight(self, piece: Any, rows: int) -> float:
        weight = rows if self._weigh is None or not rows else float(self._weigh(piece))
        if not 0 <= weight < math.inf:
            raise ValueError(f"`weight` must give a finite number from 0, and gave {weight}.")
        return weight

    def _run(self, rows: Batch, loss_fn: _LossFunction, gradients: Gradients, scale: float) -> Tensor:
        losses: list[Tensor] = []
        spans, earlier = self._size.spans(0, rows.rows), sys.exception()
        while spans:
            (start, end), before = spans.pop(0), gradients.mark()
            try:
                losses += self._run_piece(rows.piece(start, end), end - start, loss_fn, gradients, scale)
                continue
            except Exception as error:
                if not is_lack_of_memory(error, earlier):
                    raise
                drop_locals(error, earlier)
                if end - start == 1:
                    raise RuntimeError(f"Row {start} of the batch does not fit in memory, even alone.") from error
            self._size.failed(end - start)
            logger.warning("A piece of %d rows ran out of memory. Going on with at most %d.", end - start, self.size)
            # Part of its gradient is in the sums. Starting again costs time, where a copy to go back to costs memory.
            if gradients.mark() != before:
                gradients.discard()
                losses, start = [], 0
            spans = self._size.spans(start, rows.rows)
            clear_device_cache(garbage_collection=True)
        return torch.stack(losses).sum() if losses else torch.zeros(())

    def _run_piece(
        self, piece: Any, rows: int, loss_fn: _LossFunction, gradients: Gradients, scale: float
    ) -> list[Tensor]:
        if not (share := self._weight(piece, rows) * scale):  # its mean would be 0 / 0
            return []
        loss = loss_fn(piece)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"`loss_fn` must return the piece's mean loss, as a tensor of one element, not {found}.")
        gradients.add(leaves_behind([loss]))
        loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
        loss.backward()
        return [loss.detach()]
