"""What goes into a checkpoint, and comes back out of one."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..config import GRPOConfig
from ..model.architecture import adapter_names
from ..model.policy import Policy
from ..model.reference import Reference
from ..optimizer import Stepper
from ..parallel.sharding import gathered, trainable
from ..saving import ModelSaver, whole_state
from ..types import InputError
from .earlier_names import renamed, without_towers
from .folders import Checkpoints, find_checkpoint, folder_for
from .tensors import check_weights, load_weights, random_state, read_tensors, set_random_state, write_tensors

_PROGRESS, _STATE = "progress.json", "trainer_state.json"
# With another value, the stored position would mean something else, or the stored optimiser would override it.
_FIXED_OPTIONS = """
    num_generations generation_batch_size steps_per_generation gradient_accumulation_steps num_iterations seed data_seed
    shuffle_dataset optim learning_rate lr_scheduler_type weight_decay adam_beta1 adam_beta2 adam_epsilon
"""


@dataclass(frozen=True)
class Resumption:
    state: TrainerState
    progress: dict[str, Any]
    restore_tensors: Callable[[], None]
    restore_random: Callable[[], None]


class Keeper:
    """Lives for one run. Every rank makes each call, and the first one writes."""

    def __init__(
        self, policy: Policy, stepper: Stepper, reference: Reference | None, saver: ModelSaver, config: GRPOConfig
    ) -> None:
        self._policy, self._stepper, self._saver, self._config = policy, stepper, saver, config
        self._reference = reference
        self._ranks, self._output_dir = policy.hardware.ranks, Path(str(config.output_dir))
        self._run = secrets.token_hex(8)
        self._checkpoints: Checkpoints | None = None
        self._first_step = 0
        self.last_step: int | None = None

    def open(self, wanted: str | os.PathLike[str] | bool) -> Resumption:
        """Checks it, and changes nothing yet."""
        folder, self._run = self._ranks.gather_results(
            lambda: (self._output_dir, "") if self._ranks.index else find_checkpoint(wanted, self._output_dir)
        )[0]
        progress, tensors = json.loads((folder / _PROGRESS).read_bytes()), read_tensors(folder)
        for name, value in progress["options"].items():
            if (own := getattr(self._config, name)) != value:
                raise InputError(
                    f"`{name}` was {value} in the run of {folder}, and is {own} now. Set it back, or pass that folder "
                    "as `model` to start anew from its weights."
                )
        model = self._policy.model
        weights = renamed(tensors.pop("weights"), model)
        dimensions, weights = {name: each.dim() for name, each in weights.items()}, without_towers(weights, model)
        check_weights(weights, trainable(model))
        stored = json.loads((folder / _STATE).read_bytes())  # perhaps with another transformers' fields
        state = TrainerState(**{each.name: stored[each.name] for each in fields(TrainerState) if each.name in stored})
        self._first_step = state.global_step
        self.last_step = state.global_step if folder == folder_for(self._output_dir, state.global_step) else None

        def restore_tensors() -> None:
            self._restore_reference(renamed(tensors.pop("reference"), model), progress)  # It may copy the policy.
            load_weights(weights, trainable(model))
            self._stepper.restore(tensors.pop("stepper"), dimensions)

        def restore_random() -> None:
            if self._ranks.index < len(tensors["random"]):
                set_random_state(tensors["random"][self._ranks.index], self._policy.device)

        return Resumption(state, progress, restore_tensors, restore_random)

    def save(self, state: TrainerState, progress: dict[str, Any]) -> Path:
        model, is_first = self._policy.model, self._ranks.index == 0
        folder = folder_for(self._output_dir, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        whole = whole_state(model, self._ranks)
        reference = {} if self._reference is None else self._reference.stored_weights()
        tensors = {
            "weights": {name: own if whole is None else whole[name] for name, own in trainable(model).items()},
            "reference": gathered({name: each.detach() for name, each in reference.items()}, is_first),
            "stepper": gathered(self._stepper.state(), is_first),
            "random": self._ranks.gather(random_state(self._policy.device)),
        }
        options = {name: getattr(self._config, name) for name in _FIXED_OPTIONS.split()}
        is_adapter_off = self._reference is not None and self._reference.is_adapter_off
        progress = progress | {"options": options, "reference_is_adapter_off": is_adapter_off}

        def fill(new: Path) -> None:
            self._saver.save(new, whole)
            write_tensors(new, tensors)
            (new / _STATE).write_text(json.dumps(asdict(state), indent=2, default=str) + "\n")
            (new / _PROGRESS).write_text(json.dumps(progress) + "\n")

        def write() -> None:
            limit = self._config.save_total_limit
            self._checkpoints = self._checkpoints or Checkpoints(self._output_dir, limit, self._run, self._first_step)
            self._checkpoints.save(state.global_step, fill, state.best_model_checkpoint)

        self._ranks.on_first(write)
        self.last_step = state.global_step
        return folder

    def _restore_reference(self, stored: dict[str, Any], progress: dict[str, Any]) -> None:
        if self._reference is None:
            return
        # Checkpoints without that key are from when an adapter's reference was always the base model.
        if progress.get("reference_is_adapter_off", not stored) and adapter_names(self._policy.model):
            self._reference.resume_with_adapter_off()
        elif stored:
            weights = self._reference.resume_with_copy()
            load_weights({name: each for name, each in stored.items() if name in weights}, weights)
