"""`GRPOConfig`, its validation, and the small settings that each part of the trainer gets from it."""

from .grpo_config import GRPOConfig

__all__ = ["GRPOConfig"]
