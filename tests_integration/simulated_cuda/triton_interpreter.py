"""Changes to Triton's interpreter, which make it exact and faster. They use its private API."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


class Interpreter:
    """Runs one kernel at a time on the host addresses that its pointers give, with no copies."""

    def __init__(self, module: Any) -> None:
        _mend_narrow_floats(module)
        _remember_types(module)
        _add_libdevice(module)
        builder = module.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)  # Its checks act only in debug mode.
        self._patched: dict[str, Any] = {}
        self._accessed: list[tuple[int, int]] = []
        self._stock_patch, module._patch_lang = module._patch_lang, self._patch_language
        builder.create_masked_load = self._noting(builder.create_masked_load, mask_at=1)
        builder.create_masked_store = self._noting(builder.create_masked_store, mask_at=2)

        class InPlace(module.GridExecutor):
            def _init_args_hst(self, arguments: Any, keywords: Any) -> Any:
                return arguments, keywords

            def _restore_args_dev(self, *_: Any) -> None:
                """Nothing was copied."""

        self._executor = InPlace

    def run(self, kernel: Any, grid: Any, arguments: Any, keywords: Any) -> list[tuple[int, int]]:
        """Gives the lowest and the highest address of each load and store."""
        self._patched, self._accessed = {}, []
        self._executor(kernel.rewrite(), kernel.arg_names, grid)(*arguments, **keywords)
        return self._accessed

    def _patch_language(self, function: Any) -> Any:
        """The interpreter would do this again at each call of a device function, which is most of its time."""
        if function.__module__ not in self._patched:
            self._patched[function.__module__] = self._stock_patch(function)
        return self._patched[function.__module__]

    def _noting(self, access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def noted(*arguments: Any, **keywords: Any) -> Any:
            if (addresses := arguments[0].data[arguments[mask_at].data.astype(bool)]).size:
                self._accessed.append((int(addresses.min()), int(addresses.max())))
            return access(*arguments, **keywords)

        return noted


def _add_libdevice(interpreter: Any) -> None:
    """In the stock interpreter, libdevice's functions return None. TRL's kernels call these."""
    from triton.language.extra import libdevice

    def elementwise(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: interpreter.tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.dtype), x.type)

    libdevice.expm1, libdevice.log1p = elementwise(np.expm1), elementwise(np.log1p)


def _remember_types(interpreter: Any) -> None:
    """Working out the same types and shapes again for each operation takes a third of a kernel's time."""
    core, blocks, tensors, numpy_types = interpreter.tl.core, {}, {}, {}
    stock_block, stock_tensor, stock_numpy_type = (
        core.block_type.__init__,
        core.tensor.__init__,
        interpreter._get_np_dtype,
    )

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            stock_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            stock_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(kind: Any) -> Any:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = stock_numpy_type(kind)
        return numpy_types[kind.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_type


def _mend_narrow_floats(interpreter: Any) -> None:
    """The stock interpreter truncates to bfloat16, misrounds to FP8, and computes on bfloat16's bits as integers."""
    builder, tl = interpreter.InterpreterBuilder, interpreter.tl
    stock_cast, stock_dot, stock_binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def widened(handle: Any) -> Any:
        if (dtype := _NARROW.get(handle.dtype.scalar.name)) is None:
            return handle
        return interpreter.TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)

    def cast(self: Any, source: Any, kind: Any, _rounding: Any = None) -> Any:
        if (dtype := _NARROW.get(kind.scalar.name)) is None:
            return stock_cast(self, widened(source), kind)
        wide = torch.from_numpy(widened(source).data.copy()).float()
        if dtype.itemsize == 1:  # A card's conversion to FP8 saturates.
            wide = wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        bits = wide.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), kind.scalar)

    def dot(self: Any, left: Any, right: Any, *others: Any) -> Any:
        return stock_dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *others)

    def binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = stock_binary(self, widened(left), widened(right), operation)
        is_narrow = left.dtype.scalar.name in _NARROW and result.data.dtype != bool
        return cast(self, result, left.dtype) if is_narrow else result

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot, builder.binary_op = dot, binary
