"""Offload the activations that autograd saves to host memory or disk, with bit-equal loss and gradients."""

from .hooks import NoOpManager, OffloadActivations
from .models import get_act_offloading_ctx_manager

__all__ = ["NoOpManager", "OffloadActivations", "get_act_offloading_ctx_manager"]
