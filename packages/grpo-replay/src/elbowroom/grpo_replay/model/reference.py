"""The model that the KL term holds the policy close to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import peft
import torch

from ..config import GRPOConfig
from ..parallel.sharding import trainable
from ..types import Group, InputError
from .architecture import adapter_names
from .policy import Policy
from .rescoring import Rescorer
from .twin import twin_of


class Reference:
    """The policy as the run began: a copy of its trainable weights, on the same frozen ones.

    A LoRA adapter that starts at zero needs no copy, as the policy with its adapter off is the same.
    """

    def __init__(self, policy: Policy, config: GRPOConfig, rescorer: Rescorer) -> None:
        self._config, self._rescorer, self._trained = config, rescorer, policy
        self._copy: Policy | None = None
        self._has_moved = False
        if config.sync_ref_model or not _adapter_adds_nothing(policy.model):
            self._make_copy()

    @property
    def is_adapter_off(self) -> bool:
        return self._copy is None

    def with_logps(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with `ref_logps` in every completion."""
        with self._adapter_off() if self._copy is None else nullcontext():
            return self._rescorer.with_logps("ref_logps", groups, self._copy or self._trained)

    def stored_weights(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds of it. A whole model that never moves is left out, as the user passes it again."""
        moves = self._config.sync_ref_model or self._has_moved
        return self._own_weights() if moves or adapter_names(self._trained.model) else {}

    def resume_with_adapter_off(self) -> None:
        """Be the base model, as the reference of a checkpoint's run was."""
        if isinstance(self._trained.model, peft.PeftModel):
            if self._config.sync_ref_model:
                raise InputError(
                    "The checkpoint's reference is the model with its adapter off, which cannot be synced."
                )
            self._copy = None

    def resume_with_copy(self) -> dict[str, torch.Tensor]:
        """Gives the weights to fill with those of a checkpoint's reference."""
        if self._copy is None:
            if self._trained.hardware.ranks.is_sharded:
                raise InputError("The checkpoint's run began with another adapter. Pass the `model` that it had.")
            self._make_copy()
        self._has_moved = True
        return self._own_weights()

    @torch.no_grad()
    def follow_policy(self, step: int) -> None:
        if self._config.sync_ref_model and step % self._config.ref_model_sync_steps == 0:
            trained = trainable(self._trained.model)
            for name, weight in self._own_weights().items():
                weight.lerp_(trained[name], self._config.ref_model_mixup_alpha)

    def _own_weights(self) -> dict[str, torch.Tensor]:
        weights = {} if self._copy is None else dict(self._copy.model.named_parameters())
        return {name: weights[name] for name in trainable(self._trained.model) if weights}

    def _make_copy(self) -> None:
        model = twin_of(self._trained.model)
        for weight in trainable(model).values():
            weight.requires_grad_(False)
        self._copy = self._trained.of(model)
        if self._copy.hardware.ranks.is_sharded:
            self._copy.shard()

    @contextmanager
    def _adapter_off(self) -> Iterator[None]:
        """As peft turns an adapter on again it makes all of it trainable, with any part that was frozen."""
        model = self._trained.model
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        try:
            with model.disable_adapter():
                yield
        finally:
            for weight in frozen:
                if weight.requires_grad:
                    weight.requires_grad_(False)


def _adapter_adds_nothing(model: Any) -> bool:
    """Whether all that trains is plain LoRA, and all of that is zero."""
    if not isinstance(model, peft.PeftModel):
        return False
    adapters = set(adapter_names(model))
    for name, weight in model.named_parameters():
        parts = set(name.split("."))
        may_change_output = (weight.requires_grad or parts & adapters) and "lora_A" not in parts
        if may_change_output and ("lora_B" not in parts or weight.any()):
            return False
    return True
