"""transformers' optimisers by name: which train here, and how much state each keeps."""

ELEMENTWISE = ("adamw_torch", "adamw_torch_fused", "sgd")  # These can update a weight piece by piece.
BITSANDBYTES_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
WITHOUT_ARGUMENTS = ("adamw_torch", "adamw_torch_fused", "adafactor", *BITSANDBYTES_ADAMW)
PROJECTING = ("galore_adamw", "galore_adamw_8bit", "galore_adafactor", "apollo_adamw")
OPTIMIZERS = (
    *WITHOUT_ARGUMENTS,
    *("sgd", "adagrad", "rmsprop", "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
    *("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
    *("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
    *("adamw_torch_4bit", "adamw_torch_8bit", "adamw_anyprecision", "grokadamw", "stable_adamw"),
    *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
    *PROJECTING,
)
# These update each weight during backward, before a step's gradient is whole or clipped.
IN_BACKWARD = ("lomo", "adalomo", *(f"{name}_layerwise" for name in PROJECTING))

_STATE_TENSORS = {"ademamix": 3, "grokadamw": 3, "anyprecision": 3, "lion": 1, "adagrad": 1, "adafactor": 0.1}


def state_size(optim: str, optim_args: str | None) -> float:
    """Return the size of an optimiser's state, as a multiple of the trainable weights'."""
    has_momentum = "momentum" in (optim_args or "")
    if optim == "sgd":
        return has_momentum
    if optim.startswith("rmsprop"):
        tensors: float = 1 + has_momentum + ("centered" in (optim_args or ""))
    else:
        tensors = next((count for family, count in _STATE_TENSORS.items() if family in optim), 2)
    return tensors / 4 if optim.endswith(("8bit", "4bit")) else tensors
