"""accelerate's calls that offload a whole model, on the streaming engine."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .files import StrPath, identity, open_regular
from .folder.entries import InSafetensors, file_name, parse_entry
from .folder.index import INDEX, read_index
from .folder.mappings import safetensors_path
from .folder.reading import opened
from .folder.writing import write_tensors
from .layout import Layout
from .safetensors_header import read_header
from .sizes import byte_count
from .stream.handle import Device, Handle, checked_plan
from .stream.handle import execution_device as checked_device
from .stream.survey import Survey, survey
from .tiers.backing import MappedFile
from .tiers.source import Run, Source
from .tiers.stores import DiskStore, MemoryStore, Store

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
    """Stream the model's weights from host memory. With `state_dict` they are taken from there, as a meta model needs.

    `budget` defaults to the least that still reads ahead. Buffers stay on the device, and no module needs preloading.
    """
    device = checked_device(model, execution_device)
    store, sources = MemoryStore(pinned=device.type == "cuda"), {}
    for names, tensor in () if state_dict is None else _stateful(model):
        assert state_dict is not None
        values = state_dict[_listed(names, state_dict, "`state_dict`")]
        _check_shape(names[0], tensor, values.shape, "`state_dict`")
        sources[id(tensor)] = store.put(values.detach().to(tensor.dtype).contiguous().view(-1))
    _attach(model, survey(model, sources), budget, device, store, sources)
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
    """Write the model to an offload folder, and stream its weights from there. Tensors on the meta device are taken
    from what the folder has. The rest is as in `cpu_offload`.
    """
    folder, device, stateful = Path(offload_dir), checked_device(model, execution_device), _stateful(model)
    sources = _from_folder(folder, [(names, tensor) for names, tensor in stateful if tensor.is_meta])
    found = survey(model, sources)
    checked_plan(found, None if budget is None else byte_count("budget", budget))  # before anything is written
    plain = {name: each for names, each in stateful for name in names if not each.is_meta and _is_writable(each)}
    written = write_tensors(folder, plain, link_ties=True)
    for candidate in found.candidates:
        tensor, own = candidate.parameters[0], written.get(candidate.name)
        if own is not None and tensor.is_contiguous():  # a file has no other order, so the rest go to the store
            with open_regular(own.path) as file:
                if identity(file.fileno()) == own.identity:  # or another writer has been quicker
                    run = Run(MappedFile(file.fileno(), own.path), 0, tensor.numel(), tensor.dtype)
                    candidate.source = Source([run], tensor.dtype)
    _attach(model, found, budget, device, DiskStore(folder), sources)
    return model


def _stateful(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Each tensor of the state, with all of its names."""
    state = model.state_dict(keep_vars=True)
    found: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]:
        if name in state or isinstance(tensor, nn.Parameter):
            found.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(found.values())


def _is_writable(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def _from_folder(folder: Path, wanted: list[tuple[list[str], Tensor]]) -> dict[int, Source]:
    index = read_index(folder) if wanted and (folder / INDEX).exists() else {}
    shards: dict[Path, Any] = {}
    sources = {}
    for names, tensor in wanted:
        name = _listed(names, index, f"the folder {folder}")
        if isinstance(entry := parse_entry(name, index[name]), InSafetensors):
            if (path := safetensors_path(name, entry, folder)) not in shards:
                with open_regular(path) as file:
                    shards[path] = read_header(file), MappedFile(file.fileno(), path)
            header, backing = shards[path]
            layout, start = header[_listed([entry.name], header, str(path))]
        else:
            with opened(path := folder / file_name(name), entry) as (file, layout):
                backing, start = MappedFile(file.fileno(), path), 0
        _check_shape(name, tensor, layout.shape, str(path))
        sources[id(tensor)] = Source([Run(backing, start, layout.numel, layout.dtype)], tensor.dtype)
    return sources


def _listed(names: list[str], available: Mapping[str, Any], where: str) -> str:
    for name in names:
        if name in available:
            return name
    raise ValueError(f"The model needs {names[0]}, and {where} lacks it.")


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int], where: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} is {Layout.of(tensor)} in the model, and has the shape {list(shape)} in {where}.")


def _attach(
    model: nn.Module,
    found: Survey,
    budget: int | str | None,
    device: torch.device,
    store: Store,
    sources: dict[int, Source],
) -> None:
    handle = Handle(model, found, None if budget is None else byte_count("budget", budget), device, store, sources)
    if device.type != "cpu":  # as in accelerate, inputs go to the device, and outputs to where the inputs were
        origins: list[torch.device] = []
        before = model.register_forward_pre_hook(partial(_send_inputs, device, origins), with_kwargs=True)
        after = model.register_forward_hook(partial(_return_outputs, origins), always_call=True)
        handle._on_remove += [before.remove, after.remove]


def _send_inputs(device: torch.device, origins: list[torch.device], _: nn.Module, *inputs: Any) -> Any:
    origins.append(next((leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), device))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)


def _return_outputs(origins: list[torch.device], _: nn.Module, __: Any, outputs: Any) -> Any:
    origin = origins.pop() if origins else None
    return tree_map_only(Tensor, lambda tensor: tensor.to(origin), outputs)
