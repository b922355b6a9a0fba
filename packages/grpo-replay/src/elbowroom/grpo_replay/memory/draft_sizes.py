"""The memory of a low-bit copy of the streamed layers, and how it shares a weight budget with the true weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..inference.speculation.draft_model import copyable_matrices
from ..inference.speculation.low_bit import has_int4_kernel
from ..model.architecture import adapter_config, stacked_experts, unwrapped
from ..model.hardware import Hardware
from ..model.loading.spec import ModelSpec
from ..model.towers import language_model
from .frozen import FrozenBytes

_COVERED = 0.95  # A copy must stand for this share of the layers' weights, as a draft would stream the others.
_WORTH_COPYING = 0.75  # A copy takes at most this share of the bytes that it stands for.
_STREAMS_HEAD = 24  # With this many times a head's size to spare, offload-weights may make its window for the head.
_PADDING = 2**12  # The window's slots are aligned.


@dataclass(frozen=True)
class DraftBytes:
    """The sizes of a draft.

    Attributes:
        by_bits: A copy of all layers, for each number of bits that it may have.
        layers: The true weights that it would stand for.
        beside: What must stay on the device beside it: the head, small tensors, and a window for two modules.
        largest_matrix: The number of weights in the largest matrix.
        head_modules: The modules that have the head's weight, if that stays in its checkpoint's narrower dtype.
        head_dtype: That dtype.
        narrow_head: The head's size in it.
    """

    by_bits: dict[int, int]
    layers: int
    beside: int
    largest_matrix: int
    head_modules: tuple[str, ...] = ()
    head_dtype: torch.dtype | None = None
    narrow_head: int = 0

    def least_budget(self, bits: int) -> int:
        """Return the smallest weight budget that holds a copy."""
        return self.beside + self.by_bits[bits]

    def size_within(self, budget: int, bits: int, weights: FrozenBytes) -> int:
        """Return the copy's part of a weight budget. The rest holds true weights, which then need no copy."""
        # A deeper window takes two more modules, and resident weights may leave the room for one unused.
        spare = budget - self.least_budget(bits) - 3 * weights.largest
        if spare > _STREAMS_HEAD * weights.head and not self.head_modules:
            spare -= 4 * weights.head
        spare, share = max(spare, 0), self.by_bits[bits] / self.layers
        return max(self.by_bits[bits] - int(spare * share / (1 - share)), 0)


def measure_draft(
    model: Any, source: ModelSpec | nn.Module, hardware: Hardware, weights: FrozenBytes
) -> DraftBytes | None:
    """Measure a draft of `model`, the meta model of `source`, whose streamable weights are `weights`."""
    adapter, decoder, head = adapter_config(model), language_model(model), unwrapped(model).get_output_embeddings()
    # DoRA reads the whole true weight for its norm.
    if not weights.can_stream or getattr(adapter, "use_dora", False) or (weights.is_fp8 and stacked_experts(decoder)):
        return None
    tables = {id(module.weight) for module in decoder.modules() if isinstance(module, nn.Embedding)}
    in_layers = {id(w): w for w in decoder.parameters() if id(w) not in tables and not (adapter and w.requires_grad)}
    matrices = [found for found in copyable_matrices(decoder) if id(found.weight) in in_layers]
    if sum(found.weight.numel() for found in matrices) <= _COVERED * sum(w.numel() for w in in_layers.values()):
        return None
    layers = weights.total - weights.head - weights.table
    small = sum(tensor.nbytes for tensor in [*model.buffers(), *(w for w in in_layers.values() if w.ndim < 2)])

    head_modules: tuple[str, ...] = ()
    stored = source.config.dtype if isinstance(source, ModelSpec) else None
    is_widened = (
        weights.is_read_in_place and stored in (torch.bfloat16, torch.float16) and head.weight.dtype == torch.float32
    )
    if is_widened and type(head) is nn.Linear and not (head.weight.requires_grad or hardware.mixed_dtype):
        owners = unwrapped(model).named_modules()
        head_modules = tuple(name for name, module in owners if getattr(module, "weight", None) is head.weight)
    # An adapter on a tied embedding has renamed it, and reads it too.
    head_modules = (
        () if any("base_layer" in name or "original_module" in name for name in head_modules) else head_modules
    )
    # A head that is not much larger than a layer's module may be streamed as they are, and then needs a copy too.
    may_stream_head = weights.head <= 2 * weights.largest and not head_modules
    copied = matrices + (copyable_matrices(head) if may_stream_head else [])
    sizes = {
        bits: sum(found.size(bits) for found in copied)
        for bits in (8, 4)
        if bits == 8 or has_int4_kernel(hardware.device)
    }
    return DraftBytes(
        by_bits={bits: size for bits, size in sizes.items() if size <= _WORTH_COPYING * layers},
        layers=layers,
        beside=weights.head // (2 if head_modules else 1) + small + 2 * weights.largest + _PADDING,
        largest_matrix=max(found.weight.numel() // found.count for found in copied),
        head_modules=head_modules,
        head_dtype=stored if head_modules else None,
        narrow_head=weights.head // 2 if head_modules else 0,
    )
