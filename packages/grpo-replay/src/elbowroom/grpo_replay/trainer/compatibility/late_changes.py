"""Telling a script that it has changed an option too late."""

import copy
import logging
from dataclasses import fields

from ...config import GRPOConfig, settings

logger = logging.getLogger(__name__)

_READ_WHEN_MADE = (
    *(settings.HardwareSettings, settings.LoadingSettings, settings.PolicySettings, settings.ReferenceSettings),
    *(settings.SamplingSettings, settings.ToolSettings, settings.VllmSettings),
)
_NAMES = {field.name for part in _READ_WHEN_MADE for field in fields(part)} - {"output_dir"}
_NAMES |= {"optim", "optim_args", "optim_target_modules", "max_prompt_length", "use_vllm", "async_grpo"}
_NAMES |= {"micro_batch_size", "rollout_batch_size", "activation_checkpointing", "offload_activations"}
_NAMES |= {field.name for field in fields(settings.ColocationSettings)} - {"seed"}
_NAMES |= {"speculative_tokens"}
_NAMES |= {"offload_optimizer", "offload_dir", "reward_num_workers", "reward_timeout", "remove_unused_columns"}


class LateChanges:
    """Watches the options that are read only when the trainer is made."""

    def __init__(self, args: GRPOConfig) -> None:
        self._values = {name: copy.copy(vars(args)[name]) for name in sorted(_NAMES & vars(args).keys())}

    def warn(self, args: GRPOConfig) -> None:
        """Warn once for each one that has changed."""
        for name in [name for name, value in self._values.items() if getattr(args, name) != value]:
            del self._values[name]
            logger.warning("`%s` is read when the trainer is made, so the change to it has no effect.", name)
