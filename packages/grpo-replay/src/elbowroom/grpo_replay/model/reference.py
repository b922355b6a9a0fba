"""The reference model, which the KL term holds the policy close to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import peft
import torch

from ..config.settings import ReferenceSettings
from ..errors import InputError
from ..types import Group
from .architecture import adapter_names
from .policy import Policy
from .rescoring import Rescorer
from .weights import clone_model, load_weights, trainable


class Reference:
    """The policy as the run began: a clone of its trainable weights that shares the frozen ones.

    A LoRA adapter that starts at zero needs no clone, as the policy with its adapter off is the same model.
    `clone` copies a model.
    """

    def __init__(
        self, policy: Policy, settings: ReferenceSettings, rescorer: Rescorer, clone: Callable[[Any], Any] = clone_model
    ) -> None:
        self._clone_model = clone
        self._settings, self._rescorer, self._trained = settings, rescorer, policy
        self._clone: Policy | None = None
        self._has_moved = False
        if settings.sync_ref_model or not _adapter_adds_nothing(policy.model):
            self._make_clone()

    @property
    def model(self) -> Any:
        """The clone, or None if the reference is the policy with its adapter off."""
        return self._clone and self._clone.model

    def with_logps(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with `ref_logps` in every completion."""
        policy = self._clone or self._trained
        with (
            adapter_off(self._trained.model) if self._clone is None else nullcontext(),
            policy.vision.as_reference() if policy.vision else nullcontext(),
        ):
            return self._rescorer.with_logps("ref_logps", groups, policy)

    def state_dict(self) -> dict[str, Any]:
        """Return the reference's state. A full model that never moves is not stored: the user passes it to resume."""
        is_stored = self._settings.sync_ref_model or self._has_moved or adapter_names(self._trained.model)
        return {"weights": self._cloned_weights() if is_stored else {}, "is_adapter_off": self._clone is None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the reference of a checkpoint's run. Call it before the policy's weights are loaded."""
        if state["is_adapter_off"] and isinstance(self._trained.model, peft.PeftModel):
            if self._settings.sync_ref_model:
                raise InputError("The checkpoint's reference is the model with its adapter off. It cannot be synced.")
            self._clone = None
        elif state["weights"]:
            if self._clone is None:
                if self._trained.hardware.ranks.is_sharded:
                    raise InputError("The checkpoint's run began with another adapter. Pass the `model` that it had.")
                self._make_clone()
            self._has_moved, weights = True, self._cloned_weights()
            load_weights({name: stored for name, stored in state["weights"].items() if name in weights}, weights)

    @torch.no_grad()
    def follow_policy(self, step: int) -> None:
        """Move the reference towards the policy, if `sync_ref_model` asks for that at this step."""
        if self._settings.sync_ref_model and step % self._settings.ref_model_sync_steps == 0:
            trained = trainable(self._trained.model)
            for name, weight in self._cloned_weights().items():
                weight.lerp_(trained[name], self._settings.ref_model_mixup_alpha)

    def _cloned_weights(self) -> dict[str, torch.Tensor]:
        """Return the clone's counterparts of the policy's trainable weights, or nothing if there is no clone."""
        weights = {} if self._clone is None else dict(self._clone.model.named_parameters())
        return {name: weights[name] for name in trainable(self._trained.model) if weights}

    def _make_clone(self) -> None:
        """Clone the policy as it is now, and freeze the clone."""
        model = self._clone_model(self._trained.model)
        for weight in trainable(model).values():
            weight.requires_grad_(False)
        vision = self._trained.vision and self._trained.vision.for_clone(model)
        self._clone = Policy(model, self._trained.settings, self._trained.hardware, is_clone=True, vision=vision)
        if self._clone.hardware.ranks.is_sharded:
            self._clone.shard()


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Disable a PeftModel's adapter inside. peft makes all of it trainable on exit, so frozen parts are refrozen."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    try:
        with model.disable_adapter():
            yield
    finally:
        for weight in frozen:
            if weight.requires_grad:
                weight.requires_grad_(False)


def _adapter_adds_nothing(model: Any) -> bool:
    """Tell whether all that trains is plain LoRA whose `B` factors are zero."""
    if not isinstance(model, peft.PeftModel):
        return False
    adapters = set(adapter_names(model))
    for name, weight in model.named_parameters():
        parts = set(name.split("."))
        may_change_output = (weight.requires_grad or parts & adapters) and "lora_A" not in parts
        if may_change_output and ("lora_B" not in parts or weight.any()):
            return False
    return True
