"""Deciding whether a model's prompts can be shared among completions, and saying so once if not."""

import logging
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..architecture import attention_window, has_only_attention_layers, unwrapped
from .attention import CannotShare, own_attention
from .head import OutputHead
from .packing import Layout, TokenGroup, packed_layout, padded_layout
from .probes import logits_agree, probe_tokens

logger = logging.getLogger(__name__)


class PromptSharing:
    """Build it in eval mode, under the run's autocast."""

    def __init__(self, model: Any, head: OutputHead, wanted: bool, is_quiet: bool = False) -> None:
        self._name = type(unwrapped(model)).__name__
        self._window = attention_window(model)
        self._said = is_quiet or not wanted
        self._obstacle = (_known_obstacle(model) or self._try(model, head)) if wanted else "it is switched off"

    def obstacle(self, longest_sequence: int) -> str | None:
        if self._obstacle is None and self._window is not None and longest_sequence > self._window:
            return f"sequences are longer than its sliding window of {self._window} tokens"
        return self._obstacle

    def allows(self, longest_sequence: int) -> bool:
        obstacle = self.obstacle(longest_sequence)
        if obstacle is not None and not self._said:
            self._said = True
            logger.warning(
                "%s cannot share a prompt among its completions: %s. Training falls back to computing the "
                "prompt for each completion, which gives the same result more slowly.",
                self._name,
                obstacle,
            )
        return obstacle is None

    @torch.no_grad()
    def _try(self, model: Any, head: OutputHead) -> str | None:
        """Score a few tokens packed and padded, and return the obstacle that this shows, if any."""
        tokens = probe_tokens(head, 14)
        prompts = tokens[:3], tokens[3:5]
        groups: list[TokenGroup] = [(prompts[0], [tokens[5:7], tokens[7:10]]), (prompts[1], [tokens[10:14]])]

        def logits_of(layout: Layout) -> Tensor:
            hidden, _ = head.run(model, lambda hidden: hidden[:1, :1], **layout.inputs, use_cache=False)
            if hidden.ndim != 3:
                raise InputError(f"{self._name} does not give its output head one hidden state for each token.")
            logits: Tensor = head(hidden.flatten(0, 1)[layout.sources.to(hidden.device)])
            return logits.float()

        plain = logits_of(padded_layout(groups, model.device))
        layout = packed_layout(groups, model.device)
        attention, calls = layout.inputs["elbowroom_attention"], []

        def counted(*arguments: Any) -> Any:
            calls.append(True)
            return attention(*arguments)

        layout.inputs["elbowroom_attention"] = counted
        try:
            with own_attention(model):
                packed = logits_of(layout)
        except CannotShare as error:
            return str(error)
        except Exception as error:  # whatever a model's own code makes of an attention that it does not know
            return f"it fails with our attention ({type(error).__name__}: {error})"

        if len(calls) < getattr(model.config.get_text_config(), "num_hidden_layers", 1):
            return "not all of its layers use transformers' attention interface"
        if not logits_agree(model, packed, plain):
            return "its outputs change when they are packed together"
        return None


def _known_obstacle(model: Any) -> str | None:
    if not has_only_attention_layers(model):
        return "it has state-space, recurrent or other layers that are not plain attention"
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the batch"
    return None
