"""What a piece's loss is the mean of."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

_IGNORED = -100

Weigh = Callable[[Any], Any]


def weigher(weight: str | Weigh, model: nn.Module) -> Weigh | None:
    """None counts examples."""
    if callable(weight):
        return weight
    if weight not in ("examples", "tokens"):
        raise ValueError(f'`weight` must be "examples", "tokens" or a function of a piece, not {weight!r}.')
    if weight == "examples":
        return None
    skipped = int(_predicts_next_token(model))

    def count_tokens(piece: Any) -> Any:
        if isinstance(piece, list):
            return sum(map(count_tokens, piece))
        if isinstance(piece, Mapping) and piece.get("shift_labels") is not None:
            return _count(piece["shift_labels"], 0)
        if not isinstance(piece, Mapping) or piece.get("labels") is None:
            raise ValueError('`weight="tokens"` counts the batch\'s "labels". Without those, give a function.')
        return _count(piece["labels"], skipped)

    return count_tokens


def _count(labels: Any, skipped: int) -> Any:
    if isinstance(labels, list) and labels and not isinstance(labels[0], int):
        return sum(_count(row, skipped) for row in labels)
    return (torch.as_tensor(labels)[..., skipped:] != _IGNORED).sum()


def _predicts_next_token(model: nn.Module) -> bool:
    """Then a row's first label is never predicted."""
    for module in model.modules():
        adapter: Any = module.active_peft_config if hasattr(type(module), "active_peft_config") else None
        if adapter and adapter.is_prompt_learning and adapter.peft_type != "PREFIX_TUNING":
            return False  # its virtual tokens come first
        if hasattr(type(module), "can_generate"):  # the outermost of transformers' models
            own: Any = module
            return bool(own.can_generate() and not own.config.is_encoder_decoder)
    return False
