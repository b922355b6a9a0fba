"""Giving the weights that are not streamed their own memory on the device."""

import torch
from torch import Tensor

from ..tiers.backing import page_out
from ..tiers.source import ALIGNMENT, Source
from .binding import flat
from .tensor import swap_in

_COPIED_AT_ONCE = 2**22  # This many elements are copied at a time.


def read_as(tensor: Tensor, source: Source, device: torch.device | str) -> Tensor:
    """Read a source, which is in C order, into a new tensor with the shape and strides of `tensor`."""
    values = source.read(device).view(tensor.shape).data
    return values if tensor.is_contiguous() else torch.empty_like(tensor, device=device).copy_(values)


def make_resident(tensors: list[Tensor], source: Source | None, device: torch.device) -> None:
    """Move tensors that share one memory to `device`. If there is a `source`, their values come from it."""
    first = tensors[0]
    if source is not None:
        requires_grad = first.requires_grad
        swap_in(first, read_as(first, source, device))
        first.requires_grad_(requires_grad)
    elif first.device != device and len(tensors) == 1:
        first.data = first.to(device)
        if first.grad is not None:
            first.grad.data = first.grad.to(device)
    elif first.device != device:
        values = flat(first).to(device)
        for tensor in tensors:
            tensor.data = values.as_strided(tensor.shape, tensor.stride())


def copy_out_of_shared_storage(tensors: list[Tensor]) -> None:
    """Give a resident weight separate memory, so that it does not keep a larger buffer or a mapped file alive."""
    first, storage = tensors[0], tensors[0].untyped_storage()
    if not storage.resizable() or storage.nbytes() > first.nbytes + ALIGNMENT:
        misalignment = first.data_ptr() % ALIGNMENT // first.itemsize
        values = first.new_empty(misalignment + first.numel())[misalignment:]
        for new, old in zip(values.split(_COPIED_AT_ONCE), flat(first).split(_COPIED_AT_ONCE), strict=True):
            new.copy_(old)
            if first.is_cpu and not storage.resizable():  # Otherwise a large head would be in memory twice.
                page_out(old)
        for tensor in tensors:
            tensor.data = values.as_strided(tensor.shape, tensor.stride())
