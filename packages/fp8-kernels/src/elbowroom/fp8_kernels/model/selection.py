"""Which of a model's weights go to FP8."""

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

_ROUTERS = ("gate", "shared_expert_gate")  # beside `experts`. A small error there picks another expert
_SET_UP_WORDS = ("init", "tie", "resize", "reset")  # in the names of methods that do not run in a forward pass
_HARMLESS_READS = ("shape", "size", "device")
_MIXINS = {FALCON_LINEAR: FP8Linear, CONV1D: FP8Conv1D}  # The forward of these classes is a plain linear layer.


class Slot(NamedTuple):
    """Where a wide weight is, and the class that would hold it in FP8."""

    module: nn.Module
    name: str
    holder: type[FP8Module]

    def fill(self, weight: Quantized) -> None:
        self.holder.hold(self.module, self.name, weight)


def pretrained_model(model: nn.Module) -> Any:
    """The outermost transformers model, inside any wrappers. None if there is none."""
    return next((m for m in model.modules() if hasattr(type(m), "base_model_prefix") and hasattr(m, "config")), None)


def possible_slots(model: nn.Module) -> dict[str, Slot]:
    """By full name, the wide weights that would compute the right thing in FP8."""
    uses = Counter(id(weight) for module in model.modules() for weight in _direct_weights(module).values())
    return {
        f"{path}.{name}".lstrip("."): Slot(module, name, holder)
        for path, module in _called_modules(model, "", frozenset(), set())
        for name, holder in _holders(module)
        if uses[id(getattr(module, name))] == 1 and name not in getattr(module, "block_sizes", ())
    }


def chosen_slots(model: nn.Module, skip: Sequence[str]) -> dict[str, Slot]:
    """Those, less heads, routers, what the model keeps in float32, and what `skip` names."""
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name, _ in model.named_parameters(remove_duplicate=False)):
            raise ValueError(f"`skip` has {pattern!r}, which names no part of the model.")
    patterns.append("router")
    kept = {
        getattr(m, name, None) for m in model.modules() if "experts" in dict(m.named_children()) for name in _ROUTERS
    }
    if (pretrained := pretrained_model(model)) is not None:
        patterns += float32_module_names(pretrained)
        kept |= set(model.modules()) - set(pretrained.base_model.modules())
        kept.add(pretrained.get_output_embeddings())
    kept = {part for module in kept if isinstance(module, nn.Module) for part in _with_base_layers(module)}
    return {
        name: slot
        for name, slot in possible_slots(model).items()
        if slot.module not in kept and not any(_matches(name, pattern) for pattern in patterns)
    }


def is_matrix_module(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" or bool(expert_weight_names(module))


def _direct_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _with_base_layers(module: nn.Module) -> list[nn.Module]:
    inner = dict(module.named_children()).get("base_layer")
    return [module] if inner is None else [module, *_with_base_layers(inner)]


def _matches(name: str, pattern: str) -> bool:
    """By whole parts of the path, so `layers.1` does not take `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _holders(module: nn.Module) -> list[tuple[str, type[FP8Module]]]:
    kind: Any = type(module)
    if "forward" in vars(module):  # another tool has bound the wide class's
        return []
    if names := expert_weight_names(module):
        holder = kind if issubclass(kind, FP8Experts) else fp8_class(FP8Experts, kind)
        return [(name, holder) for name in names]
    if "weight" not in _direct_weights(module):
        return []
    if kind is nn.Linear:  # a subclass has a forward of its own
        return [("weight", FP8Linear)]
    if mixin := _MIXINS.get(f"{kind.__module__}.{kind.__name__}"):
        return [("weight", fp8_class(mixin, kind))]
    return []


def _called_modules(
    module: nn.Module, path: str, read_directly: frozenset[str], seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    """All but peft's own parts, and those whose `weight` a module above them reads: it would get bare codes."""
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
def _weights_read_by(kind: type) -> frozenset[str]:
    """Each `x` for which the class's methods have `.x.weight`, as Mamba's and T5's do."""
    if kind.__module__.startswith(("peft.", "transformers.modeling_utils", "transformers.generation")):
        return frozenset()
    names = set()
    for method_name, method in vars(kind).items():
        function = inspect.unwrap(method.fget if isinstance(method, property) and method.fget else method)
        if not inspect.isfunction(function) or set(method_name.split("_")) & set(_SET_UP_WORDS):
            continue
        steps = [step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG"]
        reads = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
        for owner, read, then in zip(reads, reads[1:], reads[2:], strict=False):
            if owner and read == "weight" and then not in _HARMLESS_READS:
                names.add(owner)
    return frozenset(names)
