"""A model's stack of layers, and which parameters lie below a point in it."""

import re
from typing import Any

from torch import Tensor, nn

from .backbone import decoder_of

# Modules are not registered in their order of use: OPT's last norm comes before the stack, and BART's first after it.
_FEEDS_THE_STACK = re.compile(r"emb(?!ed_out|edding_norm)|project_in")
_FOLLOWS_THE_STACK = re.compile(r"final|_out|_f$|^norm$|head")


def parameters_below(model: nn.Module, count: int, pattern: str | None) -> tuple[list[Tensor], list[Tensor]]:
    """Those of the first `count` layers and of what feeds them, and those of the rest. A tied one is in both."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stack = _find_stack(modules) if pattern is None else _match_stack(modules, pattern)
    layers = [name for name, _ in modules[stack].named_children()]
    if isinstance(count, bool) or not isinstance(count, int) or not 0 <= count <= len(layers):
        raise ValueError(f"`num_shared_layers` must be from 0 to the {len(layers)} layers of {stack}, not {count!r}.")
    inside, parent = (f"{path}." if path else "" for path in (stack, stack.rpartition(".")[0]))
    below: list[Tensor] = []
    above: list[Tensor] = []
    is_past = False
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.startswith(inside):
            is_past, is_below = True, name.removeprefix(inside).partition(".")[0] in layers[:count]
        elif name.startswith(parent):
            own = name.removeprefix(parent).partition(".")[0]
            feeds = isinstance(modules.get(parent + own), nn.Embedding) or _FEEDS_THE_STACK.search(own)
            is_below = bool(feeds) or not (is_past or _FOLLOWS_THE_STACK.search(own))
        else:
            is_below = not is_past and "head" not in name
        (below if is_below else above).append(parameter)
    return below, above


def _find_stack(modules: dict[str, Any]) -> str:
    """The decoder's largest list of modules."""
    outermost = next((each for each in modules.values() if hasattr(type(each), "get_decoder")), None)
    inside = set((modules[""] if outermost is None else decoder_of(outermost)).modules())
    sizes = {
        name: sum(each.numel() for each in module.parameters())
        for name, module in modules.items()
        if isinstance(module, nn.ModuleList | nn.Sequential) and module in inside
    }
    if not sizes:
        raise ValueError('The model\'s layers were not found. Give a `pattern`, such as "model.layers.{layer}".')
    return max(sizes, key=sizes.__getitem__)


def _match_stack(modules: dict[str, Any], pattern: str) -> str:
    start, marker, _ = pattern.partition("{layer}")
    first = f".{start.lstrip('.')}0"
    for name in modules if marker and start.endswith(".") else ():
        if f".{name}".endswith(first):
            return name.removesuffix(".0")
    found = sorted({name[:-1] + "{layer}" for name in modules if name.endswith(".0")}, key=len)[:3]
    raise ValueError(f"The pattern {pattern!r} matches no layers. The model has {', '.join(found) or 'none'}.")
