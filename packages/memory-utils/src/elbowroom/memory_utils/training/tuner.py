"""Fitting a loss that cannot be predicted into a budget: start lean, measure, use what is spare, and retry on OOM."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from ..budget.context import memory_budget, used_bytes
from ..devices import Device, resolve_device
from ..oom import clear_traceback_locals, is_oom
from ..release import clear_device_cache, drop_library_pages
from ..sizes import format_bytes, parse_bytes
from ..usage.available import available_memory
from ..usage.tracking import track_memory
from .activations import Activations
from .siblings import import_sibling
from .weights import Weights

logger = logging.getLogger("elbowroom.memory_utils")

_CUDA_CONTEXT = 768 * 2**20
_UNGUARDED = 0.02  # This share of a CPU's budget is for what is not a tensor, and so cannot be refused.
_FILLED = {"cpu": 0.95, "cuda": 0.85}  # A step's tensors may fill this share. A GPU's allocator reserves more.
_MEASURED_STEPS = 2  # The second step is the first that holds the optimizer's state.
_AFTER_OOM = 0.75  # Once extra weights have caused an OOM, at most this share of them comes back.

_Result = TypeVar("_Result")


class Tuner:
    """Chooses and applies the memory savings of one run.

    Attributes:
        weights: Loads and streams the models.
        activations: Set by `attach`.
        rows: The most rows in a micro-batch, in training (True) and in evaluation (False). None is a whole batch.
    """

    def __init__(self, budget: int | str, device: Device | None, offload_dir: str | os.PathLike[str] | None) -> None:
        self.budget, self.device, self._offload_dir = parse_bytes("budget", budget), resolve_device(device), offload_dir
        if self.device.type == "cuda" and self.budget <= _CUDA_CONTEXT:
            raise ValueError(f"A GPU's budget must be over the {format_bytes(_CUDA_CONTEXT)} that CUDA itself takes.")
        import_sibling("offload_activations")
        self.weights = Weights(self.device, offload_dir)
        self.activations: Activations | None = None
        self.rows: dict[bool, int | None] = {True: None, False: None}
        self._guard, self._is_enforced, self._limit_in_force = ExitStack(), False, 0
        self._steps_to_measure, self._peak, self._offloaded = _MEASURED_STEPS, 0, 0
        self._has_run_out, self._most_extra = False, sys.maxsize

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Make an allocation past the budget raise an OOM error."""
        with self._switched(True):
            yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Make room to save or load weights. The budget is not enforced inside, so that no save is ever refused."""
        with self._switched(False), self.weights.saving():
            clear_device_cache()
            yield

    def room_for(self, model: nn.Module | None = None) -> int:
        """Return the bytes that the budget has for a model and its steps, counting what the model holds now."""
        clear_device_cache(garbage_collection=True)
        weights = () if model is None else model.parameters()
        plain = (w for w in weights if w.device == self.device and not hasattr(w, "is_streamed"))
        # On a CPU, weights that were mapped from a file and not yet read are in no RSS.
        held = min(sum(weight.nbytes for weight in plain), used := used_bytes(self.device))
        return min(self._limit() - used, available_memory(self.device)) + held

    def attach(self, model: nn.Module, free: int) -> None:
        """Take the model that trains, with its adapter. `free` is from `room_for`."""
        self.weights.attach(model, free)
        self.activations = Activations(model, self._offload_dir)
        if self.device.type == "cpu":
            drop_library_pages()

    def run(self, attempt: Callable[[int | None], _Result], training: bool, rows: int | str) -> _Result:
        """Call `attempt` with the most rows for a micro-batch, and again with more savings after each OOM.

        `rows` is the batch's rows if it may be split, and otherwise the reason why it may not.
        """
        outer_error = sys.exception()
        while True:
            self._update_limit()
            try:
                return attempt(self.rows[training] if isinstance(rows, int) else None)
            except Exception as error:
                if not is_oom(error, outer_error):
                    raise
                clear_traceback_locals(error, outer_error)
                if not self._save_more(training, rows):
                    error.add_note(self._refusal(rows))
                    raise
            clear_device_cache(garbage_collection=True)
            logger.warning("A step ran out of memory, and is done again. %s", self)

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Run one forward and backward pass inside. In the first steps, its peak is measured."""
        assert self.activations is not None
        with ExitStack() as stack:
            report = stack.enter_context(track_memory(self.device)) if self._steps_to_measure else None
            with self.activations.saving():
                yield
        if report is not None:
            self._peak = max(self._peak, (report.device or report.host).peak)
            self._offloaded = max(self._offloaded, self.activations.offloaded_bytes)

    def start_step(self) -> None:
        """Note that an optimizer step begins. Once the first ones are measured, put the spare memory to use."""
        if self._steps_to_measure and self._peak:
            self._steps_to_measure -= 1
            if not self._steps_to_measure:
                self._use_spare(int(_FILLED[self.device.type] * self._limit()) - self._peak)
                logger.warning("A step took %s. %s", format_bytes(self._peak), self)

    def __str__(self) -> str:
        weights, activations, chosen = self.weights, self.activations, []
        if weights.streamed_bytes:
            chosen.append(f"{format_bytes(weights.streamed_bytes)} of weights are streamed")
        if weights.offloads_optimizer:
            chosen.append(
                f"the optimizer's state {'and the gradients are' if weights.streams_trainable else 'is'} offloaded"
            )
        if activations and (activations.checkpoints or activations.offloads):
            ways = {"checkpointed": activations.checkpoints, "offloaded": activations.offloads}
            chosen.append(f"activations are {' and '.join(name for name, is_on in ways.items() if is_on)}")
        for name, rows in (("training", self.rows[True]), ("evaluation", self.rows[False])):
            if rows is not None:
                chosen.append(f"{name} runs in micro-batches of {rows}")
        return f"Within {format_bytes(self.budget)}: {'; '.join(chosen) or 'nothing needs to be saved'}."

    def _use_spare(self, spare: int) -> None:
        """Keep more weights resident. Once all are, and until something runs out, save less on activations."""
        assert self.activations is not None
        weights, activations = self.weights, self.activations
        more = max(min(spare, weights.streamed_bytes, self._most_extra), 0)
        spare -= weights.streamed_bytes
        weights.extra_bytes += more
        if self._has_run_out or spare < self._offloaded:
            return
        activations.offloads = False
        # What checkpointing saves is not known. If the guess is wrong, one step is done again.
        if activations.may_stop_checkpointing and spare - self._offloaded > self._limit() // 4:
            activations.checkpoints = False

    def _save_more(self, training: bool, rows: int | str) -> bool:
        """Turn on the next saving, and return False if there is none left."""
        assert self.activations is not None
        weights, activations = self.weights, self.activations
        self._has_run_out |= training
        if training and activations.can_checkpoint and not activations.checkpoints:
            activations.checkpoints = True
        elif training and not activations.offloads:
            activations.offloads = True
        elif weights.extra_bytes:
            self._most_extra, weights.extra_bytes = int(_AFTER_OOM * weights.extra_bytes), 0
        elif isinstance(rows, int) and (size := min(self.rows[training] or rows, rows)) > 1:
            self.rows[training] = -(-size // 2)
        elif not weights.stream_after_all():
            return False
        if not weights.extra_bytes:
            self._steps_to_measure, self._peak = _MEASURED_STEPS, 0
        return True

    def _refusal(self, rows: int | str) -> str:
        advice = "Even one row is too large. Shorten the sequences"
        if isinstance(rows, str):
            advice = f"The batch is not split, as {rows}. Use smaller batches with gradient accumulation"
        message = f"The step does not fit, and no saving is left. {self} {advice}, or raise the budget."
        largest = max((weight.nbytes for weight in self.weights.model.parameters() if weight.requires_grad), default=0)
        if largest > self.budget // 20:
            message += f" The largest weight's gradient takes {format_bytes(largest)}, or twice that if it is tied."
        return message

    def _limit(self) -> int:
        if self.device.type == "cuda":
            return self.budget - _CUDA_CONTEXT
        return max(int(self.budget * (1 - _UNGUARDED)) - self.weights.unguarded_bytes, 1)

    def _update_limit(self) -> None:
        """Bring the limit that is in force up to date. It falls as streaming takes memory that it cannot guard."""
        limit = self._limit() if self._is_enforced else 0
        if limit == self._limit_in_force:
            return
        self._guard.close()
        self._limit_in_force = 0
        if self._is_enforced:
            clear_device_cache(garbage_collection=True)
            if (used := used_bytes(self.device)) > self.budget:
                held = f"The process holds {format_bytes(used)} on {self.device} before any step"
                raise ValueError(f"{held}, which is over the budget of {format_bytes(self.budget)}.")
            self._guard.enter_context(memory_budget(max(limit, used + 2**20), self.device))
            self._limit_in_force = limit

    @contextmanager
    def _switched(self, is_enforced: bool) -> Iterator[Any]:
        before, self._is_enforced = self._is_enforced, is_enforced
        try:
            self._update_limit()
            yield
        finally:
            self._is_enforced = before
            self._update_limit()


def random_state_restorer(device: torch.device) -> Callable[[], None]:
    """Return a function that puts torch's generators back as they are now, so that a retry has the same dropout."""
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    return restore
