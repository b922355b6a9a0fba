"""Choosing how a model decodes: with our shared-prompt KV cache, or with its own cache and perhaps left padding."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from ..model.architecture import takes_left_padding, unwrapped
from ..model.forward.packing import TokenIds
from ..model.forward.probes import logits_agree, probe_tokens
from ..model.policy import Policy
from .decoders import Decoder, ModelCacheDecoder, SharedPromptDecoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _CacheUse:
    """Whether a model's own KV cache can be used, and whether its prompts can be padded on the left."""

    cached: bool
    left_padded: bool


class ModelRunner:
    """Makes decoders for a policy. It probes each fast way to decode once, against the model's plain forward."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @contextmanager
    def decoding(
        self, prompts: Sequence[TokenIds], count: int, longest_sequence: int
    ) -> Iterator[Iterator[tuple[list[int], Decoder]]]:
        """Yield decoders that cover the prompts between them, each with the indices of its prompts."""
        policy, hardware = self._policy, self._policy.hardware
        shared = policy.sharing.allows(longest_sequence) and self._can_share_prompts
        together = shared or self._cache_use.left_padded
        batches: dict[int, list[int]] = {}
        for index, prompt in enumerate(prompts):
            batches.setdefault(0 if together else len(prompt), []).append(index)
        decoder_class = SharedPromptDecoder if shared else partial(ModelCacheDecoder, cached=self._cache_use.cached)
        decoder = partial(decoder_class, policy.model, policy.head)
        # Inference mode saves a tenth of a CPU token's time. Autocast may not cache weights in it, and models
        # with attention of their own may keep tensors from it for training.
        is_plain = shared and not (hardware.mixed_dtype or hardware.ranks.is_sharded)
        with (
            policy.running(False, shared),
            torch.inference_mode() if is_plain else torch.no_grad(),
            hardware.autocast(),
        ):
            yield ((batch, decoder([prompts[index] for index in batch], count)) for batch in batches.values())

    @cached_property
    def _can_share_prompts(self) -> bool:
        return _decodes_right(self._policy, SharedPromptDecoder, prompt_lengths=(3, 2))

    @cached_property
    def _cache_use(self) -> _CacheUse:
        """Probe for the fastest way that gives the model's own logits. RoBERTa's positions do not start at 0."""
        model, decoder_class = self._policy.model, partial(ModelCacheDecoder, cached=True)
        if takes_left_padding(model) and _decodes_right(self._policy, decoder_class, prompt_lengths=(4, 1)):
            return _CacheUse(cached=True, left_padded=True)
        if _decodes_right(self._policy, decoder_class, prompt_lengths=(3, 3)):
            return _CacheUse(cached=True, left_padded=False)
        logger.warning(
            "%s's KV cache cannot be copied among completions, so rollout rereads each sequence for every token.",
            type(unwrapped(model)).__name__,
        )
        return _CacheUse(cached=False, left_padded=False)


@torch.no_grad()
def _decodes_right(policy: Policy, decoder_class: Callable[..., Decoder], prompt_lengths: tuple[int, int]) -> bool:
    """Probe a decoder: tell whether a step after reordering its rows gives the logits of a plain forward pass."""
    model, head = policy.model, policy.head
    tokens = list(probe_tokens(head, 10))
    # A model may sample its padding token. RoBERTa gives that no position, unless it is in the KV cache.
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < head.out_features:
        tokens[1] = padding
    prompts = tokens[: prompt_lengths[0]], tokens[4 : 4 + prompt_lengths[1]]
    following = tokens[8:]
    rows = [[*prompt, token] for prompt, token in zip(reversed(prompts), following, strict=True)]
    with policy.hardware.autocast():
        with policy.running(training=False):
            plain = [model(input_ids=torch.tensor([row], device=model.device), use_cache=False).logits for row in rows]
        with policy.running(training=False, shared=decoder_class is SharedPromptDecoder):
            try:
                decoder = decoder_class(model, head, prompts, 2)
                decoder.start()
                decoder.keep(torch.tensor([3, 0], device=model.device))
                decoded = decoder.step(torch.tensor(following, device=model.device))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A model's own cache class may raise anything when it is reordered.
                return False
        return logits_agree(model, decoded, torch.stack([logits[0, -1] for logits in plain]))
