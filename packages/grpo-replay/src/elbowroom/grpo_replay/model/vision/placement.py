"""Putting image features in the place of their tokens, in a forward pass with any layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ...types import Images
from ..architecture import attention_window, unwrapped
from ..towers import language_model


@dataclass(frozen=True, eq=False)
class PlacedImages:
    """A sequence's images as its language model reads them.

    Attributes:
        features: [inputs, image tokens, width]. The first input replaces embeddings, and Qwen3-VL adds the others to
            the outputs of its first layers.
        is_image: Whether each of its tokens is an image's, on the host.
        positions: Their positions on three axes, [3, tokens], or None where they are simply counted.
        shift: A later token's position, less its place in the sequence.
        two_way: The runs of tokens that see each other in both directions.
    """

    features: Tensor
    is_image: Tensor
    positions: Tensor | None
    shift: int
    two_way: tuple[range, ...]

    def two_way_in(self, places: range) -> list[range]:
        """Return the two-way runs among some places, counted from the first of those."""
        return [range(run.start - places.start, run.stop - places.start) for run in self.two_way if run.start in places]


Run = tuple[PlacedImages | None, range]  # These are some consecutive places of a sequence that has these images.


def place_images(model: Any, token_ids: Sequence[int], images: Sequence[Images], features: Tensor) -> PlacedImages:
    """Work out where the features of a sequence's images go, and the positions of its tokens."""
    base, ids = unwrapped(model), torch.tensor(token_ids)
    is_image, positions, shift, two_way = ids == base.config.image_token_id, None, 0, []
    if int(is_image.sum()) != features.shape[1] or is_image[-1]:
        raise InputError(
            f"A sequence has {int(is_image.sum())} image tokens for {features.shape[1]} features, or ends with one. "
            "Its processor must be the model's own."
        )
    if images[0].grids:
        grids = torch.tensor([grid for part in images for grid in part.grids])
        found, _ = base.model.get_rope_index(ids[None], mm_token_type_ids=is_image[None].int(), image_grid_thw=grids)
        positions, shift = found[:, 0], int(found.max()) + 1 - len(ids)
    if base.config.model_type == "gemma3":
        end = 0
        for is_run, tokens in groupby(is_image.tolist()):
            run = range(end, end := end + len(list(tokens)))
            two_way += [run] if is_run else []
        if 2 * max(map(len, two_way)) > (attention_window(model) or 2 * len(ids)):
            raise InputError("An image has more tokens than half of this model's sliding window.")
    return PlacedImages(features, is_image, positions, shift, tuple(two_way))


@contextmanager
def image_inputs(model: Any, rows: Sequence[Sequence[Run]], makes_mask: bool) -> Iterator[dict[str, Any]]:
    """Give the next forward pass its images, and yield the keywords to add to it. With no images, do nothing.

    Args:
        model: The model.
        rows: The runs that each row of the forward pass is made of.
        makes_mask: Whether the model makes its own attention mask, which is not so with our attention.
    """
    shown = [images for row in rows for images, _ in row if images is not None]
    if not shown:
        yield {}
        return
    device, keywords = model.device, {}
    is_image = torch.stack([torch.cat([_is_image(*run) for run in row]) for row in rows]).to(device)
    parts = [_features(images, places) for row in rows for images, places in row if images is not None]
    if shown[0].positions is not None:
        by_row = [torch.cat([_positions(*run) for run in row], 1) for row in rows]
        keywords["position_ids"] = torch.stack(by_row, 1).to(device)
    if not (parts := [part for part in parts if part.shape[1]]):
        yield keywords
        return
    if shown[0].two_way and makes_mask:
        keywords["token_type_ids"] = is_image.long()

    def substitute(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = given["inputs_embeds"]
        first, *deeper = torch.cat([part.to(embeddings.device, embeddings.dtype) for part in parts], 1)
        mask = is_image.to(embeddings.device)
        given = given | {"inputs_embeds": embeddings.masked_scatter(mask[..., None], first)}
        return args, given | ({"visual_pos_masks": mask, "deepstack_visual_embeds": deeper} if deeper else {})

    with language_model(model).register_forward_pre_hook(substitute, with_kwargs=True):
        yield keywords


def _is_image(images: PlacedImages | None, places: range) -> Tensor:
    result = torch.zeros(len(places), dtype=torch.bool)
    if images is not None:
        known = images.is_image[places.start : places.stop]
        result[: len(known)] = known
    return result


def _features(images: PlacedImages, places: range) -> Tensor:
    start, stop = (int(images.is_image[:place].sum()) for place in (places.start, places.stop))
    return images.features[:, start:stop]


def _positions(images: PlacedImages | None, places: range) -> Tensor:
    result = torch.arange(places.start, places.stop).repeat(3, 1)
    if images is not None and images.positions is not None:
        known = images.positions[:, places.start : places.stop]
        result += images.shift
        result[:, : known.shape[1]] = known
    return result
