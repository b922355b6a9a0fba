"""Deciding whether a model's prompts can be shared among completions, and warning once if not."""

import logging
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..architecture import attention_window, has_only_attention_layers, unwrapped
from ..overrides import overridden
from .attention import CannotShare, module_configs, shared_attention
from .blocks import TokenGroup
from .head import OutputHead
from .packing import Layout, packed_layout, padded_layout
from .probes import logits_agree, probe_tokens

logger = logging.getLogger(__name__)

_PROBE_WINDOW = 2


class PromptSharing:
    """Knows whether a model can compute a prompt once for all completions. Build it in eval mode, under autocast.

    Attributes:
        longest: The longest sequence that our attention computes as the model does, or None for no limit.
    """

    def __init__(self, model: Any, head: OutputHead, wanted: bool, is_quiet: bool = False) -> None:
        self._name = type(unwrapped(model)).__name__
        self.longest = attention_window(model)
        self._has_warned = is_quiet or not wanted
        self._obstacle = (_known_obstacle(model) or self._probe(model, head)) if wanted else "it is switched off"
        if self._obstacle is None and self.longest is not None and self._follows_windows(model, head):
            self.longest = attention_window(model, sliding=False)

    def obstacle(self, longest_sequence: int) -> str | None:
        """Return why sequences of this length cannot share prompts, or None if they can."""
        if self._obstacle is None and self.longest is not None and longest_sequence > self.longest:
            return f"past {self.longest} tokens, its attention has a mask of its own"
        return self._obstacle

    def allows(self, longest_sequence: int) -> bool:
        """Tell whether sequences of this length can share prompts. Warn the first time that they cannot."""
        obstacle = self.obstacle(longest_sequence)
        if obstacle is not None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s cannot share a prompt among its completions: %s. Training falls back to computing the "
                "prompt for each completion, which gives the same result more slowly.",
                self._name,
                obstacle,
            )
        return obstacle is None

    def _follows_windows(self, model: Any, head: OutputHead) -> bool:
        """Tell whether the layers name the windows that their masks have. They are made short, so that a probe sees."""
        owners = [*model.modules(), *module_configs(model)]
        windowed = [owner for owner in owners if vars(owner).get("sliding_window")]
        with overridden("sliding_window", [(owner, _PROBE_WINDOW) for owner in windowed]):
            return bool(windowed) and self._probe(model, head) is None

    @torch.no_grad()
    def _probe(self, model: Any, head: OutputHead) -> str | None:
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
            with shared_attention(model):
                packed = logits_of(layout)
        except CannotShare as error:
            return str(error)
        except Exception as error:  # A model's code may raise anything with an attention that it does not know.
            return f"it fails with our attention ({type(error).__name__}: {error})"

        if len(calls) < getattr(model.config.get_text_config(), "num_hidden_layers", 1):
            return "not all of its layers use transformers' attention interface"
        if not logits_agree(model, packed, plain):
            return "its outputs change when they are packed together"
        return None


def _known_obstacle(model: Any) -> str | None:
    """Return any obstacle that the config shows without a probe."""
    if not has_only_attention_layers(model):
        return "it has state-space, recurrent or other layers that are not plain attention"
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the batch"
    return None
