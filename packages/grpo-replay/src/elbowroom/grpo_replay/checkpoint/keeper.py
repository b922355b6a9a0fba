"""What goes into a checkpoint, and comes back out of one."""

import copy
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
from ..parallel.ranks import Ranks
from ..parallel.sharding import gathered, trainable
from ..saving import ModelSaver, whole_state
from ..types import InputError
from .earlier_names import renamed, without_towers
from .folders import Checkpoints, CheckpointWriteError, find_checkpoint, folder_for
from .identity import ModelIdentity, base_weights, checksum
from .options import changes_taken, check_options, options_to_store, stored_batch_size
from .tensors import check_weights, load_weights, random_state, read_tensors, set_random_state, write_tensors

_PROGRESS, _STATE = "progress.json", "trainer_state.json"


@dataclass(frozen=True)
class Snapshot:
    """A run between two steps, apart from its weights and its optimiser. It takes little time and memory."""

    state: TrainerState
    progress: dict[str, Any]
    random: dict[str, Any]  # this rank's


@dataclass(frozen=True)
class Resumption:
    folder: Path
    state: TrainerState
    progress: dict[str, Any]
    batch_size: int  # of the checkpoint's run, over all ranks
    changes: list[str]  # a sentence for each option that differs
    restore_tensors: Callable[[], None]
    restore_random: Callable[[], None]


