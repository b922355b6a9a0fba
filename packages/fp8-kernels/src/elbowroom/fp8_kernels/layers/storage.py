"""The base class of FP8 modules, which stores their weights and protects them from casts."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..layout import COMPUTE_DTYPES, Block, check_dtype, prefix_errors, validate_layout
from ..quantized import SCALE_SUFFIX, Quantized
from .adapters import prepare_wrapper

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FP8Module(nn.Module):
    """A mixin that gives a module FP8 weights. The module changes its class in place, so it keeps its hooks.

    Attributes:
        wide_class: The module's original, unquantized class.
        block_sizes: The block size of each FP8 weight, by name. The weight's scales are `<name>_scale_inv`.
        compute_dtype: The dtype that weights are dequantized to. peft creates adapters in it.
    """

    wide_class: ClassVar[type[nn.Module]]
    block_sizes: dict[str, Block]
    compute_dtype: torch.dtype

    @classmethod
    def hold(cls, module: nn.Module, name: str, weight: Quantized) -> None:
        """Replace a module's weight with an FP8 one, and change the module to this class if needed.

        Args:
            module: The module to change in place.
            name: The name of the weight in the module.
            weight: The FP8 codes, scales and block size to store.
        """
        if not isinstance(module, cls):
            vars(module).update(block_sizes={}, compute_dtype=getattr(module, name).dtype)
            module.__class__ = cls
        assert isinstance(module, cls)
        module.block_sizes[name] = weight.block
        setattr(module, name, nn.Parameter(weight.codes, requires_grad=False))
        setattr(module, name + SCALE_SUFFIX, nn.Parameter(weight.grid, requires_grad=False))

    def quantized(self, name: str) -> Quantized:
        """Return one of the module's FP8 weights, without copying it.

        Args:
            name: The name of the weight, a key of `block_sizes`.

        Returns:
            The weight's `(codes, grid, block)`: its FP8 values, scales and block size.

        Raises:
            ValueError: If the scales are missing or do not fit the weight.
        """
        codes, scales = getattr(self, name), getattr(self, name + SCALE_SUFFIX, None)
        return Quantized(codes, *validate_layout(codes, scales, self.block_sizes[name]))

    def widen(self, name: str, dtype: torch.dtype) -> None:
        """Replace an FP8 weight with a frozen, dequantized one. After the last, restore the original class.

        Args:
            name: The name of the weight, a key of `block_sizes`.
            dtype: The dtype of the new weight.
        """
        setattr(self, name, nn.Parameter(self.quantized(name).dequantized(dtype), requires_grad=False))
        delattr(self, name + SCALE_SUFFIX)
        del self.block_sizes[name]
        if not self.block_sizes:
            del self.block_sizes, self.compute_dtype
            self.__class__ = self.wide_class  # type: ignore[assignment]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Casts skip integer tensors. Viewed as integers, weights and scales change device but not dtype.
        guarded = [getattr(self, name + suffix) for name in self.block_sizes for suffix in ("", SCALE_SUFFIX)]

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is parameter for parameter in guarded):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGER_DTYPES[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                raise TypeError("`type()` would cast FP8 weights without their scales. Use `to()`.")
            return tensor if moved is bits else moved.view(tensor.dtype)

        dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=guarded[0].device)).dtype
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self.compute_dtype = dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # Loading copies with a cast, which would round an unquantized weight to FP8 under the wrong scales.
        for name in self.block_sizes:
            codes, scales = (state_dict.get(prefix + name + suffix) for suffix in ("", SCALE_SUFFIX))
            if codes is None and scales is None:
                continue
            with prefix_errors(prefix + name):
                current = self.quantized(name)
                if codes is not None and codes.dtype != current.codes.dtype:
                    raise TypeError(f"the layer holds {current.codes.dtype}, but was given {codes.dtype}.")
                grid, _ = validate_layout(current.codes, scales, current.block)
                if (grid.dtype == torch.uint8) != (current.grid.dtype == torch.uint8):
                    raise TypeError(f"the layer holds scales of {current.grid.dtype}, but was given {grid.dtype}.")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Iterate over modules as `nn.Module.named_modules` does, and prepare a new peft wrapper for FP8.

        Args:
            memo: The modules that were already visited.
            prefix: The prefix of the yielded names.
            remove_duplicate: Whether to yield a shared module only once.

        Yields:
            `(name, module)` pairs.

        Raises:
            ValueError: If peft has wrapped the module in an adapter that does not support FP8.
        """
        # peft walks each wrapper as soon as it creates it, and `memo` then holds only the wrappers. Without patching
        # peft, this is the only way for a base layer to learn that it has been wrapped.
        if memo and set(prefix.split(".")) == {"base_layer"}:
            for wrapper in memo:
                prepare_wrapper(wrapper)
        yield from super().named_modules(memo, prefix, remove_duplicate)

    def extra_repr(self) -> str:
        """Return the module's usual description, followed by each FP8 weight's dtype and block size."""
        weights = [f"{name}={getattr(self, name).dtype} in blocks of {size}" for name, size in self.block_sizes.items()]
        return ", ".join(filter(None, [super().extra_repr(), *weights]))


@cache
def fp8_class(mixin: type[FP8Module], base: type[nn.Module]) -> type[FP8Module]:
    """Create a picklable subclass of another library's module class, with an FP8 mixin in front."""

    def reduce(module: nn.Module, _protocol: int) -> Any:
        return _blank, (mixin, base), module.__getstate__()

    members = {"wide_class": base, "__reduce_ex__": reduce, "__module__": mixin.__module__}
    return type(f"FP8{base.__name__}", (mixin, base), members)


def _blank(mixin: type, base: type) -> nn.Module:
    """Create an empty instance of an `fp8_class` for pickle to fill."""
    return object.__new__(fp8_class(mixin, base))


def fp8_weights(model: nn.Module) -> Iterator[tuple[str, FP8Module, str]]:
    """Yield the full name, the module and the local name of every FP8 weight in a model."""
    for path, module in model.named_modules():
        if isinstance(module, FP8Module):
            yield from ((f"{path}.{name}".lstrip("."), module, name) for name in module.block_sizes)


def dequantize_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Dequantize every FP8 weight in place, after casting the model to `dtype` if one is given."""
    if dtype is not None:
        check_dtype("dtype", dtype, COMPUTE_DTYPES)
        model.to(dtype)
    for _, module, name in list(fp8_weights(model)):
        module.widen(name, module.compute_dtype)
