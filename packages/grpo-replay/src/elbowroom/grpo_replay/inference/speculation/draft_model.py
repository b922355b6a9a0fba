"""The draft model: the policy, with a resident low-bit copy in the place of each streamed matrix.

It shares all else with the policy: resident layers, the live adapter and the KV cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...model.architecture import stacked_experts
from ...model.forward.linear import LoraForward
from ...model.overrides import overridden
from ...model.policy import Policy
from ...model.towers import tower_weights
from ..experts import ExpertsForward, stack_names
from .low_bit import LowBitMatrix, has_int4_kernel, low_bit_bytes


@dataclass(frozen=True)
class Matrices:
    """A layer's weight that can be copied. A stack of experts has `count` matrices, and a linear layer has one."""

    layer: Any
    name: str
    count: int
    is_transposed: bool

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.layer, self.name)
        return weight

    def size(self, bits: int) -> int:
        outputs, inputs = self.weight.shape[-2:][:: -1 if self.is_transposed else 1]
        return self.count * low_bit_bytes(outputs, inputs, bits)

    def values(self) -> Iterator[Tensor]:
        """Yield each matrix as a plain tensor of [outputs, inputs]."""
        for stored in self.weight.unbind() if self.weight.ndim == 3 else [self.weight]:
            # Unlike `clone`, multiplying by 1 loads through the window of streamed weights, which prefetches the next.
            matrix = self.layer.dequantize() if hasattr(self.layer, "dequantize") else stored * 1
            yield matrix.t() if self.is_transposed else matrix


def copyable_matrices(model: nn.Module) -> list[Matrices]:
    """Return the weights of a model's linear layers, whether in FP8 or not, and of its unquantized experts."""
    experts, found = set(stacked_experts(model)), []
    for layer in model.modules():
        if layer in experts and (names := stack_names(layer)):
            found += [Matrices(layer, name, len(getattr(layer, name)), bool(layer.is_transposed)) for name in names]
        elif type(layer) in (nn.Linear, Conv1D) or (isinstance(layer, nn.Linear | Conv1D) and hasattr(layer, "W_q")):
            found.append(Matrices(layer, "weight", 1, isinstance(layer, Conv1D)))
    return found


class DraftModel:
    """Holds the copy within `limit` bytes. What is spare gives 8 bits to the head, and then to the smallest matrices.

    Attributes:
        fits: Whether the limit holds a copy of all the streamed matrices.
    """

    def __init__(self, policy: Policy, limit: int) -> None:
        replaced = policy.head.projection if policy.head_copy is not None else None
        streamed = [found for found in copyable_matrices(policy.model) if _is_streamed(found.weight)]
        in_towers = set(map(id, tower_weights(policy.model)))
        streamed = [found for found in streamed if found.layer is not replaced and id(found.weight) not in in_towers]
        self._policy, self._bits = policy, dict.fromkeys(streamed, 4 if has_int4_kernel(policy.device) else 8)
        spare = limit - sum(found.size(bits) for found, bits in self._bits.items())
        self.fits = spare >= 0
        for found in sorted(
            streamed, key=lambda found: 0 if found.layer is policy.head.projection else found.weight.numel()
        ):
            if (growth := found.size(8) - found.size(self._bits[found])) <= spare:
                self._bits[found], spare = 8, spare - growth
        self._copies: dict[tuple[Any, str], list[LowBitMatrix]] = {}
        self._version: int | None = None

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrices in self._copies.values() for matrix in matrices)

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy, a matrix at a time, the weights that have no copy yet or have trained since it was made."""
        for found, bits in self._bits.items():
            key, has_moved = (found.layer, found.name), self._version != self._policy.version
            if key not in self._copies or (has_moved and found.weight.requires_grad):
                self._copies.pop(key, None)  # The old copy is freed before the new one is made.
                self._copies[key] = [LowBitMatrix(matrix, bits) for matrix in found.values()]
        self._version = self._policy.version

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the policy's forward that of the draft. It must be inside `FastLayers.running`."""
        linear = [
            (layer, partial(_linear, copy[0], layer.bias))
            for (layer, name), copy in self._copies.items()
            if name == "weight"
        ]
        with overridden("forward", linear), overridden("forward", self._wrappers()):
            yield

    def _wrappers(self) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
        """Yield anew the forwards that would otherwise go on reading the true weights."""
        for layer in self._policy.model.modules():
            forward = vars(layer).get("forward")
            if isinstance(forward, LoraForward) and (layer.base_layer, "weight") in self._copies:
                yield layer, LoraForward(layer, forward.adapter)
            elif isinstance(forward, ExpertsForward):
                keys = {name: (forward.experts, name) for name in stack_names(forward.experts)}
                yield (
                    layer,
                    forward.using({name: self._copies[key] for name, key in keys.items() if key in self._copies}),
                )


def _linear(matrix: LowBitMatrix, bias: Tensor | None, input: Tensor) -> Tensor:
    rows, device = input.reshape(-1, input.shape[-1]), input.device.type
    output = matrix(rows.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else rows)
    return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], -1)


def _is_streamed(weight: Tensor) -> bool:
    return not getattr(weight, "is_resident", True)
