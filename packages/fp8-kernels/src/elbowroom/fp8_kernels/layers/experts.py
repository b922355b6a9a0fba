"""Mixture-of-experts layers with FP8 weights, for transformers' stacked experts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..ops import product
from ..private_api import activate_experts, normalize_experts
from .storage import FP8Module

LowRank = tuple[Tensor, Tensor]  # The LoRA factors: [experts, inputs, rank] and [experts, rank, outputs].


def expert_weight_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the module's two weight stacks, or () unless it follows transformers' experts interface."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    stacks = {name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3}
    return names if stacks.issuperset(names) else ()


class FP8Experts(FP8Module):
    """A mixin that runs one FP8 product per expert that has tokens, with the module's gate and activation."""

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        fp8_updates: Mapping[str, Sequence[LowRank]] | None = None,
    ) -> Tensor:
        """Run [tokens, hidden] states through their [tokens, top_k] experts. `fp8_updates` holds LoRA by stack."""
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
        """Apply the stack `name` to `rows`, which are sorted by expert. Expert `i` gets `counts[i]` rows."""
        stack: Tensor = getattr(self, name)
        weight = self.quantized(name) if name in self.block_sizes else None  # Merging LoRA dequantizes a stack.
        biases = getattr(self, f"{name}_bias").unbind() if self.has_bias else [None] * len(stack)
        transpose = not self.is_transposed
        # Unbind once, because every indexing would allocate a gradient as large as the whole stack.
        factors = [(down.unbind(), up.unbind()) for down, up in updates]

        outputs = []
        for expert, x in enumerate(rows.split(counts)):
            if expert >= len(stack):  # These tokens are routed to no expert.
                outputs.append(x.new_zeros(len(x), stack.shape[1 if transpose else 2]))
            elif len(x) or expert == 0:  # Expert 0 always runs, so that `torch.cat` has an input.
                if weight is None:
                    out = nn.functional.linear(x, stack[expert] if transpose else stack[expert].T, biases[expert])
                else:
                    operands = weight.codes[expert], weight.grid[expert], biases[expert], weight.block
                    out = product(x, *operands, transpose=transpose)
                for down, up in factors:
                    out = (out + x.to(down[expert].dtype) @ down[expert] @ up[expert]).to(out.dtype)
                outputs.append(out)
        return torch.cat(outputs)
