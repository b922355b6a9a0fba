"""Trying a shortcut on a few tokens, against the model's plain forward. Configs do not tell all that a layer does."""

from typing import Any

import torch
from torch import Tensor

from .head import OutputHead

# Error in the logits, relative to their spread, that rounding explains. A broken layout gives about 1.
_TOLERANCE = {False: 0.003, True: 0.15}  # by whether the arithmetic is narrower than float32


def probe_tokens(head: OutputHead, count: int) -> list[int]:
    return [(7 + 13 * index) % head.out_features for index in range(count)]


def logits_agree(model: Any, ours: Tensor, plain: Tensor) -> bool:
    """Both are [tokens, vocabulary]."""
    narrow = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type)
    narrow = narrow or (model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    plain = plain.float()
    spread = (plain - plain.mean(1, keepdim=True)).norm()
    return bool((ours.log_softmax(1, torch.float32) - plain.log_softmax(1)).norm() <= _TOLERANCE[narrow] * spread)
