"""Laying groups out for one forward pass: packed with each prompt once, or a padded row for each completion.

A completion's last token predicts nothing, so it is never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .attention import Scoring, causal_attention

TokenIds = Sequence[int]
TokenGroup = tuple[TokenIds, Sequence[TokenIds]]  # This is a prompt and its completions.


@dataclass(frozen=True)
class Layout:
    """A micro-batch as the model's inputs.

    Attributes:
        inputs: The keywords for the model's forward.
        sources: For each completion token in turn, the flat index of the position that predicts it.
        is_token: A mask of [rows, longest] that is false for padding, or None for a packed row.
    """

    inputs: dict[str, Any]
    sources: Tensor
    is_token: Tensor | None = None


def padded_layout(groups: Sequence[TokenGroup], device: torch.device) -> Layout:
    """Lay the groups out with one right-padded row for each completion, which repeats its prompt."""
    # Padding goes on the right, where no causal layer of any kind can see it. So the model gets no mask, which
    # would cost it [rows, tokens, tokens] in each layer.
    pairs = [(prompt, completion) for prompt, completions in groups for completion in completions]
    rows = [[*prompt, *completion[:-1]] for prompt, completion in pairs]
    width = max(map(len, rows))
    sources = [
        row * width + len(prompt) - 1 + offset
        for row, (prompt, completion) in enumerate(pairs)
        for offset in range(len(completion))
    ]
    is_token = torch.arange(width, device=device) < torch.tensor([[len(row)] for row in rows], device=device)
    return Layout({"input_ids": padded(rows, torch.long, device)}, torch.tensor(sources, device=device), is_token)


def packed_layout(groups: Sequence[TokenGroup], device: torch.device) -> Layout:
    """Lay the groups out in one row: each prompt, then its completions. It must run inside `shared_attention`."""
    tokens: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    for prompt, completions in groups:
        tokens += prompt
        positions += range(len(prompt))
        prompt_end = len(tokens) - 1
        for completion in completions:
            sources += [prompt_end, *range(len(tokens), len(tokens) + len(completion) - 1)]
            tokens += completion[:-1]
            positions += range(len(prompt), len(prompt) + len(completion) - 1)
    inputs = {
        "input_ids": torch.tensor([tokens], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "elbowroom_attention": _PackedAttention(groups, device),
    }
    return Layout(inputs, torch.tensor(sources, device=device))


def padded(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stack rows into a tensor of [rows, longest], with zeros on the right."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype, device=device)


class _PaddedCompletions:
    """One group's completions. For attention alone, they leave the packed row for a padded row each."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        lengths = [length for length in lengths if length]
        self.shape = (len(lengths), max(lengths, default=0))
        self.tokens = sum(lengths)
        self.slots = None  # This is each packed token's place among the padded ones, if any row is short.
        if self.tokens != self.shape[0] * self.shape[1]:
            slots = [row * self.shape[1] + at for row, length in enumerate(lengths) for at in range(length)]
            self.slots = torch.tensor(slots, device=device)

    def attend(
        self, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, prompt_key: Tensor, prompt_value: Tensor
    ) -> Tensor:
        """Attend from the completions to their prompt and to themselves. All tensors are [tokens, heads, width]."""
        seen = (
            torch.cat([shared.expand(self.shape[0], -1, -1, -1), self._pad(branch)], 1)
            for shared, branch in ((prompt_key, key), (prompt_value, value))
        )
        return self._pack(_attend([self._pad(query), *seen], scoring))

    def _pad(self, packed: Tensor) -> Tensor:
        """Unpack [tokens, heads, width] into [rows, longest, heads, width]."""
        if self.slots is not None:
            blank = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[1:])
            packed = blank.index_put((self.slots.to(packed.device),), packed)
        return torch.unflatten(packed, 0, self.shape)

    def _pack(self, rows: Tensor) -> Tensor:
        flat = rows.flatten(0, 1)
        return flat if self.slots is None else flat.index_select(0, self.slots.to(flat.device))


class _PackedAttention:
    """The `Attention` of a packed row. A completion attends to its prompt and itself, and costs no more than that."""

    def __init__(self, groups: Sequence[TokenGroup], device: torch.device) -> None:
        self._branches = [_PaddedCompletions([len(c) - 1 for c in completions], device) for _, completions in groups]
        self._sizes = [
            size
            for (prompt, _), branches in zip(groups, self._branches, strict=True)
            for size in (len(prompt), branches.tokens)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # The parts are [tokens, heads, width], for each prompt and each group's completions in turn.
        split = (tensor.squeeze(0).transpose(0, 1).split(self._sizes) for tensor in (query, key, value))
        parts = list(zip(*split, strict=True))
        outputs = []
        for branches, prompt, in_completions in zip(self._branches, parts[::2], parts[1::2], strict=True):
            outputs.append(_attend([tensor[None] for tensor in prompt], scoring).squeeze(0))
            if branches.tokens:
                attend = partial(branches.attend, scoring)
                if torch.is_grad_enabled():
                    # Backward would keep the padding, and the prompt's keys and values once for each
                    # completion. It makes them again instead.
                    attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
                outputs.append(attend(*in_completions, *prompt[1:]))
        return torch.cat(outputs)[None]


def _attend(by_token: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """Call `causal_attention` on a query, key and value of [rows, tokens, heads, width]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in by_token)
    return causal_attention(query, key, value, scoring)
