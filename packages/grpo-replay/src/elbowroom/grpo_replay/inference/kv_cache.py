"""The paged KV cache: one pool of pages for each attention layer. It does not know who holds them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .capacity import PAGE, Capacity, Window


@dataclass(frozen=True, eq=False)
class LayerShape:
    """What one attention layer caches. Layers that read the same keys, as in Gemma 4, have the same object."""

    window: Window
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


class LayerShapes(list[LayerShape]):
    """The attention layers of a model, in the order in which it calls them."""

    def __init__(self, calls: Sequence[tuple[Tensor, Tensor, Window]]) -> None:
        """Take the shapes from each call's keys and values, [rows, heads, tokens, width], and its window."""
        shapes: dict[tuple[int, int, Window], LayerShape] = {}
        for key, value, window in calls:
            shape = LayerShape(window, key.shape[1], key.shape[3], value.shape[3], value.dtype, value.device)
            self.append(shapes.setdefault((id(key), id(value), window), shape))

    def token_bytes(self) -> dict[Window, int]:
        """Return the size of one token in all layers that have a window, by window."""
        sizes: Counter[Window] = Counter()
        for shape in dict.fromkeys(self):
            sizes[shape.window] += shape.token_bytes
        return dict(sizes)


class Pool(NamedTuple):
    """One layer's keys and values, [heads, pages, tokens of a page, width]. A page is not cleared before its use."""

    keys: Tensor
    values: Tensor

    def write(self, pages: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Store keys and values of [heads, tokens, width] at each token's page and offset."""
        self.keys[:, pages, offsets] = key
        self.values[:, pages, offsets] = value


def allocate_pools(shapes: LayerShapes, capacity: Capacity, keys_by_width: bool) -> list[Pool]:
    """Return a pool for each layer. With `keys_by_width`, a page of keys lies in memory as [width, tokens]."""
    # Each device gets one allocation, which is given back whole.
    distinct = list(dict.fromkeys(shapes))
    sizes = {shape: (capacity.pages[shape.window] + 1) * PAGE * shape.token_bytes for shape in distinct}
    pools = {}
    for device in {shape.device for shape in distinct}:
        here = [shape for shape in distinct if shape.device == device]
        memory = torch.empty(sum(sizes[shape] for shape in here), dtype=torch.uint8, device=device)
        for shape, part in zip(here, memory.split([sizes[shape] for shape in here]), strict=True):
            pages, elements = (shape.heads, capacity.pages[shape.window] + 1), part.view(shape.dtype)
            keys, values = elements.tensor_split([pages[0] * pages[1] * PAGE * shape.key_width])
            keys = keys.view(*pages, -1, PAGE).mT if keys_by_width else keys.view(*pages, PAGE, -1)
            pools[shape] = Pool(keys, values.view(*pages, PAGE, -1))
    return [pools[shape] for shape in shapes]
