"""Saving a run to a checkpoint, and resuming from one. docs/formats.md lists the files."""

import copy
import json
import logging
import os
import secrets
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..distributed.ranks import Ranks
from ..distributed.sharding import gathered
from ..errors import CheckpointWriteError, InputError
from ..model.architecture import adapter_names
from ..model.policy import Policy
from ..model.saving import ModelSaver, unsharded_state
from ..model.towers import TextOnlyNames, tower_names
from ..model.weights import check_weights, load_weights, trainable
from ..types import Stateful
from .folders import CheckpointFolders, find_checkpoint, folder_for
from .identity import ModelIdentity, base_weights, checksum
from .options import STORED_OPTIONS, batch_size_in, check_options, describe_changes
from .progress import from_json, to_json
from .tensors import random_state, read_tensors, set_random_state, write_tensors

logger = logging.getLogger(__name__)

_PROGRESS, _STATE = "progress.json", "trainer_state.json"
_NO_REFERENCE: dict[str, Any] = {"weights": {}, "is_adapter_off": False}


@dataclass(frozen=True)
class Snapshot:
    """A run between two steps, without its weights and optimiser. It is cheap enough to take at every step.

    Attributes:
        state: The trainer's state.
        progress: The training loop's `state_dict`.
        random: This rank's random state, or None if the checkpoint's run had no such rank.
        tensors: In a snapshot from `open`, the stored weights and optimiser, until `restore_tensors` takes them.
    """

    state: TrainerState
    progress: dict[str, Any]
    random: dict[str, Any] | None
    tensors: dict[str, Any] = field(default_factory=dict)


