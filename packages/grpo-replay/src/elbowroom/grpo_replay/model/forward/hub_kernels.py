"""Kernels that transformers fetches from the Hub. It picks them for inference, where one need have no backward."""

from typing import Any

from torch import nn

from ..architecture import unwrapped
from ..private_api import kernel_functions


def use_training_kernels(model: Any) -> None:
    """Switch a model that has Hub kernels to those for training. `model.eval()` switches it back."""
    base = unwrapped(model)
    if not getattr(base, "use_kernels", False):
        return
    from kernels import Mode

    # transformers 5.17 does not keep the mode, so there the kernels are chosen again each time.
    mode = getattr(base, "kernels_mode", None)
    if mode is None or (Mode.TRAINING not in mode and _runs_a_hub_kernel(base)):
        base.set_use_kernels(True, mode=Mode.TRAINING)


def _runs_a_hub_kernel(model: nn.Module) -> bool:
    """Tell whether a Hub kernel is in use.

    A model that was loaded on the CPU has `use_kernels` set and none in use. Switching it would fetch them.
    """
    functions = (function for module in model.modules() for function in kernel_functions(module))
    layers = *model.modules(), *functions
    return any("forward" in vars(layer) and hasattr(type(layer), "kernel_layer_name") for layer in layers)
