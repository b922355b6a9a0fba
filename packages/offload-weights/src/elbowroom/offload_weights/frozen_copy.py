"""`streamed_copy`, which makes a frozen reference model without ever holding its weights."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .files import StrPath
from .stream.binding import BoundTensor
from .stream.handle import Handle, resolve_device
from .stream.inventory import take_inventory
from .stream.mutable import MutableWeight
from .stream.piecewise import read_piece, whole_weight
from .tiers.buffer import pieces
from .tiers.source import Source
from .tiers.stores import Store, misalignment_of, store_below

_Model = TypeVar("_Model", bound=nn.Module)


def streamed_copy(
    model: _Model, *, budget: int | str | None = None, offload_dir: StrPath | None = None, idle: Sequence[str] = ()
) -> _Model:
    """Copy a model as it is now into a frozen, streamed one on the same device, such as a reference for a KL term.

    It equals `stream_weights(copy.deepcopy(model).requires_grad_(False), ...)`, but the weights go straight to the tier
    below. Later updates of `model` do not change the copy.

    Args:
        model: A plain or a streamed model.
        budget: The most memory for the copy on the device. The default is the least that allows full prefetching.
        offload_dir: A folder on the disk to use. By default a GPU's weights go to host memory if they fit there.
        idle: The names of modules that are not expected to run. See `stream_weights`.

    Returns:
        The copy. `streaming_handle` returns its handle.

    Raises:
        ValueError: If the budget is too small.
        OSError: If the disk has no room for the weights.
    """
    device = resolve_device(model, None)
    weights = [weight for weight in model.parameters() if _is_copyable(weight)]
    size = sum(weight.numel() * weight.itemsize for weight in weights if _unchanging_source(weight) is None)
    store = store_below(device, offload_dir, size, "The copy's weights")
    memo: dict[int, Any] = {}
    sources: dict[int, Source] = {}
    with torch.inference_mode(False), torch.no_grad():
        for weight in weights:
            hollow = memo[id(weight)] = nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
            sources[id(hollow)] = _unchanging_source(weight) or _stored(weight, store)
        clone = copy.deepcopy(model, memo).requires_grad_(False)
    Handle(clone, take_inventory(clone, sources, idle=idle), budget, device, store)
    return clone


def _is_copyable(weight: Tensor) -> bool:
    is_ordinary = type(weight) is nn.Parameter or isinstance(weight, BoundTensor)
    return is_ordinary and weight.layout == torch.strided and weight.numel() > 0 and not weight.is_meta


def _unchanging_source(weight: Tensor) -> Source | None:
    """Return the stored values of a frozen, streamed weight. An edit replaces them, so two models can share them."""
    stored = whole_weight(weight)
    if stored is None or isinstance(stored, MutableWeight) or not weight.is_contiguous():
        return None
    return stored.source if stored.source.dtype == weight.dtype else None


def _stored(weight: Tensor, store: Store) -> Source:
    """Copy a weight to the store in C order. It keeps its alignment, on which a CPU's products can depend."""
    weight = weight.detach().contiguous()
    stored = whole_weight(weight)
    misalignment = misalignment_of(weight) if stored is None else stored.source.misalignment
    buffer = store.allocate(weight.numel(), weight.dtype, misalignment, is_streamed=True)
    for first, stop in pieces(buffer.numel):
        buffer.write(first, read_piece(weight, first, stop))
    return Source([buffer.run], weight.dtype)
