"""Laying groups out for one forward pass: packed with each prompt once, or a padded row for each completion.

A completion's last token predicts nothing, so it is never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .block_attention import BlockAttention
from .blocks import TokenGroup, group_blocks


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


def packed_layout(
    groups: Sequence[TokenGroup], device: torch.device, two_way: Sequence[Sequence[range]] = ()
) -> Layout:
    """Lay the groups out in one row: each prompt, then its completions. It must run inside `shared_attention`.

    `two_way` is as for `group_blocks`.
    """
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
        "elbowroom_attention": BlockAttention(group_blocks(groups, two_way)),
    }
    return Layout(inputs, torch.tensor(sources, device=device))


def padded(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stack rows into a tensor of [rows, longest], with zeros on the right."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype, device=device)
