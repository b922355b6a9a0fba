"""accelerate's `cpu_offload` and `disk_offload`, implemented with weight streaming."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .files import StrPath, file_identity, open_regular
from .folder.entries import InSafetensors, file_name, parse_entry
from .folder.index import INDEX, read_index
from .folder.mappings import safetensors_path
from .folder.reading import open_dat
from .folder.writing import write_tensors
from .layout import Layout
from .private_api import tree_leaves, tree_map_only
from .safetensors_header import read_header
from .stream.handle import Device, Handle, resolve_device
from .stream.inventory import take_inventory
from .stream.placement import checked_plan
from .tiers.backing import MappedFile
from .tiers.source import Run, Source
from .tiers.stores import DiskStore, MemoryStore

_Model = TypeVar("_Model", bound=nn.Module)


def cpu_offload(
    model: _Model,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: Sequence[str] | None = None,
    *,
    budget: int | str | None = None,
) -> _Model:
    """Keep a model's weights in host memory, and stream them to the device that it computes on.

    The model is changed in place, and frozen as in `stream_weights`. On a GPU, its inputs are moved to that GPU and its
    outputs back to the inputs' device. `streaming_handle(model).remove()` undoes all of this.

    Args:
        model: The model. If it is on the meta device, `state_dict` is required.
        execution_device: The CPU or CUDA device to compute on. The default is the model's device.
        offload_buffers: Ignored. Buffers always stay on the device.
        state_dict: Values to use in place of the model's, with the same names and shapes.
        preload_module_classes: Ignored. No module needs preloading.
        budget: The most memory for parameters and buffers on the device, in bytes or as text such as "2GiB". The
            default is the smallest budget that allows full prefetching.

    Returns:
        `model`.

    Raises:
        ValueError: If the device or budget is invalid, the budget is too small, the model is already streamed, or a
            tensor is missing from `state_dict` or has another shape there.
        MemoryError: If host memory cannot be pinned.
    """
    device = resolve_device(model, execution_device)
    store, sources = MemoryStore(pinned=device.type == "cuda"), {}
    if state_dict is not None:
        for names, tensor in _state_tensors(model):
            values = state_dict[_first_available(names, state_dict, "`state_dict`")]
            _check_shape(names[0], tensor, values.shape, "`state_dict`")
            sources[id(tensor)] = store.put(values.detach().to(tensor.dtype).contiguous().view(-1))
    _add_device_hooks(model, Handle(model, take_inventory(model, sources), budget, device, store), device)
    return model


def disk_offload(
    model: _Model,
    offload_dir: StrPath,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: Sequence[str] | None = None,
    *,
    budget: int | str | None = None,
) -> _Model:
    """Write a model's weights to an offload folder, and stream them from there to the device that it computes on.

    The model is changed in place, and frozen as in `stream_weights`. On a GPU, its inputs are moved to that GPU and its
    outputs back to the inputs' device. `streaming_handle(model).remove()` undoes all of this, but leaves the folder.

    Args:
        model: The model. Its tensors on the meta device are read from the folder, and all others are written to it.
        offload_dir: The offload folder. It is created if necessary.
        execution_device: The CPU or CUDA device to compute on. The default is the model's device.
        offload_buffers: Ignored. Buffers always stay on the device.
        preload_module_classes: Ignored. No module needs preloading.
        budget: The most memory for parameters and buffers on the device, in bytes or as text such as "2GiB". The
            default is the smallest budget that allows full prefetching.

    Returns:
        `model`.

    Raises:
        ValueError: If the device or budget is invalid, the budget is too small, the model is already streamed, or a
            meta tensor is missing from the folder or has another shape there.
        OSError: If a file cannot be read or written.
    """
    folder, device, tensors = Path(offload_dir), resolve_device(model, execution_device), _state_tensors(model)
    sources = _from_folder(folder, [(names, tensor) for names, tensor in tensors if tensor.is_meta])
    inventory = take_inventory(model, sources)
    checked_plan(inventory, budget)  # A budget that is too small must raise before anything is written.
    plain = {name: tensor for names, tensor in tensors for name in names if _is_writable(tensor)}
    written = write_tensors(folder, plain, link_ties=True)
    for candidate in inventory.candidates:
        tensor, dat = candidate.parameters[0], written.get(candidate.name)
        if dat is not None and tensor.is_contiguous():  # Files are in C order, so other layouts go to the store.
            with open_regular(dat.path) as file:
                if file_identity(file.fileno()) == dat.identity:  # Otherwise another writer has replaced the file.
                    run = Run(MappedFile(file.fileno(), dat.path), 0, tensor.numel(), tensor.dtype)
                    candidate.source = Source([run], tensor.dtype)
    _add_device_hooks(model, Handle(model, inventory, budget, device, DiskStore(folder)), device)
    return model


def _state_tensors(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Return every parameter and persistent buffer once, together with all of its names."""
    state = model.state_dict(keep_vars=True)
    by_id: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        if name in state or isinstance(tensor, nn.Parameter):
            by_id.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(by_id.values())


def _is_writable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized)


def _from_folder(folder: Path, tensors: list[tuple[list[str], Tensor]]) -> dict[int, Source]:
    """Map the folder's files for these tensors, and return their sources by the tensor's `id`."""
    index = read_index(folder) if tensors and (folder / INDEX).exists() else {}
    shards: dict[Path, Any] = {}
    sources = {}
    for names, tensor in tensors:
        name = _first_available(names, index, f"the folder {folder}")
        if isinstance(entry := parse_entry(name, index[name]), InSafetensors):
            if (path := safetensors_path(name, entry, folder)) not in shards:
                with open_regular(path) as file:
                    shards[path] = read_header(file), MappedFile(file.fileno(), path)
            header, backing = shards[path]
            layout, start = header[_first_available([entry.name], header, str(path))]
        else:
            with open_dat(path := folder / file_name(name), entry) as (file, layout):
                backing, start = MappedFile(file.fileno(), path), 0
        _check_shape(name, tensor, layout.shape, str(path))
        sources[id(tensor)] = Source([Run(backing, start, layout.numel, layout.dtype)], tensor.dtype)
    return sources


def _first_available(names: list[str], available: Mapping[str, Any], origin: str) -> str:
    """Return the first of a tensor's names that is in `available`, or raise a `ValueError` naming `origin`."""
    for name in names:
        if name in available:
            return name
    raise ValueError(f"The model needs {names[0]}, but it is missing from {origin}.")


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int], origin: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} is {Layout.of(tensor)} in the model, and has the shape {list(shape)} in {origin}.")


def _add_device_hooks(model: nn.Module, handle: Handle, device: torch.device) -> None:
    """As in accelerate, move a model's inputs to its GPU, and its outputs back to where the inputs were."""
    if device.type != "cpu":
        origins: list[torch.device] = []
        before = model.register_forward_pre_hook(partial(_send_inputs, device, origins), with_kwargs=True)
        after = model.register_forward_hook(partial(_return_outputs, origins), always_call=True)
        handle._hooks += [before, after]


def _send_inputs(device: torch.device, origins: list[torch.device], _: nn.Module, *inputs: Any) -> Any:
    origins.append(next((leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), device))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)


def _return_outputs(origins: list[torch.device], _: nn.Module, __: Any, outputs: Any) -> Any:
    origin = origins.pop() if origins else None
    return tree_map_only(Tensor, lambda tensor: tensor.to(origin), outputs)
