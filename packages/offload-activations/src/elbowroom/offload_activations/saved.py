"""Saved tensors and their storages. This is the only module that frees a tensor's bytes and restores them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .private_api import is_zero_tensor, negative_view, storage_id, storage_use_count, version_of

_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedTensor:
    """A tensor saved for backward. It checks for in-place edits, which autograd skips under saved-tensor hooks."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Detaching avoids a reference cycle between a saved output and its graph. The version counter stays shared.
        # A weight is not detached, as in plain autograd, because some tools assign to its `data` before backward.
        is_weight = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        self.tensor = tensor if is_weight else tensor.detach()
        self.version = version_of(tensor)

    def unpack(self) -> Tensor:
        """Return the tensor, or raise autograd's usual error if it was edited in place after it was saved."""
        if (version := version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor is at version {version}; expected version {self.version}."
            )
        return self.tensor


def is_movable(tensor: Tensor) -> bool:
    """Tell whether a tensor can be offloaded: a plain strided non-weight in private memory that PyTorch allocated."""
    return (
        type(tensor) is Tensor
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and tensor.is_leaf)
        and not (tensor.is_nested or tensor.is_quantized or is_zero_tensor(tensor))
        and tensor.numel() > 0
        and tensor.untyped_storage().resizable()  # Otherwise numpy or another library may share its memory.
        and not (tensor.is_cpu and tensor.is_shared())
    )


class _Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    start: int  # This offset is in bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.itemsize

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        """The shape with every broadcast dimension reduced to 1."""
        return tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.distinct_shape) * self.itemsize

    def elements(self, memory: Tensor) -> Tensor:
        """View the tensor's elements as integers, given the storage's bytes as `memory`."""
        unit = min(self.itemsize, 8)
        parts = self.itemsize // unit
        words = memory[self.start : self.end].view(_UNITS[unit])
        return words.as_strided((*self.distinct_shape, parts), (*(stride * parts for stride in self.strides), 1))


class SavedStorage:
    """One storage and all of the saved tensors that view it.

    A storage is offloaded only when nothing else refers to it. Then nobody can edit it during the copy, and dropping
    it frees memory. For this reason weights, buffers and tensors that the caller still holds never move.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self.tensors: dict[int, Tensor] = {}  # These are the `SavedTensor.tensor` objects, by save number.
        self._storage: torch.UntypedStorage | None = tensor.untyped_storage()
        self.nbytes = self._storage.nbytes()  # This is the size on the device, now or after `restore`.
        self._layout: dict[int, tuple[_Geometry, bool, bool]] = {}  # The flags are the conjugate and negative bits.
        self._end = 0
        self._gathered: list[_Geometry] | None = None

    @property
    def key(self) -> int:
        """The storage's id, which is unique for as long as this object holds the storage."""
        assert self._storage is not None
        return storage_id(self._storage)

    def is_unshared(self) -> bool:
        """Tell whether the saved tensors are the only users of the storage."""
        return storage_use_count(self.key) == len(self.tensors) + 1  # `_storage` is one more reference.

    def payload(self) -> Tensor:
        """Return the bytes to offload: the storage up to its last saved element, or just the elements if sparser.

        The elements are gathered into a new tensor when they fill at most half of that range.
        """
        assert self._storage is not None
        self._layout = {}
        for number, tensor in self.tensors.items():
            start = int(tensor.storage_offset()) * tensor.itemsize
            geometry = _Geometry(start, tuple(tensor.shape), tensor.stride(), tensor.itemsize)
            self._layout[number] = geometry, tensor.is_conj(), tensor.is_neg()
        geometries = list(dict.fromkeys(geometry for geometry, _, _ in self._layout.values()))
        self._end = max(geometry.end for geometry in geometries)
        span = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self._storage)[: self._end]
        self._gathered, used_bytes = None, sum(geometry.nbytes for geometry in geometries)
        if 2 * used_bytes > span.numel():
            return span
        self._gathered = sorted(geometries, key=lambda geometry: -geometry.itemsize)  # This order keeps all aligned.
        gathered = span.new_empty(used_bytes)
        for packed, spread in self._pairs(gathered, span):
            packed.copy_(spread)
        return gathered

    def free(self) -> None:
        """Drop the storage from every saved tensor. Assigning to `data` leaves their version counters unchanged."""
        for tensor in self.tensors.values():
            tensor.data = tensor.new_empty(0)
        self._storage, self.nbytes = None, self._end

    def restore(self, payload: Tensor) -> None:
        """Rebuild the saved tensors with their shapes, strides and offsets. `payload` must have storage offset 0."""
        span = payload
        if self._gathered is not None:
            span = payload.new_empty(self.nbytes)
            for packed, spread in self._pairs(payload, span):
                spread.copy_(packed)
        self._storage = span.untyped_storage()
        for number, tensor in self.tensors.items():
            (start, shape, strides, itemsize), is_conjugate, is_negative = self._layout[number]
            restored = tensor.new_empty(0).set_(self._storage, start // itemsize, shape, strides)
            restored = restored.conj() if is_conjugate else restored
            tensor.data = negative_view(restored) if is_negative else restored

    def _pairs(self, gathered: Tensor, span: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each tensor's elements in the `gathered` bytes with the same elements in the storage's `span`."""
        assert self._gathered is not None
        pieces = gathered.split([geometry.nbytes for geometry in self._gathered])
        spread = [geometry.elements(span) for geometry in self._gathered]
        return [(chunk.view(view.dtype).view(view.shape), view) for chunk, view in zip(pieces, spread, strict=True)]
