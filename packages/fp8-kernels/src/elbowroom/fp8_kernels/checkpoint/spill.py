"""Spilling tensors to memory-mapped temporary files, so that they take memory only while they are read."""

import os
import re
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

_MIN_BYTES = 2**16  # A smaller tensor is not worth a file.
_CHUNK_SIZE = 2**22  # This many elements are copied to host memory at a time.


def prepare_spill_folder(offload_dir: str | os.PathLike[str]) -> Path:
    """Create the folder for spilled tensors, and warn if it is in RAM."""
    if os.name != "posix":
        raise OSError("`offload_dir` needs Linux or macOS.")
    folder = Path(offload_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if _is_ram_backed(folder):
        message = f"{folder} is RAM-backed, so offloading to it saves no memory. Set `offload_dir` to a disk."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return folder


def spill(tensor: Tensor, folder: Path | None, upcast_to: torch.dtype | None = None) -> Tensor:
    """Move a tensor to a memory-mapped file in `folder`. With no folder, return the tensor as it is.

    A smaller float dtype is cast to `upcast_to` here, because transformers would otherwise cast it in memory. Larger
    dtypes are kept, because transformers downcasts only some weights.
    """
    if folder is None:
        return tensor
    if tensor.nbytes < _MIN_BYTES:
        return tensor.cpu()
    dtype = tensor.dtype
    if upcast_to is not None and dtype.is_floating_point and dtype.itemsize < upcast_to.itemsize:
        dtype = upcast_to
    try:
        with tempfile.TemporaryFile(dir=folder, prefix="elbowroom-") as file:
            for chunk in tensor.reshape(-1).split(_CHUNK_SIZE):
                file.write(chunk.to("cpu", dtype).view(torch.uint8).numpy().data)
            file.flush()
            # The mapping keeps the file alive without a descriptor. It is private, so edits stay in memory.
            values = torch.from_file(f"/dev/fd/{file.fileno()}", False, file.tell(), dtype=torch.uint8)
    except OSError as error:
        raise OSError(error.errno, f"Weights could not be stored: {error.strerror}", str(folder)) from error
    return values.view(dtype).view(tensor.shape)


def _is_ram_backed(folder: Path) -> bool:
    """Return whether Linux reports that the folder is on a RAM file system. Other systems give False."""
    if not (mounts := Path("/proc/self/mountinfo")).exists():
        return False
    device = folder.stat().st_dev
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs|devtmpfs|\S+ /dev/z?ram)"
    return re.search(pattern, mounts.read_text(errors="replace"), re.MULTILINE) is not None
