"""A model's output head: reaching what goes into it, and repeating what the model does to what comes out."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..architecture import unwrapped

Selector = Callable[[Tensor], Tensor]

_TINY, _HUGE = 2.0**-20, 2.0**60  # A soft cap is linear at the first value, and flat at the second.


class OutputHead(nn.Module):
    """Maps hidden states to the model's own logits.

    The head is called as a module, so it may be tied, adapted or quantized. After it, models cut the
    vocabulary, scale (Cohere, Granite) or soft-cap (Gemma 2), each under its own config names. That step is
    measured, not looked up: known values go in as the head's output, and the model's logits are read.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.projection = unwrapped(model).get_output_embeddings()
        tiny, huge = (_logits_for(model, self.projection, [value]) for value in (_TINY, _HUGE))
        self.out_features = len(tiny)
        self.scale = float(tiny[0]) / _TINY
        self.soft_cap = float(huge[0]) if abs(huge[0]) < abs(self.scale) * _HUGE / 2 else None

        values = [-300.0, -20.0, -1.0, 0.5, 7.0, 45.0, 500.0]
        theirs = _logits_for(model, self.projection, values)
        if not torch.allclose(self.finish(_tiled(values, theirs)), theirs, rtol=1e-5, atol=0):
            raise InputError(
                f"{type(unwrapped(model)).__name__} changes its logits after the output head in a way other "
                "than a scale or a soft cap, so its log-probabilities cannot be computed in chunks."
            )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.finish(self.projection(hidden))

    def finish(self, logits: Tensor) -> Tensor:
        """Cut, scale or soft-cap the projection's output as the model does."""
        if logits.shape[-1] != self.out_features:
            logits = logits[..., : self.out_features]
        if self.soft_cap is not None:
            return torch.tanh(logits.float() * (self.scale / self.soft_cap)) * self.soft_cap
        return logits if self.scale == 1 else logits.float() * self.scale

    def run(self, model: Any, select: Selector, **inputs: Any) -> tuple[Tensor, Any]:
        """Run the model, and return the hidden states at its head, [rows, tokens, width], and its output.

        Only `select(hidden)` goes on through the head, so the output has those logits alone.
        """
        seen = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            seen.append(args[0])
            return (select(args[0]), *args[1:])

        with self.projection.register_forward_pre_hook(intercept):
            output = model(**inputs, return_dict=True)
        return seen.pop(), output


def _tiled(values: list[float], like: Tensor) -> Tensor:
    """Return a float32 tensor of the shape of `like`, with `values` repeated along its last dimension."""
    width = like.shape[-1]
    row = torch.tensor(values, dtype=torch.float32, device=like.device).repeat(math.ceil(width / len(values)))
    return row[:width].expand(like.shape).clone()


@torch.no_grad()
def _logits_for(model: Any, projection: nn.Module, values: list[float]) -> Tensor:
    """Return the model's logits, [vocabulary], when its head's output is replaced by `values`, repeated."""
    calls = []

    def substitute(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        calls.append(True)
        return _tiled(values, output)

    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with projection.register_forward_hook(substitute):
        logits: Tensor = model(input_ids=token, use_cache=False, return_dict=True).logits
    if len(calls) != 1:
        raise InputError(f"{type(unwrapped(model)).__name__} does not call its output head once, as a module.")
    return logits[0, 0].float()