class Keeper:
    """Lives for one run. Every rank makes each call, and the first one writes."""

    def __init__(
        self,
        policy: Policy,
        identity: ModelIdentity,
        stepper: Stepper,
        reference: Reference | None,
        saver: ModelSaver,
        config: GRPOConfig,
    ) -> None:
        self._policy, self._stepper, self._saver, self._config = policy, stepper, saver, config
        self._identity, self._reference = identity, reference
        self._ranks, self._output_dir = policy.hardware.ranks, Path(str(config.output_dir))
        self._run = secrets.token_hex(8)
        self._checkpoints: Checkpoints | None = None
        self.first_step = 0
        self.last_folder: Path | None = None  # the last checkpoint that this run wrote, or the one that it resumed
        self.last_step: int | None = None  # its step, if it is in `output_dir`

    def open(self, wanted: str | os.PathLike[str] | bool) -> Resumption:
        """Checks it, and changes nothing yet."""
        folder, self._run = self._ranks.gather_results(
            lambda: (self._output_dir, "") if self._ranks.index else find_checkpoint(wanted, self._output_dir)
        )[0]
        # The first checkpoints of format 1 have fewer options in their progress, and no `model`.
        progress = _read_json(folder / _PROGRESS)
        options = _read_json(folder / "grpo_config.json") | progress["options"]
        check_options(options, self._config, folder)
        adapter = progress["model"]["adapter"] if "model" in progress else _read_json(folder / "adapter_config.json")
        self._identity.check_adapter(adapter, folder)
        model, tensors = self._policy.model, read_tensors(folder)
        weights = renamed(tensors.pop("weights"), model)
        dimensions, weights = {name: each.dim() for name, each in weights.items()}, without_towers(weights, model)
        check_weights(weights, trainable(model))
        if "model" in progress:
            self._check_base(ModelIdentity(**progress["model"]), weights, bool(tensors["reference"]), folder)
        stored = _read_json(folder / _STATE)  # perhaps with another transformers' fields
        state = TrainerState(**{each.name: stored[each.name] for each in fields(TrainerState) if each.name in stored})
        self.first_step, self.last_folder = state.global_step, folder
        is_here = folder.resolve() == folder_for(self._output_dir, state.global_step).resolve()
        self.last_step = state.global_step if is_here else None
        changes = changes_taken(options, self._config)

        def restore_tensors() -> None:
            self._restore_reference(renamed(tensors.pop("reference"), model), progress)  # It may copy the policy.
            load_weights(weights, trainable(model))
            if self._stepper.restore(tensors.pop("stepper"), dimensions):
                changes.append("The learning rate follows the optimiser and the schedule that are given now.")

        def restore_random() -> None:
            if self._ranks.index < len(tensors["random"]):
                set_random_state(tensors["random"][self._ranks.index], self._policy.device)

        batch_size = stored_batch_size(options)
        return Resumption(folder, state, progress, batch_size, changes, restore_tensors, restore_random)

    def snapshot(self, state: TrainerState, progress: dict[str, Any]) -> Snapshot:
        state = copy.copy(state)
        state.log_history = list(state.log_history)
        return Snapshot(state, progress, random_state(self._policy.device))

    def save(self, snapshot: Snapshot, alone: bool = False) -> Path:
        """`alone` is for the first rank of a model that is not sharded, when the others cannot take part."""
        model, state, ranks = self._policy.model, snapshot.state, Ranks() if alone else self._ranks
        folder, is_first = folder_for(self._output_dir, state.global_step), ranks.index == 0
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        whole = whole_state(model, ranks)
        reference = {} if self._reference is None else self._reference.stored_weights()
        tensors = {
            "weights": {name: own if whole is None else whole[name] for name, own in trainable(model).items()},
            "reference": gathered({name: each.detach() for name, each in reference.items()}, is_first),
            "stepper": gathered(self._stepper.state(), is_first),
            "random": ranks.gather(snapshot.random),
        }
        progress = snapshot.progress | {
            "options": options_to_store(self._config),
            "model": vars(self._identity),
            "reference_is_adapter_off": self._reference is not None and self._reference.is_adapter_off,
        }

        def fill(new: Path) -> None:
            self._saver.write(new, whole)
            write_tensors(new, tensors)
            (new / _STATE).write_text(json.dumps(asdict(state), indent=2, default=str) + "\n")
            (new / _PROGRESS).write_text(json.dumps(progress) + "\n")

        def write() -> None:
            limit = self._config.save_total_limit
            self._checkpoints = self._checkpoints or Checkpoints(self._output_dir, limit, self._run, self.first_step)
            try:
                self._checkpoints.save(state.global_step, fill, state.best_model_checkpoint)
            except Exception as error:  # safetensors and torch have their own kinds for a full disk.
                message = f"{folder} could not be written: {error}. {self.whole_checkpoint_text()}"
                raise CheckpointWriteError(getattr(error, "errno", None), message) from error

        ranks.on_first(write)
        self.last_step, self.last_folder = state.global_step, folder
        return folder

    def whole_checkpoint_text(self) -> str:
        return f"{self.last_folder} is still whole." if self.last_folder else "This run has no checkpoint."

    def _check_base(self, stored: ModelIdentity, weights: dict[str, Any], has_reference: bool, folder: Path) -> None:
        """`weights` are the checkpoint's trainable ones."""
        own, starts = self._identity, {stored.trainable_checksum}
        if own.trainable_checksum not in starts and (self._reference is None or has_reference):
            # The checkpoint itself does as `model` too, where no KL reference is made from that.
            starts.add(checksum(weights[name] for name in base_weights(self._policy.model) if name in weights))
        if own.frozen_checksum != stored.frozen_checksum or own.trainable_checksum not in starts:
            raise InputError(
                f"The run of {folder} began with other base weights than this `model` has. Give the model that it "
                "began with, quantized in the same way, or pass that folder as `model` to start anew from its weights."
            )
        self._identity = stored

    def _restore_reference(self, stored: dict[str, Any], progress: dict[str, Any]) -> None:
        if self._reference is None:
            return
        # Checkpoints without that key are from when an adapter's reference was always the base model.
        if progress.get("reference_is_adapter_off", not stored) and adapter_names(self._policy.model):
            self._reference.resume_with_adapter_off()
        elif stored:
            weights = self._reference.resume_with_copy()
            load_weights({name: each for name, each in stored.items() if name in weights}, weights)


def _read_json(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return values
