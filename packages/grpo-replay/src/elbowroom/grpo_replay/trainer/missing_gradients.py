"""Noticing trainable weights that a step's loss did not reach."""

import logging
import re
from collections import defaultdict

from torch import nn

logger = logging.getLogger(__name__)

# The list of a layer's experts, one of its members, and the weight within that.
_IN_AN_EXPERT = re.compile(r"(.*experts)\.(?:expert_)?\d+(\..*)")
_MOST_NAMED = 3


class GradientWatch:
    """Warns, once for each, of trainable weights that get no gradient in a step that has a loss."""

    def __init__(self, model: nn.Module) -> None:
        self._groups = _groups_to_reach(model)

    def check(self) -> None:
        """Call it once the step's gradients are complete."""
        missed = [name for name, group in self._groups.items() if _is_missed(group)]
        if not missed:
            return
        for name in missed:
            del self._groups[name]
        logger.warning(
            "This step had a loss, but %d trainable weights got no gradient, so they are not being trained: %s. "
            "Either the model does not use them for text, and they can be frozen, or something cuts their gradient "
            "off, such as a kernel with no backward, a `detach` or `no_grad`, or reentrant checkpointing.",
            len(missed),
            ", ".join(missed[:_MOST_NAMED]) + (", ..." if missed[_MOST_NAMED:] else ""),
        )


def _is_missed(group: list[nn.Parameter]) -> bool:
    return all(weight.requires_grad and weight.grad is None for weight in group)


def _groups_to_reach(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Each group should get a gradient in at least one member.

    A weight is a group of its own. But a router may pass any one expert over, so a weight of all of a layer's
    experts is one group. Where only some experts train, none of them need be chosen.
    """
    groups: dict[str, list[nn.Parameter]] = defaultdict(list)
    sizes: dict[str, int] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            if parts := _IN_AN_EXPERT.fullmatch(name):
                name = f"{parts[1]}.*{parts[2]}"
                sizes[name] = len(list(model.get_submodule(parts[1]).children()))
            groups[name].append(weight)
    return {name: group for name, group in groups.items() if len(group) == sizes.get(name, 1)}
