"""The tensor that stands in a streamed parameter's place.

Each operation on it, in any module and in backward too, gets the values for as long as it runs. So streaming needs
no hook on a module or on saved tensors, and what autograd saves of a weight holds nothing. This file has the ways
into a tensor that are not operations.
"""

import warnings
import weakref
from collections.abc import MutableMapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from . import operations
from .addresses import StorageName, lasting_copy
from .binding import BoundTensor, flat, is_dense
from .window import Weight

_BASE: Any = torch._C.TensorBase
_being_pickled: weakref.WeakValueDictionary[Any, torch.UntypedStorage] = weakref.WeakValueDictionary()


class StreamedTensor(BoundTensor):
    is_streamed = True  # tells code that shuns subclasses that this one computes as a plain tensor does

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operations.handler(func)(func, args, kwargs or {})

    @property
    def data(self) -> Any:
        return _BASE.data.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        old = self._binding.weight
        if values is self:
            return
        if values.device != self.device:
            raise RuntimeError(
                f"{old.name} is streamed to {self.device}, and cannot move to {values.device}. Give that device when "
                "streaming starts, or call the handle's `remove()` first."
            )
        with torch.inference_mode(self.is_inference()):
            if isinstance(values, BoundTensor):
                weight, offset = values._binding.weight, values._binding.offset
            else:
                values = values if is_dense(values) else values.contiguous()
                weight, offset = Weight(old.window, old.window.store.put(flat(values)), old.name), 0
                weight.is_frozen_by_user = old.is_frozen_by_user
            become(self, self.of(weight, values.dtype, values.shape, values.stride(), offset))

    @property
    def requires_grad(self) -> Any:
        return _BASE.requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if vars(self).get("_is_param"):
            self._binding.weight.is_frozen_by_user = not requires_grad
            if requires_grad and self.is_floating_point():
                message = "Streamed weights that are made trainable become resident, on top of the budget."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                with torch.inference_mode(False):
                    become(self, self.read())
        return Tensor.requires_grad_(self, requires_grad)

    def data_ptr(self) -> int:
        return self._binding.view_of(lasting_copy(self, self._binding.weight), 0).data_ptr()

    def untyped_storage(self) -> Any:
        return StorageName(self._binding.weight)

    def storage(self) -> NoReturn:
        raise NotImplementedError(f"{self._binding.weight.name} is streamed, so it has no storage. Clone it first.")

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Self:
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False  # an edit would be lost
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.read().__dlpack__(**options)

    def __copy__(self) -> Any:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._resident_twin(memo.setdefault(id(StreamedTensor), {}), self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A state dict is pickled from the host, as all of it is held at once.
        device = self.device if vars(self).get("_is_param") else torch.device("cpu")
        return self._resident_twin(_being_pickled, device).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StreamedTensor({self._binding.weight.name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec) if self.ndim == 0 else repr(self)

    def _resident_twin(self, storages: MutableMapping[Any, torch.UntypedStorage], device: torch.device) -> Tensor:
        """Tied tensors get one storage."""
        own = self._binding
        key = own.weight.source, own.weight.dtype, own.first, own.last, device
        if (storage := storages.get(key)) is None:
            values = own.weight.source.read(device, own.first, own.last).to(own.weight.dtype)
            storage = storages[key] = values.untyped_storage()
        values = torch.empty(0, dtype=own.weight.dtype, device=device).set_(storage)
        twin = own.view_of(values[len(values) - (own.last - own.first) :], own.first).detach()
        return nn.Parameter(twin, self.requires_grad) if vars(self).get("_is_param") else twin


# `torch.compile` runs what touches a streamed weight eagerly, and must not try to trace the scheduler. Its public
# `disable` would import the compiler, and cost time in every call.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    StreamedTensor.__torch_dispatch__.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)


def become(tensor: Tensor, other: Tensor) -> None:
    """Make `tensor` what `other` is. It stays the same object, so ties, optimisers and other references hold.

    `torch.utils.swap_tensors` refuses a tensor that a graph refers to. Such a graph keeps the old one, as `other`.
    """
    is_parameter, grad = isinstance(tensor, nn.Parameter), tensor.grad if tensor.is_leaf else None
    old_class, old_binding = type(tensor), vars(tensor).pop("_binding", None)
    new_class, new_binding = type(other), vars(other).pop("_binding", None)
    vars(tensor).pop("_is_param", None)
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = nn.Parameter if is_parameter and new_binding is None else new_class
    other.__class__ = old_class
    if old_binding is not None:
        vars(other).update(_binding=old_binding)
    if new_binding is not None:
        vars(tensor).update(_binding=new_binding, _is_param=is_parameter)
    if grad is not None and (grad.shape, grad.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = grad.to(tensor.device)
