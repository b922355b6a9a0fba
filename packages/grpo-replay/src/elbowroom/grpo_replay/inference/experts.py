"""A forward for streamed experts that reads only those that the rows have chosen.

transformers' default multiplies by the whole stack, and peft adds its adapter to the whole stack.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from ..model.architecture import stacked_experts
from ..model.private_api import apply_expert_gate, expert_lora_factors, normalize_experts

Products = Mapping[str, Sequence[Callable[[Tensor], Tensor]]]  # For a stack's name, this has each expert's product.


def stack_names(experts: Any) -> tuple[str, ...]:
    """Return the names of a module's two stacks of weights, or () if they are quantized."""
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    return names if all(getattr(experts, name).itemsize > 1 for name in names) else ()


@dataclass(frozen=True)
class ExpertsForward:
    """The forward of `experts`, without gradients.

    Attributes:
        adapters: For a stack's name, the LoRA factors of each adapter: [experts, inputs, rank] and [experts, rank,
            outputs], with the scaling.
        products: These take the place of some stacks.
    """

    experts: Any
    adapters: Mapping[str, Sequence[tuple[Tensor, Tensor, float]]]
    products: Products = field(default_factory=dict)

    def using(self, products: Products) -> "ExpertsForward":
        return replace(self, products=products)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, (first, second) = self.experts, stack_names(self.experts)
        chosen, order = top_k_index.flatten().sort(stable=True)
        counts = chosen.bincount().tolist()  # The host waits here, as it must know what to load.
        rows = self._project(first, hidden_states[order // top_k_index.shape[1]], counts)
        rows = apply_expert_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
        rows = normalize_experts(experts, self._project(second, rows, counts), chosen)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, counts: list[int]) -> Tensor:
        """Apply a stack to rows that are sorted by expert. Each expert takes its `counts` of them."""
        experts, stack, outputs = self.experts, getattr(self.experts, name), []
        biases = getattr(experts, f"{name}_bias") if experts.has_bias else None
        for index, part in enumerate(rows.to(stack.dtype).split(counts)):
            if not len(part):
                continue
            if index >= len(stack):  # These tokens are routed to no expert.
                outputs.append(part.new_zeros(len(part), stack.shape[2 if experts.is_transposed else 1]))
                continue
            if name in self.products:
                output = self.products[name][index](part)
            else:
                output = part @ (stack[index] if experts.is_transposed else stack[index].t())
            for down, up, scaling in self.adapters.get(name, ()):
                output.add_(part.to(down.dtype) @ down[index] @ up[index], alpha=scaling)
            outputs.append(output if biases is None else output.add_(biases[index]))
        return torch.cat(outputs)


def streamed_experts_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, ExpertsForward]]:
    """Yield each module of streamed experts, or peft's outermost wrapper around it, with its forward."""
    wrappers = [layer for layer in model.modules() if isinstance(layer, ParamWrapper)]
    for experts in stacked_experts(model):
        names, around = stack_names(experts), [layer for layer in wrappers if layer.get_base_layer() is experts]
        is_plain = all(w.parameter_name in names and not (w.disable_adapters or w.merged) for w in around)
        is_streamed = any(not getattr(getattr(experts, name), "is_resident", True) for name in names)
        if is_streamed and is_plain and "forward" not in vars(outermost := [*around, experts][0]):
            adapters = {
                layer.parameter_name: [
                    expert_lora_factors(layer, name) for name in layer.active_adapters if name in layer.lora_A
                ]
                for layer in around
            }
            yield outermost, ExpertsForward(experts, adapters)
