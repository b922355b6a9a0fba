"""Checking at the start that a model can be trained as a causal language model, on text alone."""

from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..architecture import adapter_names, unwrapped

_TOKENS = 6
_LEAK = {False: 1e-4, True: 0.05}  # of the logits' change, by whether the arithmetic is narrower than float32


@torch.no_grad()
def check_is_causal(model: Any) -> None:
    """Call it in eval mode. Training scores all tokens in one pass, so none may depend on a later one."""
    name, vocabulary = type(unwrapped(model)).__name__, len(model.get_input_embeddings().weight)
    ids = (7 + 13 * torch.arange(2 * _TOKENS, device=model.device).view(2, _TOKENS)) % vocabulary
    ids[1, : _TOKENS // 2] = ids[0, : _TOKENS // 2]
    try:
        logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # whatever a model's own code makes of having no image or audio
        if "memory" in str(error).lower():
            raise
        adapted = " with this adapter" if adapter_names(model) else ""
        raise InputError(f"{name} fails{adapted} on text alone ({type(error).__name__}: {error}).") from error
    if logits.shape[:-1] != ids.shape:
        raise InputError(f"{name} does not give one row of logits for each token.")
    change = (logits[0] - logits[1]).float().nan_to_num(0, 0, 0).norm(dim=1)
    narrow = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type) or model.device.type == "cuda"
    if change[: _TOKENS // 2].max() > _LEAK[narrow] * change[_TOKENS // 2 :].max() > 0:
        raise InputError(
            f"{name} is not causal: a token's logits depend on later tokens. An encoder needs `is_decoder=True` in "
            "`model_init_kwargs`."
        )
