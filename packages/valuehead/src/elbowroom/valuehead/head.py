"""The value head."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

HEAD_OPTIONS = ("summary_dropout_prob", "v_head_initializer_range", "v_head_init_strategy")
_DEFAULT_DROPOUT = 0.1


class ValueHead(nn.Module):
    """Dropout, then one number for each hidden state, in float32. A keyword wins over the config."""

    def __init__(
        self,
        config: Any,
        *,
        summary_dropout_prob: float | EllipsisType | None = ...,
        v_head_initializer_range: float = 0.2,
        v_head_init_strategy: str | None = None,
    ) -> None:
        super().__init__()
        if v_head_init_strategy not in (None, "normal"):
            raise ValueError(f'`v_head_init_strategy` must be None or "normal", not {v_head_init_strategy!r}.')
        if summary_dropout_prob is ...:  # None means no dropout
            summary_dropout_prob = getattr(config, "summary_dropout_prob", _DEFAULT_DROPOUT)
        self.dropout = nn.Dropout(summary_dropout_prob) if summary_dropout_prob else nn.Identity()
        self.summary = nn.Linear(_width(config), 1, dtype=torch.float32)
        if v_head_init_strategy == "normal":
            nn.init.normal_(self.summary.weight, std=v_head_initializer_range)
            nn.init.zeros_(self.summary.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        values: Tensor = self.summary(self.dropout(hidden_states).to(self.summary.weight))
        return values


def _width(config: Any) -> int:
    """Of the decoder's last hidden state."""
    own = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    for name in ("word_embed_proj_dim", "hidden_size"):  # OPT projects that state
        if isinstance(width := getattr(own, name, None), int):
            return width
    raise ValueError(f"{type(config).__name__} has no `hidden_size`, so the value head's width is not known.")
