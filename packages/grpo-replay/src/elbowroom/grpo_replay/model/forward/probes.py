"""Probes: running a model on a few tokens to check how it behaves, as configs do not tell all that a layer does."""

from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...oom_retry import is_any_oom
from ..architecture import adapter_names, unwrapped
from .head import OutputHead

# Both limits are keyed by whether the arithmetic has less precision than float32.
# Rounding explains this error in the logits, relative to their spread. A broken layout gives about 1.
_TOLERANCE = {False: 0.003, True: 0.15}
# Rounding explains this change in earlier logits, relative to the change in later ones.
_LEAK = {False: 1e-4, True: 0.05}
_TOKENS = 6


def probe_tokens(head: OutputHead, count: int) -> list[int]:
    """Return `count` fixed, varied token ids within the vocabulary."""
    return [(7 + 13 * index) % head.out_features for index in range(count)]


def logits_agree(model: Any, ours: Tensor, plain: Tensor) -> bool:
    """Tell whether a shortcut's logits equal the plain forward's, up to rounding. Both are [tokens, vocabulary]."""
    is_tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_rounded = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type) or is_tf32
    plain = plain.float()
    spread = (plain - plain.mean(1, keepdim=True)).norm()
    error = (ours.log_softmax(1, torch.float32) - plain.log_softmax(1)).norm()
    return bool(error <= _TOLERANCE[is_rounded] * spread)


@torch.no_grad()
def check_is_causal(model: Any) -> None:
    """Raise an `InputError` unless the model runs on text alone and is causal. Call it in eval mode.

    Training scores all tokens in one forward pass, so none may depend on a later one.
    """
    name, vocabulary = type(unwrapped(model)).__name__, len(model.get_input_embeddings().weight)
    ids = (7 + 13 * torch.arange(2 * _TOKENS, device=model.device).view(2, _TOKENS)) % vocabulary
    ids[1, : _TOKENS // 2] = ids[0, : _TOKENS // 2]
    try:
        logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
    except Exception as error:  # A model's code may raise anything when it has no image or audio.
        if is_any_oom(error):
            raise
        adapted = " with this adapter" if adapter_names(model) else ""
        raise InputError(f"{name} fails{adapted} on text alone ({type(error).__name__}: {error}).") from error
    if logits.shape[:-1] != ids.shape:
        raise InputError(f"{name} does not give one row of logits for each token.")
    change = (logits[0] - logits[1]).float().nan_to_num(0, 0, 0).norm(dim=1)
    is_rounded = model.dtype.itemsize < 4 or model.device.type == "cuda" or torch.is_autocast_enabled(model.device.type)
    if change[: _TOKENS // 2].max() > _LEAK[is_rounded] * change[_TOKENS // 2 :].max() > 0:
        raise InputError(
            f"{name} is not causal: a token's logits depend on later tokens. An encoder needs `is_decoder=True` in "
            "`model_init_kwargs`."
        )
