"""Strict loading. transformers alone makes up a missing weight, and drops an unknown one, with only a log line."""

import logging
from typing import Any

from ...errors import InputError

logger = logging.getLogger(__name__)


def load_strictly(model_class: Any, name: str, **options: Any) -> Any:
    """Call `from_pretrained`. Raise an `InputError` for a missing or misshapen weight, or a layer's extra tensor."""
    may_mismatch = options.pop("ignore_mismatched_sizes", False)
    try:
        model, report = model_class.from_pretrained(
            name, **options, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except ImportError as error:  # A quantization method, or a part of the model, needs another library.
        raise InputError(f"{name} cannot be loaded: {str(error).strip()}") from error
    loaded_as = type(model).__name__
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the weights of {loaded_as}, such as {missing[0]}.")
    if report["mismatched_keys"] and not may_mismatch:
        key, stored, expected = min(report["mismatched_keys"])
        raise InputError(f"{key} has the shape {list(stored)} in {name}, and {loaded_as} needs {list(expected)}.")
    unused = sorted(report["unexpected_keys"])
    layers = tuple({key.rpartition(".")[0] + "." for key, _ in model.named_parameters(remove_duplicate=False)})
    if dropped := [key for key in unused if key.startswith(layers)]:
        raise InputError(
            f"{name} has {dropped[0]}, which {loaded_as} would not apply to that layer. The checkpoint is quantized "
            "in a way that its config does not say, or does not fit its config."
        )
    if unused:
        logger.warning("%s has no place for %d tensors of %s, such as %s.", loaded_as, len(unused), name, unused[0])
    return model
