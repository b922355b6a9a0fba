"""Exact gradients with activations off the device."""

from .hooks import NoOpManager, OffloadActivations
from .models import get_act_offloading_ctx_manager

__all__ = ["NoOpManager", "OffloadActivations", "get_act_offloading_ctx_manager"]
