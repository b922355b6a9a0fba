"""The fused GRU cell, which torch calls on CUDA alone."""

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _gru_cell(
    of_input: Tensor,
    of_state: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, None]:
    """The first two are [rows, 3 * width]: the products for the reset gate, the update gate and the candidate."""
    inputs = (of_input if input_bias is None else of_input + input_bias).chunk(3, 1)
    states = (of_state if state_bias is None else of_state + state_bias).chunk(3, 1)
    reset, update = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    return (inputs[2] + reset * states[2]).tanh().lerp(state, update), None
