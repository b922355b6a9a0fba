"""`OffloadedOptimizer`, which keeps a torch optimizer's state below the device and updates a piece at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from .files import StrPath
from .stream.binding import BoundTensor, is_dense
from .stream.mutable import MutableWeight
from .stream.piecewise import has_same_layout, read_piece, write_piece
from .stream.tensor import StreamedTensor
from .stream.window import Window
from .tiers.backing import release_freed_memory
from .tiers.buffer import Buffer, pieces, release_piece_memory
from .tiers.stores import store_below

# Each of these updates an element from that element's own values alone, so a tensor can be cut anywhere.
ELEMENTWISE = optim.AdamW, optim.SGD, optim.Adam, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop
MASTER = "master_weight"  # This is the key of a parameter's float32 copy in its state.
_TRIM_EVERY = 2**21  # After this many elements, the heap gives back what the temporaries of the update left in it.
_HALF = torch.bfloat16, torch.float16

_Group = dict[str, Any]


class _Piece(NamedTuple):
    """A range of one parameter's elements, with its gradient and state, on the CPU."""

    parameter: Tensor
    group: _Group
    first: int
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]


class OffloadedOptimizer(optim.Optimizer):
    """Runs a torch optimizer with its state in host memory for a GPU, and on disk for a CPU or a host that is short.

    The update runs on the CPU, a piece at a time, while the next piece is read. It works with plain parameters and
    gradients, and with those of `stream_weights(..., trainable=True)`. On a CPU it is bit-equal to `optimizer`'s.

    Args:
        optimizer: torch's AdamW, SGD, Adam, Adadelta, Adamax, NAdam, RAdam or RMSprop. Its parameter groups are shared
            and its state is taken over, so call only this wrapper's `step` afterwards.
        offload_dir: A folder on the disk to use. By default the state goes to host memory for a GPU if it fits there,
            and otherwise to a temporary folder.
        master_weights: Whether a bfloat16 or float16 parameter is updated through a float32 copy, with float32 state.
            The default is yes on a GPU, and no on a CPU.

    Raises:
        TypeError: If `optimizer` is of another class, or a parameter is of a tensor subclass such as `DTensor`.
        ValueError: If the optimizer is `capturable` or `differentiable`.
        OSError: If the disk has no room for the state. All of it is reserved at once.
    """

    def __init__(
        self, optimizer: optim.Optimizer, *, offload_dir: StrPath | None = None, master_weights: bool | None = None
    ) -> None:
        if type(optimizer) not in ELEMENTWISE:
            names = ", ".join(supported.__name__ for supported in ELEMENTWISE)
            raise TypeError(f"`OffloadedOptimizer` wraps torch's {names}, and not {type(optimizer).__name__}.")
        self._offload_dir, self._master_weights = offload_dir, master_weights
        self._inner = type(optimizer)([torch.zeros(1, device="cpu")])  # type: ignore[call-arg]
        self._reserved: dict[Tensor, dict[str, Buffer]] = {}
        self._windows: dict[Tensor, Window] = {}
        self._is_made = False
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.param_groups, self._is_made = optimizer.param_groups, True
        self._reserve(self.param_groups)
        while optimizer.state:
            self._set_state(*optimizer.state.popitem())

    def add_param_group(self, param_group: _Group) -> None:
        """Add a group of parameters, and reserve room for their state.

        Args:
            param_group: The parameters under "params", and the options that differ from the defaults.
        """
        super().add_param_group(param_group)
        try:
            if self._is_made:
                self._reserve(self.param_groups[-1:])
        except BaseException:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that computes the loss and the gradients. It is called first.

        Returns:
            What `closure` returned, or None.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        due = [(weight, group) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        if any(weight.grad.layout != torch.strided for weight, _ in due):
            raise RuntimeError("`OffloadedOptimizer` does not take sparse gradients. Nothing was updated.")
        for device in {weight.device for weight, _ in due if weight.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # The reader's thread does not use this stream.
        with torch.no_grad(), ThreadPoolExecutor(1, "elbowroom-optimizer") as reader:
            stream = self._read_pieces(due)
            upcoming = reader.submit(next, stream, None)
            done = 0
            while (piece := upcoming.result()) is not None:
                upcoming = reader.submit(next, stream, None)
                self._update(piece)
                if (done := done + len(piece.weight)) > _TRIM_EVERY:
                    done = 0
                    release_freed_memory()
        release_piece_memory()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class's or the wrapped optimizer's `state_dict` returned, a piece at a time.

        Args:
            state_dict: The state. With `load_state`, it is never whole in memory.

        Raises:
            ValueError: If its groups or shapes do not match the parameters. Nothing is changed then.
        """
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        states = {
            parameter: state_dict["state"].get(index) for index, parameter in zip(saved, parameters, strict=False)
        }
        for index, (parameter, state) in enumerate(states.items()):
            for name, value in (state or {}).items():
                if _is_array(name, value) and value.shape != parameter.shape:
                    shapes = f"{list(parameter.shape)}, but its saved {name} has {list(value.shape)}"
                    raise ValueError(f"Parameter {index} has the shape {shapes}.")
        before, groups = self.state, self.param_groups
        # The base class would copy each tensor to its parameter's device, so it gets only the groups.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for group, loaded in zip(groups, self.param_groups, strict=True):  # The wrapped optimizer's schedule has these.
            group.clear()
            group.update(loaded)
        self.param_groups = groups
        for parameter, state in states.items():
            if state:
                self.state[parameter] = {name: value for name, value in before[parameter].items() if name in state}
                self._set_state(parameter, state)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("An `OffloadedOptimizer` cannot be pickled or copied. Save its `state_dict()`.")

    def _has_master(self, parameter: Tensor) -> bool:
        is_wanted = not parameter.is_cpu if self._master_weights is None else self._master_weights
        return is_wanted and parameter.dtype in _HALF

    def _state_dtype(self, parameter: Tensor) -> torch.dtype:
        return torch.float32 if self._has_master(parameter) else parameter.dtype

    def _reserve(self, groups: list[_Group]) -> None:
        """Check the groups, and take the room that their state will need."""
        arrays: dict[Tensor, list[str]] = {}
        for group in groups:
            if group.get("capturable") or group.get("differentiable"):
                raise ValueError("`OffloadedOptimizer` updates on the CPU, so it is not capturable or differentiable.")
            probe = torch.zeros(1, device="cpu")
            names = [
                name for name, value in self._run(group, probe, probe.clone(), {}).items() if _is_array(name, value)
            ]
            for parameter in group["params"]:
                if type(parameter) not in (Tensor, nn.Parameter, StreamedTensor) or not is_dense(parameter):
                    kind = f"{type(parameter).__name__} of shape {list(parameter.shape)}"
                    raise TypeError(f"`OffloadedOptimizer` needs plain or streamed dense parameters, not a {kind}.")
                masters = [MASTER] if self._has_master(parameter) else []
                arrays[parameter] = names + masters if parameter.requires_grad else []
        if not arrays:
            return
        size = sum(len(names) * weight.numel() * self._state_dtype(weight).itemsize for weight, names in arrays.items())
        store = store_below(next(iter(arrays)).device, self._offload_dir, size, "The optimizer's states")
        window = Window.unscheduled(torch.device("cpu"), store)
        for weight, names in arrays.items():
            self._windows[weight] = window
            self._reserved[weight] = {name: store.allocate(weight.numel(), self._state_dtype(weight)) for name in names}

    def _array(self, parameter: Tensor, name: str) -> Tensor:
        """Return one of a parameter's state tensors. A new one has undefined values."""
        state, window, dtype = self.state[parameter], self._windows[parameter], self._state_dtype(parameter)
        if name not in state:
            buffer = self._reserved[parameter].pop(name, None)
            if buffer is None or (buffer.numel, buffer.dtype) != (parameter.numel(), dtype):
                buffer = window.store.allocate(parameter.numel(), dtype)
            weight = MutableWeight(window, buffer, name)
            state[name] = StreamedTensor.of(weight, dtype, parameter.shape, parameter.stride(), 0)
        return state[name]  # type: ignore[no-any-return]

    def _set_state(self, parameter: Tensor, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == MASTER and not self._has_master(parameter):
                continue
            if _is_array(name, value):
                self._array(parameter, name).copy_(value)
            else:
                self.state[parameter][name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    def _read_pieces(self, due: list[tuple[Tensor, _Group]]) -> Iterator[_Piece]:
        """Read the pieces in order. This runs on the reader's thread."""
        for parameter, group in due:
            grad: Any = parameter.grad
            grad = (
                grad.detach() if has_same_layout(parameter, grad) else torch.empty_like(parameter).copy_(grad.detach())
            )
            before = dict(self.state.get(parameter, {}))  # Updating the first piece may add to the state.
            for first, stop in pieces(parameter.numel()):
                state = {
                    name: read_piece(value, first, stop) if isinstance(value, BoundTensor) else _copied(value)
                    for name, value in before.items()
                }
                weight, grad_piece = read_piece(parameter, first, stop), read_piece(grad, first, stop)
                yield _Piece(parameter, group, first, weight, grad_piece, state)

    def _update(self, piece: _Piece) -> None:
        """Update a piece, and write it and its state back."""
        parameter, group, first, weight, grad, state = piece
        if self._has_master(parameter):
            master, grad = state.pop(MASTER, None), grad.float()
            # Where the parameter was loaded or edited since the last step, its value replaces the master's.
            weight = weight.float() if master is None else master.where(master.to(weight.dtype) == weight, weight)
        state = self._run(group, weight, grad, state)
        if self._has_master(parameter):
            state[MASTER] = weight
        write_piece(parameter, first, weight)
        for name, value in state.items():
            if _is_array(name, value):
                write_piece(self._array(parameter, name), first, value)
            else:
                self.state[parameter][name] = value
        torch.autograd.graph.increment_version(parameter)

    def _run(self, group: _Group, weight: Tensor, grad: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """Take the wrapped optimizer's step on a flat CPU tensor, in place, and return the new state."""
        weight = weight.detach()
        weight.grad = grad
        options = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in group.items()}
        self._inner.param_groups, self._inner.state = (
            [options | {"params": [weight]}],
            defaultdict(dict, {weight: state}),
        )
        self._inner.step()
        self._inner.param_groups = []
        return self._inner.state.pop(weight)  # type: ignore[no-any-return]


def _is_array(name: str, value: Any) -> bool:
    """Tell whether an entry of a parameter's state has a value for each element, unlike the count of steps."""
    return isinstance(value, Tensor) and name not in ("step", "mu_product")


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
