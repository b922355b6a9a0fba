"""Selecting the weights of a model that are quantized to FP8."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from ..layers.experts import FP8Experts, expert_weight_names
from ..layers.linear import FP8Conv1D, FP8Linear
from ..layers.storage import FP8Module, fp8_class
from ..private_api import CONV1D, FALCON_LINEAR, float32_module_names
from ..quantized import Quantized

# Siblings of `experts` with these names are routers. A small error in a router selects a different expert.
_ROUTERS = ("gate", "shared_expert_gate")
_SETUP_WORDS = ("init", "tie", "resize", "reset")  # Methods with these words do not run in a forward pass.
_HARMLESS_READS = ("shape", "size", "device")
_MIXINS = {FALCON_LINEAR: FP8Linear, CONV1D: FP8Conv1D}  # The forward of these classes is a plain linear layer.


class Slot(NamedTuple):
    """The location of an unquantized weight, and the class that its module gets when the weight becomes FP8."""

    module: nn.Module
    name: str
    fp8_type: type[FP8Module]

    def fill(self, weight: Quantized) -> None:
        """Replace the slot's weight with an FP8 one."""
        self.fp8_type.hold(self.module, self.name, weight)


def pretrained_model(model: nn.Module) -> Any:
    """Return the outermost transformers model inside any wrappers, or None if there is none."""
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix") and hasattr(m, "config")), None)


def quantizable_slots(model: nn.Module) -> dict[str, Slot]:
    """Return, by full name, every unquantized weight whose layer would still be correct in FP8."""
    uses = Counter(id(weight) for module in model.modules() for weight in _direct_weights(module).values())
    return {
        f"{path}.{name}".lstrip("."): Slot(module, name, fp8_type)
        for path, module in _called_modules(model, "", frozenset(), set())
        for name, fp8_type in _fp8_classes(module)
        if uses[id(getattr(module, name))] == 1 and name not in getattr(module, "block_sizes", ())
    }


def select_slots(model: nn.Module, skip: Sequence[str]) -> dict[str, Slot]:
    """Return the quantizable slots, except for heads, routers, float32 modules and matches of `skip`."""
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name, _ in model.named_parameters(remove_duplicate=False)):
            raise ValueError(f"`skip` has {pattern!r}, which names no part of the model.")
    patterns.append("router")
    moe_blocks = [module for module in model.modules() if "experts" in dict(module.named_children())]
    excluded = {getattr(block, name, None) for block in moe_blocks for name in _ROUTERS}
    if (pretrained := pretrained_model(model)) is not None:
        patterns += float32_module_names(pretrained)
        excluded |= set(model.modules()) - set(pretrained.base_model.modules())
        excluded.add(pretrained.get_output_embeddings())
    excluded = {part for module in excluded if isinstance(module, nn.Module) for part in _with_base_layers(module)}
    return {
        name: slot
        for name, slot in quantizable_slots(model).items()
        if slot.module not in excluded and not any(_matches(name, pattern) for pattern in patterns)
    }


def is_matrix_module(module: nn.Module) -> bool:
    """Return whether the module is a linear layer, a `Conv1D` or a stack of experts."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" or bool(expert_weight_names(module))


def _direct_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _with_base_layers(module: nn.Module) -> list[nn.Module]:
    """Return the module and the layers that peft has wrapped inside it."""
    inner = dict(module.named_children()).get("base_layer")
    return [module] if inner is None else [module, *_with_base_layers(inner)]


def _matches(name: str, pattern: str) -> bool:
    """Match a pattern against whole parts of a path, so that `layers.1` does not match `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _fp8_classes(module: nn.Module) -> list[tuple[str, type[FP8Module]]]:
    """Return the name of each weight of the module that can be FP8, with the class that would hold it."""
    cls: Any = type(module)
    if "forward" in vars(module):  # Another tool has bound the original class's forward.
        return []
    if names := expert_weight_names(module):
        fp8_type = cls if issubclass(cls, FP8Experts) else fp8_class(FP8Experts, cls)
        return [(name, fp8_type) for name in names]
    if "weight" not in _direct_weights(module):
        return []
    if cls is nn.Linear:  # A subclass may have a different forward.
        return [("weight", FP8Linear)]
    if mixin := _MIXINS.get(f"{cls.__module__}.{cls.__name__}"):
        return [("weight", fp8_class(mixin, cls))]
    return []


def _called_modules(
    module: nn.Module, path: str, read_directly: frozenset[str], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that are used only by calling them, apart from peft's adapter modules.

    A module whose `weight` an ancestor reads directly is left out, because the ancestor would get raw FP8 codes.
    """
    children = dict(module.named_children())
    if module in seen or "original_module" in children:
        return
    seen.add(module)
    yield path, module
    if "base_layer" in children:
        yield from _called_modules(children["base_layer"], f"{path}.base_layer", read_directly, seen)
        return
    read_directly = read_directly.union(*map(_weights_read_by, type(module).__mro__))
    for name, child in children.items():
        if name not in read_directly:
            yield from _called_modules(child, f"{path}.{name}".lstrip("."), read_directly, seen)


@cache
def _weights_read_by(cls: type) -> frozenset[str]:
    """Find every `x` for which the bytecode of the class's methods reads `.x.weight`, as in Mamba and T5."""
    if cls.__module__.startswith(("peft.", "transformers.modeling_utils", "transformers.generation")):
        return frozenset()
    names = set()
    for method_name, method in vars(cls).items():
        function = inspect.unwrap(method.fget if isinstance(method, property) and method.fget else method)
        if not inspect.isfunction(function) or set(method_name.split("_")) & set(_SETUP_WORDS):
            continue
        steps = [step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG"]
        reads = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
        for owner, read, then in zip(reads, reads[1:], reads[2:], strict=False):
            if owner and read == "weight" and then not in _HARMLESS_READS:
                names.add(owner)
    return frozenset(names)
