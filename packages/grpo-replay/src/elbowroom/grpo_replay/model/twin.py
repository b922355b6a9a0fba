"""A second set of modules on the same frozen weights."""

import copy
from typing import Any

from .architecture import is_quantized


def twin_of(model: Any) -> Any:
    """Only what trains is copied. So under LoRA it costs an adapter."""
    shared = [weight for weight in model.parameters() if not weight.requires_grad]
    shared += model.buffers() if is_quantized(model) else ()  # the scales
    memo: dict[int, Any] = {id(each): each for each in shared}
    states = [vars(module).get("quant_state") for module in model.modules()]  # bitsandbytes'
    return copy.deepcopy(model, memo | {id(each): each for each in states if each is not None})
