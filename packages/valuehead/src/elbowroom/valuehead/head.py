"""The layer that turns hidden states into value estimates."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

HEAD_OPTIONS = ("summary_dropout_prob", "v_head_initializer_range", "v_head_init_strategy")
_DEFAULT_DROPOUT = 0.1


class ValueHead(nn.Module):
    """Dropout followed by a float32 linear layer that maps every hidden state to one value.

    Args:
        config: The backbone's transformers config, which gives the hidden size.
        summary_dropout_prob: The dropout probability. 0 or None means no dropout. The default is the config's
            `summary_dropout_prob`, or 0.1 if it has none.
        v_head_initializer_range: The standard deviation of the weight under the "normal" strategy.
        v_head_init_strategy: None keeps PyTorch's initialization. "normal" draws the weight from a normal distribution
            and sets the bias to zero.

    Raises:
        ValueError: If the strategy is unknown, or the config has no hidden size.
    """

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
        if summary_dropout_prob is ...:  # None cannot be the default, because it means no dropout.
            summary_dropout_prob = getattr(config, "summary_dropout_prob", _DEFAULT_DROPOUT)
        self.dropout = nn.Dropout(summary_dropout_prob) if summary_dropout_prob else nn.Identity()
        self.summary = nn.Linear(_hidden_size(config), 1, dtype=torch.float32)
        if v_head_init_strategy == "normal":
            nn.init.normal_(self.summary.weight, std=v_head_initializer_range)
            nn.init.zeros_(self.summary.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Estimate a value for every hidden state.

        Args:
            hidden_states: Shape (batch, tokens, hidden), in any floating dtype and on any device.

        Returns:
            The values, of shape (batch, tokens, 1), in the head's dtype and on its device.
        """
        values: Tensor = self.summary(self.dropout(hidden_states).to(self.summary.weight))
        return values


def _hidden_size(config: Any) -> int:
    """Return the size of the decoder's last hidden state."""
    text_config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    for name in ("word_embed_proj_dim", "hidden_size"):  # OPT projects its last hidden state to another size.
        if isinstance(width := getattr(text_config, name, None), int):
            return width
    raise ValueError(f"{type(config).__name__} has no `hidden_size`, so the value head's input size is unknown.")
