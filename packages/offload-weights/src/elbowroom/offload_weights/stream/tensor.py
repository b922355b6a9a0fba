"""The tensor subclass that replaces a streamed parameter.

Every operation on it, in any module and in backward, loads the values for as long as the operation runs. So streaming
needs no module hooks or saved-tensor hooks, and a weight that autograd saves holds no memory.
"""

import warnings
import weakref
from collections.abc import MutableMapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..private_api import PARAMETER_FLAG, rebind_hooks, skip_compilation, swap_tensor_impl
from .addresses import StorageStub, addressable_copy
from .binding import BoundTensor, flat, is_dense
from .mutable import TrainableWeight, streamed_form
from .operations import handler

_being_pickled: weakref.WeakValueDictionary[Any, torch.UntypedStorage] = weakref.WeakValueDictionary()


class StreamedTensor(BoundTensor):
    """A streamed weight, or a view of one.

    Operators go to `operations.handler`. The methods here cover the ways to use a tensor that are not operators.
    """

    is_streamed = True  # Code that avoids subclasses checks this, because this one computes like a plain tensor.

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return handler(func)(func, args, kwargs or {})

    @property
    def is_resident(self) -> bool:
        """Whether the device keeps a copy, so that using this weight loads nothing."""
        return self._binding.weight.window.is_cached(streamed_form(self._binding.weight))

    @property
    def data(self) -> Any:
        return super().data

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
            is_trainable = isinstance(old, TrainableWeight)
            if (
                is_trainable
                and isinstance(values, BoundTensor)
                and not isinstance(values._binding.weight, TrainableWeight)
            ):
                values = values.read()
            if isinstance(values, BoundTensor):
                weight, offset = values._binding.weight, values._binding.offset
            else:
                values = values if is_dense(values) else values.contiguous()
                weight, offset = old.replacement(flat(values)), 0
                weight.is_frozen_by_user = old.is_frozen_by_user
            new = self.of(weight, values.dtype, values.shape, values.stride(), offset)
            swap_in(self, new.requires_grad_() if is_trainable and self.requires_grad else new)

    @property
    def requires_grad(self) -> Any:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad`. A weight that was streamed frozen becomes resident to train, with a warning."""
        if isinstance(self, nn.Parameter) and not isinstance(self._binding.weight, TrainableWeight):
            self._binding.weight.is_frozen_by_user = not requires_grad
            if requires_grad and self.is_floating_point():
                message = "Streamed weights that are made trainable become resident, on top of the budget."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                with torch.inference_mode(False):
                    swap_in(self, self.read())
        return Tensor.requires_grad_(self, requires_grad)

    def data_ptr(self) -> int:
        """Return the address of a temporary copy. Writes to that address are lost."""
        return self._binding.view_of(addressable_copy(self, self._binding.weight), 0).data_ptr()

    def untyped_storage(self) -> Any:
        return StorageStub(self._binding.weight)

    def storage(self) -> NoReturn:
        raise NotImplementedError(f"{self._binding.weight.name} is streamed, so it has no storage. Clone it first.")

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Self:
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False  # The array is a copy, so an edit would be lost.
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.read().__dlpack__(**options)

    def __copy__(self) -> Any:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._resident_clone(memo.setdefault(id(StreamedTensor), {}), self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A state dict is pickled from the CPU, because all of its tensors are in memory at once.
        device = self.device if isinstance(self, nn.Parameter) else torch.device("cpu")
        return self._resident_clone(_being_pickled, device).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StreamedTensor({self._binding.weight.name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec) if self.ndim == 0 else repr(self)

    def _resident_clone(self, storages: MutableMapping[Any, torch.UntypedStorage], device: torch.device) -> Tensor:
        """Copy the values into a plain tensor or parameter. Tied tensors share a storage through `storages`."""
        binding = self._binding
        key = binding.weight.source, binding.weight.dtype, binding.first, binding.stop, device
        if (storage := storages.get(key)) is None:
            values = binding.weight.source.read(device, binding.first, binding.stop).to(binding.weight.dtype)
            storage = storages[key] = values.untyped_storage()
        values = torch.empty(0, dtype=binding.weight.dtype, device=device).set_(storage)
        clone = binding.view_of(values[len(values) - (binding.stop - binding.first) :], binding.first).detach()
        return nn.Parameter(clone, self.requires_grad) if isinstance(self, nn.Parameter) else clone


# `torch.compile` must run operations on streamed weights eagerly, and not trace the scheduler.
skip_compilation(StreamedTensor.__torch_dispatch__)


def swap_in(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the contents and class of `other`. It stays the same object, so ties and optimizers still work.

    Unlike `torch.utils.swap_tensors`, this accepts a tensor that a graph refers to. The graph keeps the old contents,
    which `other` now holds.
    """
    is_parameter, grad = isinstance(tensor, nn.Parameter), tensor.grad if tensor.is_leaf else None
    old_class, old_binding = type(tensor), vars(tensor).pop("_binding", None)
    new_class, new_binding = type(other), vars(other).pop("_binding", None)
    vars(tensor).pop(PARAMETER_FLAG, None)
    swap_tensor_impl(tensor, other)
    tensor.__class__ = nn.Parameter if is_parameter and new_binding is None else new_class
    other.__class__ = old_class
    if old_binding is not None:
        vars(other).update(_binding=old_binding)
    if new_binding is not None:
        vars(tensor).update({"_binding": new_binding, PARAMETER_FLAG: is_parameter})
    rebind_hooks(tensor)
    if grad is not None and (grad.shape, grad.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = grad.to(tensor.device)
