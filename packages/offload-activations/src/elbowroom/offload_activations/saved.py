"""Saved tensors, and the storage under them. Only this file takes their bytes out and puts them back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kept:
    """A saved tensor. Under hooks autograd does not look for edits in place, so this does."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Detached, or a saved output would own the graph that owns it. It still shares the count of edits.
        # A weight is kept itself, as autograd would: some tools assign to its `data` before backward.
        is_weight = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        self.tensor = tensor if is_weight else tensor.detach()
        self.version = tensor._version

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor is at version {self.tensor._version}; expected version {self.version}."
            )
        return self.tensor


def is_movable(tensor: Tensor) -> bool:
    """Whether it is plain strided bytes that PyTorch allocated, and that the graph does not hold in any case."""
    return (
        type(tensor) is Tensor
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and tensor.is_leaf)
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and tensor.numel() > 0
        and tensor.untyped_storage().resizable()  # if not, numpy or another library may share it unseen
        and not (tensor.is_cpu and tensor.is_shared())
    )


class _Geometry(NamedTuple):
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def end(self) -> int:
        return self.start + self.itemsize * (
            1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        )

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        return tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.distinct_shape) * self.itemsize

    def elements(self, memory: Tensor) -> Tensor:
        """Its elements, as integers, in the storage's bytes."""
        unit = min(self.itemsize, 8)
        parts = self.itemsize // unit
        words = memory[self.start : self.end].view(_UNITS[unit])
        return words.as_strided((*self.distinct_shape, parts), (*(stride * parts for stride in self.strides), 1))


class SavedStorage:
    """One storage, and every saved tensor in it.

    Its bytes are taken only once nothing else refers to it. Then no one can edit them on the way, and letting go
    of them really frees memory. So weights, buffers and tensors that the caller still holds never move.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self.tensors: dict[int, Tensor] = {}  # each is its `Kept`'s own, by the number of its saving
        self._storage: torch.UntypedStorage | None = tensor.untyped_storage()
        self.nbytes = self._storage.nbytes()  # on the device, now or once it is back
        self._layout: dict[int, tuple[_Geometry, bool, bool]] = {}  # with the conjugate and negative bits
        self._end = 0
        self._gathered: list[_Geometry] | None = None

    @property
    def key(self) -> int:
        """Unique for as long as this holds the storage, unlike an address."""
        assert self._storage is not None
        return int(self._storage._cdata)

    def is_alone(self) -> bool:
        return torch._C._storage_Use_Count(self.key) == len(self.tensors) + 1  # and our own reference

    def payload(self) -> Tensor:
        """The bytes to move: the storage up to the tensors' end, or their elements alone if that is mostly gaps."""
        assert self._storage is not None
        self._layout = {
            number: (
                _Geometry(int(t.storage_offset()) * t.itemsize, tuple(t.shape), t.stride(), t.itemsize),
                t.is_conj(),
                t.is_neg(),
            )
            for number, t in self.tensors.items()
        }
        geometries = list(dict.fromkeys(geometry for geometry, _, _ in self._layout.values()))
        self._end = max(geometry.end for geometry in geometries)
        span = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self._storage)[: self._end]
        self._gathered = None
        if 2 * sum(geometry.nbytes for geometry in geometries) > span.numel():
            return span
        self._gathered = sorted(geometries, key=lambda geometry: -geometry.itemsize)  # so that each stays aligned
        gathered = span.new_empty(sum(geometry.nbytes for geometry in geometries))
        for packed, spread in self._pairs(gathered, span):
            packed.copy_(spread)
        return gathered

    def vacate(self) -> None:
        """Assigning to `data` keeps a tensor's count of edits."""
        for tensor in self.tensors.values():
            tensor.data = tensor.new_empty(0)
        self._storage, self.nbytes = None, self._end

    def refill(self, payload: Tensor) -> None:
        """Every tensor gets its shape, strides and offset back. `payload` starts where its storage does."""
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
            tensor.data = torch._neg_view(restored) if is_negative else restored

    def _pairs(self, gathered: Tensor, span: Tensor) -> list[tuple[Tensor, Tensor]]:
        assert self._gathered is not None
        pieces = gathered.split([geometry.nbytes for geometry in self._gathered])
        spread = [geometry.elements(span) for geometry in self._gathered]
        return [(piece.view(own.dtype).view(own.shape), own) for piece, own in zip(pieces, spread, strict=True)]
