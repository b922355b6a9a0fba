"""The model that the KL term holds the policy close to."""

import copy
import logging
from collections.abc import Sequence
from contextlib import nullcontext

import peft
import torch

from ..config import GRPOConfig
from ..types import Group, InputError
from .policy import Policy
from .rescoring import Rescorer

logger = logging.getLogger(__name__)


class Reference:
    """Under an adapter, the policy with its adapter off. Otherwise a frozen copy of the policy as it began."""

    def __init__(self, policy: Policy, config: GRPOConfig, rescorer: Rescorer) -> None:
        self._config, self._rescorer = config, rescorer
        self._trained = policy.model
        self._is_adapter = isinstance(policy.model, peft.PeftModel)
        if not self._is_adapter:
            policy = policy.of(copy.deepcopy(policy.model).requires_grad_(False))
            if policy.hardware.ranks.is_sharded:
                policy.shard()
        elif config.sync_ref_model:
            raise InputError("`sync_ref_model` needs a reference of its own, which an adapter does not have.")
        elif any(".lora_B." in name and weight.any() for name, weight in policy.model.named_parameters()):
            logger.warning(
                "The adapter does not start at zero, and the KL reference is the model with the adapter off. "
                "To stay close to the adapter instead, merge it and train a new one."
            )
        self._policy = policy

    def with_logps(self, groups: Sequence[Group]) -> list[Group]:
        """The groups, with `ref_logps` in every completion."""
        with self._trained.disable_adapter() if self._is_adapter else nullcontext():
            return self._rescorer.with_logps("ref_logps", groups, self._policy)

    def moving_weights(self) -> dict[str, torch.Tensor]:
        """Those that a new reference would not have."""
        return dict(self._policy.model.named_parameters()) if self._config.sync_ref_model else {}

    @torch.no_grad()
    def follow_policy(self, step: int) -> None:
        if self._config.sync_ref_model and step % self._config.ref_model_sync_steps == 0:
            for own, trained in zip(self._policy.model.parameters(), self._trained.parameters(), strict=True):
                own.lerp_(trained, self._config.ref_model_mixup_alpha)
