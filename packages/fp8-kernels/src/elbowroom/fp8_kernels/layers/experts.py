"""transformers' stacked experts, with FP8 weights."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..ops import product
from ..private_api import activate_experts, normalize_experts
from .storage import FP8Module

LowRank = tuple[Tensor, Tensor]  # The LoRA factors: [experts, inputs, rank] and [experts, rank, outputs].


def expert_weight_names(module: nn.Module) -> tuple[str, ...]:
    """None unless the module follows transformers' experts interface, whose decorator sets these flags."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    stacks = {name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3}
    return names if stacks.issuperset(names) else ()


class FP8Experts(FP8Module):
    """One product for each expert that has tokens. The gate and the activation are the module's own."""

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        fp8_updates: Mapping[str, Sequence[LowRank]] | None = None,
    ) -> Tensor:
        (tokens, top_k), updates = top_k_index.shape, fp8_updates or {}
        experts, order = top_k_index.flatten().sort(stable=True)
        first, second = expert_weight_names(self)
        counts = experts.bincount(minlength=len(getattr(self, second))).tolist()

        rows = self._project(first, hidden_states[order // top_k], counts, updates.get(first, ()))
        rows = self._project(second, activate_experts(self, rows), counts, updates.get(second, ()))
        rows = normalize_experts(self, rows, experts)

        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, counts: list[int], updates: Sequence[LowRank]) -> Tensor:
        """`rows` are sorted by expert, and `counts` says how many each has."""
        stack: Tensor = getattr(self, name)
        weight = self.quantized(name) if name in self.block_sizes else None  # the other may be merged and wide
        biases = getattr(self, f"{name}_bias").unbind() if self.has_bias else [None] * len(stack)
        transpose = not self.is_transposed
        # Unbound once, as each indexing would make a gradient of the whole stack's size.
        factors = [(down.unbind(), up.unbind()) for down, up in updates]

        outputs = []
        for expert, own in enumerate(rows.split(counts)):
            if expert >= len(stack):  # a token that is routed to no expert
                outputs.append(own.new_zeros(len(own), stack.shape[1 if transpose else 2]))
            elif len(own) or expert == 0:  # the first even with no rows, so that there is something to join
                if weight is None:
                    out = nn.functional.linear(own, stack[expert] if transpose else stack[expert].T, biases[expert])
                else:
                    operands = weight.codes[expert], weight.grid[expert], biases[expert], weight.block
                    out = product(own, *operands, transpose=transpose)
                for down, up in factors:
                    out = (out + own.to(down[expert].dtype) @ down[expert] @ up[expert]).to(out.dtype)
                outputs.append(out)
        return torch.cat(outputs)
