"""Count the examples or tokens that a micro-batch's loss is a mean over. That count is the micro-batch's weight."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

_IGNORE_INDEX = -100

WeightFunction = Callable[[Any], Any]


def weight_function(weight: str | WeightFunction, model: nn.Module) -> WeightFunction | None:
    """Turn `MicroBatcher`'s `weight` option into a function of a micro-batch, or None if rows are to be counted."""
    if callable(weight):
        return weight
    if weight not in ("examples", "tokens"):
        raise ValueError(f'`weight` must be "examples", "tokens" or a function of a micro-batch, not {weight!r}.')
    return None if weight == "examples" else partial(_count_tokens, shift=int(_shifts_labels(model)))


def _count_tokens(batch: Any, shift: int) -> Any:
    """Count the tokens of `batch` that its loss covers, leaving out the first `shift` labels of every row."""
    if isinstance(batch, list):
        return sum(_count_tokens(example, shift) for example in batch)
    if isinstance(batch, Mapping) and batch.get("shift_labels") is not None:
        return _count_labels(batch["shift_labels"], 0)
    if not isinstance(batch, Mapping) or batch.get("labels") is None:
        raise ValueError('`weight="tokens"` needs "labels" in the batch. Without them, pass a function as `weight`.')
    return _count_labels(batch["labels"], shift)


def _count_labels(labels: Any, shift: int) -> Any:
    if isinstance(labels, list) and labels and not isinstance(labels[0], int):
        return sum(_count_labels(row, shift) for row in labels)
    return (torch.as_tensor(labels)[..., shift:] != _IGNORE_INDEX).sum()


def _shifts_labels(model: nn.Module) -> bool:
    """Return whether `model` is a causal language model, which never predicts the first label of a row."""
    module: Any
    for module in model.modules():
        adapter = module.active_peft_config if hasattr(type(module), "active_peft_config") else None
        if adapter and adapter.is_prompt_learning and adapter.peft_type != "PREFIX_TUNING":
            return False  # Virtual tokens come first, so the first label is predicted too.
        if hasattr(type(module), "can_generate"):  # This is the outermost transformers model.
            return bool(module.can_generate() and not module.config.is_encoder_decoder)
    return False
