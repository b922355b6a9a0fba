"""Language models with a value head for PPO, compatible with the classes and checkpoints of TRL 0.24."""

from .head import ValueHead
from .models import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from .ppo import clipped_policy_loss, clipped_value_loss, generalized_advantages, whiten
from .reference import create_reference_model
from .wrapper import PreTrainedModelWrapper

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "PreTrainedModelWrapper",
    "ValueHead",
    "clipped_policy_loss",
    "clipped_value_loss",
    "create_reference_model",
    "generalized_advantages",
    "whiten",
]
