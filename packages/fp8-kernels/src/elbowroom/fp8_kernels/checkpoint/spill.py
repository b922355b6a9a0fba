"""Tensors that lie in files with no name, and take memory only as they are read."""

import os
import re
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from ..quantized import Quantized

_SMALLEST = 2**16  # bytes. Less is not worth a file
_WRITE = 2**22  # elements that pass through the host at once


class Parking:
    """With no folder, every tensor stays as it is."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        if self._folder is not None:
            if os.name != "posix":
                raise OSError("`offload_dir` needs Linux or macOS.")
            self._folder.mkdir(parents=True, exist_ok=True)
            if _is_ram_backed(self._folder):
                message = (
                    f"{self._folder} is RAM-backed, so offloading to it saves no memory. Set `offload_dir` to a disk."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def quantized(self, weight: Quantized) -> Quantized:
        return weight._replace(codes=self._park(weight.codes), grid=self._park(weight.grid))

    def wide(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Widened to `dtype` here, or transformers would do that in memory. It narrows some weights and not others."""
        is_widened = weight.is_floating_point() and weight.itemsize < dtype.itemsize
        return self._park(weight, dtype if is_widened else None)

    def _park(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self._folder is None:
            return tensor
        if tensor.nbytes < _SMALLEST:
            return tensor.cpu()
        dtype = dtype or tensor.dtype
        try:
            with tempfile.TemporaryFile(dir=self._folder, prefix="elbowroom-") as file:
                for part in tensor.reshape(-1).split(_WRITE):
                    file.write(part.to("cpu", dtype).view(torch.uint8).numpy().data)
                file.flush()
                # The mapping keeps the file, and needs no descriptor. It is private, so an edit stays in memory.
                values = torch.from_file(f"/dev/fd/{file.fileno()}", False, file.tell(), dtype=torch.uint8)
        except OSError as error:
            raise OSError(error.errno, f"Weights could not be stored: {error.strerror}", str(self._folder)) from error
        return values.view(dtype).view(tensor.shape)


def _is_ram_backed(folder: Path) -> bool:
    """As far as Linux tells."""
    if not (mounts := Path("/proc/self/mountinfo")).exists():
        return False
    device = folder.stat().st_dev
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs|devtmpfs|\S+ /dev/z?ram)"
    return re.search(pattern, mounts.read_text(errors="replace"), re.MULTILINE) is not None