class CheckpointManager:
    """The checkpoints of one run, whose `GRPOConfig.to_dict()` is `options`. Every rank calls, and rank 0 writes.

    `offloading` is as in `MemoryRuntime`.

    Attributes:
        first_step: The step that the run started or resumed at.
        last_folder: The last checkpoint that this run wrote, or else the one that it resumed.
        last_step: That checkpoint's step, if it is in `output_dir`.
    """

    def __init__(
        self,
        policy: Policy,
        identity: ModelIdentity,
        optimizer: Stateful,
        reference: Stateful | None,
        saver: ModelSaver,
        options: dict[str, Any],
        offloading: Any = None,
    ) -> None:
        self._policy, self._identity, self._optimizer, self._reference = policy, identity, optimizer, reference
        self._saver, self._options, self._offloading = saver, options, offloading
        self._ranks, self._output_dir = policy.hardware.ranks, Path(options["output_dir"])
        self._run_id = secrets.token_hex(8)
        self._folders: CheckpointFolders | None = None
        self.first_step, self._has_only_model, self._is_rewound = 0, False, False
        self.last_folder: Path | None = None
        self.last_step: int | None = None

    def open(self, wanted: str | os.PathLike[str] | bool) -> Snapshot:
        """Find a checkpoint and check that this run can resume it. No weight changes until `restore_tensors`."""
        folder, self._run_id = self._ranks.run_on_rank_0(lambda: find_checkpoint(wanted, self._output_dir))
        # The first checkpoints of format 1 have fewer options in their progress, and no `model`.
        progress = _read_json(folder / _PROGRESS)
        if progress.get("has_only_model"):
            raise InputError(
                f"{folder} was written with `save_only_model`, so it has no optimiser to resume. To start anew from "
                "its weights, pass it as `model`."
            )
        options = _read_json(folder / "grpo_config.json") | progress["options"]
        check_options(options, self._options, folder)
        adapter = progress["model"]["adapter"] if "model" in progress else _read_json(folder / "adapter_config.json")
        self._identity.check_adapter(adapter, folder)
        tensors = self._read_tensors(folder, progress)

        stored = _read_json(folder / _STATE)  # Another version of transformers may have written other fields.
        state = TrainerState(**{f.name: stored[f.name] for f in fields(TrainerState) if f.name in stored})
        self.first_step, self.last_folder = state.global_step, folder
        if folder.resolve() == folder_for(self._output_dir, state.global_step).resolve():
            self.last_step = state.global_step
        self._changes = list(describe_changes(options, self._options))
        if progress.get("is_partly_updated"):
            self._changes.append(f"Some weights in {folder} have a part of the next update, which an error cut short.")

        position = progress["position"] = from_json(progress["position"], folder)
        position["batches_taken"] = position["batches_taken"] * batch_size_in(options) // batch_size_in(self._options)
        return Snapshot(state, progress, dict(enumerate(tensors["random"])).get(self._ranks.index), tensors)

    def restore_tensors(self, snapshot: Snapshot) -> None:
        """Load the weights, the KL reference and the optimiser from a snapshot that `open` returned."""
        if self._reference is not None:  # It comes first, as it may copy the policy.
            self._reference.load_state_dict(snapshot.tensors.pop("reference"))
        load_weights(snapshot.tensors.pop("weights"), trainable(self._policy.model))
        self._optimizer.load_state_dict(snapshot.tensors.pop("stepper"))
        for change in self._changes if self._ranks.index == 0 else ():
            logger.warning(change)

    def restore_weights(self, folder: Path) -> None:
        """Load only the trainable weights from one of this run's checkpoints."""
        self._is_rewound = True
        load_weights(read_tensors(folder, self._offloading, mmap=True)["weights"], trainable(self._policy.model))

    def check_base_not_overwritten(self, max_steps: int) -> None:
        """Refuse an adapter whose base model is a `checkpoint-N` that this run may have to move aside."""
        model, base = self._policy.model, Path(self._policy.model.name_or_path)
        step = base.name.removeprefix("checkpoint-")
        is_due = step.isdecimal() and self.first_step < int(step) <= max_steps
        if adapter_names(model) and is_due and base.resolve().parent == self._output_dir.resolve():
            raise InputError(f"This run may save under the name of its base model, {base}. Give another `output_dir`.")

    def snapshot(self, state: TrainerState, progress: dict[str, Any]) -> Snapshot:
        """Capture the trainer's state and this rank's random state, with the loop's `progress`."""
        state = copy.copy(state)
        state.log_history = list(state.log_history)
        return Snapshot(state, progress, random_state(self._policy.device))

    def restore_random(self, snapshot: Snapshot) -> None:
        if snapshot.random is not None:
            set_random_state(snapshot.random, self._policy.device)

    def save(
        self, snapshot: Snapshot, alone: bool = False, is_partly_updated: bool = False, only_model: bool = False
    ) -> None:
        """Write a checkpoint. With `alone`, rank 0 of an unsharded model saves without the other ranks.

        One that `is_partly_updated` has some of the next step's update. It is marked, and replaces no older one.
        With `only_model`, it has nothing to resume from.
        """
        model, state, ranks = self._policy.model, snapshot.state, Ranks() if alone else self._ranks
        folder, is_writer = folder_for(self._output_dir, state.global_step), ranks.index == 0
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        unsharded = unsharded_state(model, ranks)
        reference = self._reference.state_dict() if self._reference and not only_model else _NO_REFERENCE
        tensors = {
            "weights": {name: unsharded[name] if unsharded else weight for name, weight in trainable(model).items()},
            "reference": gathered({name: weight.detach() for name, weight in reference["weights"].items()}, is_writer),
            "stepper": {} if only_model else gathered(self._optimizer.state_dict(), is_writer),
            "random": ranks.gather(snapshot.random),
        }
        progress = ({"has_only_model": True} if only_model else snapshot.progress) | {
            "options": {name: self._options[name] for name in STORED_OPTIONS},
            "model": {name: value for name, value in vars(self._identity).items() if name != "architecture"},
            "architecture": self._identity.architecture,
            "reference_is_adapter_off": reference["is_adapter_off"],
            "is_partly_updated": is_partly_updated,
        }

        def fill(new: Path) -> None:
            self._saver.write(new, unsharded)
            write_tensors(new, tensors, self._offloading)
            (new / _STATE).write_text(json.dumps(asdict(state), indent=2, default=str) + "\n")
            (new / _PROGRESS).write_text(json.dumps(progress, default=lambda value: to_json(value, new)) + "\n")

        def write() -> None:
            limit = None if is_partly_updated else self._options["save_total_limit"]
            self._folders = self._folders or CheckpointFolders(self._output_dir, self._run_id, self.first_step)
            try:
                self._folders.save(state.global_step, fill, limit, state.best_model_checkpoint)
            except Exception as error:  # safetensors and torch raise their own types for a full disk.
                message = f"{folder} could not be written: {error}. {self.describe_last()}"
                raise CheckpointWriteError(getattr(error, "errno", None), message) from error

        ranks.run_on_rank_0(write)
        self.last_step, self.last_folder, self._has_only_model = state.global_step, folder, only_model

    def needs_saving(self, step: int) -> bool:
        """Tell whether this step lacks a checkpoint to resume from, while the model still has the step's weights."""
        return not self._is_rewound and (self.last_step != step or self._has_only_model)

    def describe_last(self) -> str:
        """Return a sentence for an error message that names the last complete checkpoint."""
        return f"{self.last_folder} is still complete." if self.last_folder else "This run has no checkpoint."

    def _read_tensors(self, folder: Path, progress: dict[str, Any]) -> dict[str, Any]:
        """Read and check a checkpoint's tensors, and return them as each part's `load_state_dict` takes them."""
        model, tensors = self._policy.model, read_tensors(folder, self._offloading)
        # A multimodal model's checkpoint may come from its text-only class, such as Qwen3_5ForCausalLM.
        rename = TextOnlyNames(model)
        weights = {rename(name): tensor for name, tensor in tensors["weights"].items()}
        reference = {rename(name): tensor for name, tensor in tensors["reference"].items()}
        tensors["stepper"]["dimensions"] = {name: weight.dim() for name, weight in weights.items()}
        weights = _without_towers(weights, model)
        check_weights(weights, trainable(model))
        if "model" in progress:
            identity = ModelIdentity(**progress["model"], architecture=progress.get("architecture", {}))
            self._check_base(identity, weights, bool(reference), folder)
        # In checkpoints without this key, an adapter's reference was always the base model.
        is_adapter_off = progress.get("reference_is_adapter_off", not reference)
        return tensors | {"weights": weights, "reference": {"weights": reference, "is_adapter_off": is_adapter_off}}

    def _check_base(self, stored: ModelIdentity, weights: dict[str, Any], has_reference: bool, folder: Path) -> None:
        """Refuse a model that the checkpoint's run did not start from. `weights` are its trainable ones."""
        present, starts = self._identity, {stored.trainable_checksum}
        if present.trainable_checksum not in starts and (self._reference is None or has_reference):
            # The checkpoint itself can be the `model` too, if no KL reference is made from that.
            starts.add(checksum(weights[name] for name in base_weights(self._policy.model) if name in weights))
        if present.frozen_checksum != stored.frozen_checksum or present.trainable_checksum not in starts:
            raise InputError(
                f"The run of {folder} began with other base weights than this `model` has. Give the model that it "
                "began with, quantized in the same way, or pass that folder as `model` to start anew from its weights."
            )
        for name, value in stored.architecture.items():
            if (now := present.architecture.get(name, value)) != value:
                raise InputError(f"The base model's `{name}` was {value} in the run of {folder}, and is {now} now.")
        self._identity = stored


def _without_towers(stored: dict[str, Any], model: Any) -> dict[str, Any]:
    """Drop tower weights that a checkpoint lists as trainable. Text gave them no gradient, so they did not change."""
    towers, trained = tuple(f"{name}." for name in tower_names(model)), trainable(model)
    return {
        name: tensor
        for name, tensor in stored.items()
        if name in trained or not name.removeprefix("base_model.model.").startswith(towers)
    }


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
