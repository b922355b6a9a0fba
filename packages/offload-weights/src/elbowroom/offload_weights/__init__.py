"""Run and train models whose weights do not fit in memory, by streaming the weights from host memory or disk."""

from .checkpoint.loading import load_streamed
from .folder.checksums import verify_offload_folder
from .folder.index import save_offload_index
from .folder.mappings import OffloadedWeightsLoader, PrefixedDataset, extract_submodules_state_dict
from .folder.reading import load_offloaded_weight
from .folder.writing import offload_state_dict, offload_weight
from .frozen_copy import streamed_copy
from .optimizer import OffloadedOptimizer
from .state_file import load_state, save_state
from .stream.handle import stream_weights, streaming_handle
from .whole_model import cpu_offload, disk_offload

__all__ = [
    "OffloadedOptimizer",
    "OffloadedWeightsLoader",
    "PrefixedDataset",
    "cpu_offload",
    "disk_offload",
    "extract_submodules_state_dict",
    "load_offloaded_weight",
    "load_state",
    "load_streamed",
    "offload_state_dict",
    "offload_weight",
    "save_offload_index",
    "save_state",
    "stream_weights",
    "streamed_copy",
    "streaming_handle",
    "verify_offload_folder",
]
