"""Tensors as raw bytes, and the dtype and shape that describe those bytes."""

import ctypes
import math
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_DIMENSIONS = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Aliases are left out, because "float" has 64 bits in numpy and 32 in torch. Quantized dtypes would need their scales.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in list(vars(torch).values())
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}


class Layout(NamedTuple):
    """The dtype and shape of a stored tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def checked(cls, dtype: Any, shape: Any, dtypes: dict[str, torch.dtype] = DTYPES) -> "Layout":
        """Build a layout from untrusted values in a file, or raise `ValueError`."""
        if not isinstance(dtype, str) or dtype not in dtypes:
            raise ValueError(f"its dtype is {reprlib.repr(dtype)}, which is not supported")
        is_list = isinstance(shape, list | tuple) and len(shape) <= _MAX_DIMENSIONS
        if not is_list or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"its shape is {reprlib.repr(shape)}, and must be a list of non-negative integers")
        if math.prod(filter(None, shape)) * dtypes[dtype].itemsize >= 2**63:
            raise ValueError(f"its shape {reprlib.repr(shape)} is larger than any tensor can be")
        return cls(dtypes[dtype], tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def entry(self) -> dict[str, Any]:
        """Return the layout as an entry of `index.json`."""
        return {"dtype": dtype_name(self.dtype), "shape": list(self.shape)}

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def to_host_contiguous(tensor: Tensor) -> Tensor:
    """Return a tensor's values as a contiguous CPU tensor, which may share its memory."""
    values = tensor.detach().resolve_conj().resolve_neg()
    if type(values) is not Tensor:
        values = values.clone()  # Cloning a streamed weight gives a plain tensor.
    if type(values) is not Tensor:
        raise TypeError(f"it is a {type(tensor).__name__}, and a tensor subclass cannot be stored as raw bytes")
    if values.itemsize in INTEGERS:  # Some dtypes have no copy kernel.
        values = values.view(INTEGERS[values.itemsize])
    return values.cpu().contiguous().view(tensor.dtype)


def memory_of(tensor: Tensor) -> memoryview:
    """Return a writable view of a contiguous CPU tensor's bytes. The caller must keep the tensor alive."""
    return memoryview(_memory_view(tensor.data_ptr(), tensor.nbytes, 0x200) if tensor.nbytes else bytearray())


# A ctypes array would create and cache a new class for every length. The flag 0x200 above is `PyBUF_WRITE`.
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
