"""Checking that a checkpoint's tensors and a model's are the same ones."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger("elbowroom.offload_weights")


def check_report(model: Any, report: Mapping[str, Any], folder: Path, has_new_head: bool) -> None:
    """Raise if transformers' loading `report` shows a weight that was made up, or a part of one that was dropped.

    With `has_new_head`, the checkpoint is of another class, and so a head may start afresh.
    """
    body = f"{model.base_model_prefix}." if has_new_head and model.base_model is not model else ""
    if missing := sorted(name for name in report["missing_keys"] if name.startswith(body)):
        raise ValueError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    unused = sorted(report["unexpected_keys"])
    layers = tuple(f"{name}." for name, module in model.named_modules() if any(True for _ in module.parameters(False)))
    if parts := [name for name in unused if name.startswith(layers) and name.startswith(body)]:
        raise ValueError(
            f"{folder} has {parts[0]}, which its layer would not apply. The checkpoint is quantized, or does not fit "
            "its config."
        )
    if unused:
        logger.warning(
            "%s does not use %d tensors of %s, such as %s.", type(model).__name__, len(unused), folder, unused[0]
        )
