"""What every FP8 module does with its weights: holding them, guarding their dtypes, and giving them back."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..layout import WIDE_DTYPES, Block, check_dtype, naming, settle_layout
from ..quantized import SCALE_SUFFIX, Quantized
from .adapters import prepare_wrapper

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FP8Module(nn.Module):
    """Stands in front of a wide module's class. A module changes class in place, and so keeps its hooks."""

    wide_class: ClassVar[type[nn.Module]]
    block_sizes: dict[str, Block]  # of each weight that is FP8. Its scales are `<name>_scale_inv`
    compute_dtype: torch.dtype  # what weights widen to. peft makes adapters in it

    @classmethod
    def hold(cls, module: nn.Module, name: str, weight: Quantized) -> None:
        """Put `weight` in the place of the module's wide one."""
        if not isinstance(module, cls):
            vars(module).update(block_sizes={}, compute_dtype=getattr(module, name).dtype)
            module.__class__ = cls
        assert isinstance(module, cls)
        module.block_sizes[name] = weight.block
        setattr(module, name, nn.Parameter(weight.codes, requires_grad=False))
        setattr(module, name + SCALE_SUFFIX, nn.Parameter(weight.grid, requires_grad=False))

    def quantized(self, name: str) -> Quantized:
        codes, block = getattr(self, name), self.block_sizes[name]
        grid, block = settle_layout(codes, getattr(self, name + SCALE_SUFFIX, None), block)
        return Quantized(codes, grid, block)

    def widen(self, name: str, dtype: torch.dtype) -> None:
        """The wide weight is frozen. With its last FP8 weight gone, the module has its own class again."""
        setattr(self, name, nn.Parameter(self.quantized(name).dequantized(dtype), requires_grad=False))
        delattr(self, name + SCALE_SUFFIX)
        del self.block_sizes[name]
        if not self.block_sizes:
            del self.block_sizes, self.compute_dtype
            self.__class__ = self.wide_class  # type: ignore[assignment]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Casts pass over integers, so weights and scales go through `fn` as such, and only move.
        guarded = [getattr(self, name + suffix) for name in self.block_sizes for suffix in ("", SCALE_SUFFIX)]

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in guarded):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                raise TypeError("`type()` would cast FP8 weights without their scales. Use `to()`.")
            return tensor if moved is bits else moved.view(tensor.dtype)

        dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=guarded[0].device)).dtype
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self.compute_dtype = dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # Loading copies with a cast, which would round a wide weight to FP8 under the wrong scales.
        for name in self.block_sizes:
            codes, scales = (state_dict.get(prefix + name + suffix) for suffix in ("", SCALE_SUFFIX))
            if codes is None and scales is None:
                continue
            with naming(prefix + name):
                own = self.quantized(name)
                if codes is not None and codes.dtype != own.codes.dtype:
                    raise TypeError(f"the layer holds {own.codes.dtype}, and was given {codes.dtype}.")
                grid, _ = settle_layout(own.codes, scales, own.block)
                if (grid.dtype == torch.uint8) != (own.grid.dtype == torch.uint8):
                    raise TypeError(f"the layer holds scales of {own.grid.dtype}, and was given {grid.dtype}.")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # peft walks each wrapper as soon as it makes it. That is the only word that a base layer gets of being
        # wrapped, short of patching peft, and `memo` then holds just the wrappers.
        if memo and set(prefix.split(".")) == {"base_layer"}:
            for wrapper in memo:
                prepare_wrapper(wrapper)
        yield from super().named_modules(memo, prefix, remove_duplicate)

    def extra_repr(self) -> str:
        weights = [f"{name}={getattr(self, name).dtype} in blocks of {size}" for name, size in self.block_sizes.items()]
        return ", ".join(filter(None, [super().extra_repr(), *weights]))


@cache
def fp8_class(behaviour: type[FP8Module], wide_class: type[nn.Module]) -> type[FP8Module]:
    """`behaviour` in front of a class that belongs to another library."""

    def reduce(module: nn.Module, _protocol: int) -> Any:
        return _blank, (behaviour, wide_class), module.__getstate__()

    members = {"wide_class": wide_class, "__reduce_ex__": reduce, "__module__": behaviour.__module__}
    return type(f"FP8{wide_class.__name__}", (behaviour, wide_class), members)


def _blank(behaviour: type, wide_class: type) -> nn.Module:
    return object.__new__(fp8_class(behaviour, wide_class))


def fp8_weights(model: nn.Module) -> Iterator[tuple[str, FP8Module, str]]:
    """Each FP8 weight's full name, its module, and its name in that."""
    for path, module in model.named_modules():
        if isinstance(module, FP8Module):
            yield from ((f"{path}.{name}".lstrip("."), module, name) for name in module.block_sizes)


def dequantize_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    if dtype is not None:
        check_dtype("dtype", dtype, WIDE_DTYPES)
        model.to(dtype)
    for _, module, name in list(fp8_weights(model)):
        module.widen(name, module.compute_dtype)
