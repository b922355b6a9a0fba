"""A tensor as raw bytes, and the dtype and shape that give them meaning."""

import ctypes
import math
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_DIMENSIONS = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Without aliases, as "float" is 64 bits to numpy and 32 to torch. Quantized dtypes are nothing without their scales.
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in list(vars(torch).values())
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith("q")
}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def checked(cls, dtype: Any, shape: Any, dtypes: dict[str, torch.dtype] = DTYPES) -> "Layout":
        """From what a file says."""
        if not isinstance(dtype, str) or dtype not in dtypes:
            raise ValueError(f"its dtype is {reprlib.repr(dtype)}, which is not one that can be read")
        is_list = isinstance(shape, list | tuple) and len(shape) <= _MOST_DIMENSIONS
        if not is_list or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"its shape is {reprlib.repr(shape)}, and must be a list of sizes from 0")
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
        return {"dtype": dtype_name(self.dtype), "shape": list(self.shape)}

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def in_c_order(tensor: Tensor) -> Tensor:
    """Its values, contiguous on the host. It may share the tensor's memory."""
    values = tensor.detach().resolve_conj().resolve_neg()
    if type(values) is not Tensor:
        values = values.clone()  # a streamed weight gives its values so
    if type(values) is not Tensor:
        raise TypeError(f"it is a {type(tensor).__name__}, which is more than its bytes")
    if values.itemsize in INTEGERS:  # some dtypes have no copy of their own
        values = values.view(INTEGERS[values.itemsize])
    return values.cpu().contiguous().view(tensor.dtype)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, which the caller must keep alive."""
    return memoryview(_memory_view(tensor.data_ptr(), tensor.nbytes, 0x200) if tensor.nbytes else bytearray())


# Not a ctypes array, whose class would be made and cached anew for every length. 0x200 asks for a writable view.
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
