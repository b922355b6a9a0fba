"""Finding out how a model that cannot share prompts may decode: with its own cache, and with left padding."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from .architecture import takes_left_padding, unwrapped
from .decoders import ModelCacheDecoder
from .head import OutputHead
from .trial import logits_agree, trial_tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheUse:
    cached: bool
    left_padded: bool


def find_cache_use(model: Any, head: OutputHead) -> CacheUse:
    """The fastest way that gives the model's own logits. RoBERTa's positions, for one, do not start at 0."""
    if takes_left_padding(model) and _decodes_right(model, head, prompt_lengths=(4, 1)):
        return CacheUse(cached=True, left_padded=True)
    if _decodes_right(model, head, prompt_lengths=(3, 3)):
        return CacheUse(cached=True, left_padded=False)
    logger.warning(
        "%s's cache cannot be copied among completions, so rollout rereads each sequence for every token.",
        type(unwrapped(model)).__name__,
    )
    return CacheUse(cached=False, left_padded=False)


def _decodes_right(model: Any, head: OutputHead, prompt_lengths: tuple[int, int]) -> bool:
    tokens = list(trial_tokens(head, 10))
    # A model may sample its padding token. RoBERTa gives that no position, unless it is in the KV cache.
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < head.out_features:
        tokens[1] = padding
    prompts = tokens[: prompt_lengths[0]], tokens[4 : 4 + prompt_lengths[1]]
    following = tokens[8:]
    plain = [
        model(input_ids=torch.tensor([[*prompt, token]], device=model.device), use_cache=False).logits[0, -1]
        for prompt, token in zip(reversed(prompts), following, strict=True)
    ]
    try:
        decoder = ModelCacheDecoder(model, head, prompts, 2, cached=True)
        decoder.start()
        decoder.keep(torch.tensor([3, 0], device=model.device))
        decoded = decoder.step(torch.tensor(following, device=model.device))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # whatever a model's own cache class makes of being reordered
        return False
    return logits_agree(model, decoded, torch.stack(plain))
