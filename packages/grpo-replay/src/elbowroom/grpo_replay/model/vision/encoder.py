"""Running the vision tower: once for a prompt's images, whatever reads them, and a few tiles at a time.

The language model gets the features as constants. If the tower trains, their gradient is summed over a group's
micro-batches, and then each piece runs again for its backward. So only one piece's activations are ever held.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...data.image_reader import ImageReader
from ...types import Images
from ..architecture import unwrapped
from ..forward.linear import fast_linear_layers
from ..hardware import Hardware
from ..overrides import training_without_dropout
from ..towers import tower_weights

# The tower takes this many tiles at once. On a CPU, one tile's patches already run at full speed.
TILES = {"cpu": 1, "cuda": 8}


class ImageEncoder:
    """The vision tower of one policy. Dropout is off in it, so that a backward repeats the forward that was used.

    Attributes:
        trains: Whether the run trains the tower. If so, features hold only for the version that made them.
    """

    def __init__(self, model: Any, hardware: Hardware, reader: ImageReader, trains: bool | None = None) -> None:
        self._model, self._hardware, self.reader = model, hardware, reader
        self.trains = any(weight.requires_grad for weight in tower_weights(model)) if trains is None else trains
        self._for_reference: dict[Images, Images] | None = None
        self._leaves: dict[Images, Tensor] = {}  # These features collect their gradient.

    def for_clone(self, model: Any) -> "ImageEncoder":
        return ImageEncoder(model, self._hardware, self.reader, self.trains)

    def has_features(self, images: Images, version: int) -> bool:
        return images.features is not None and (not self.trains or images.version == version)

    def features(self, images: Images, version: int, training: bool = False) -> Tensor:
        """Return the features of some images under this version of the weights. With `training`, call `backward`."""
        if training and images in self._leaves:
            return self._leaves[images]
        if self._for_reference is not None and self.trains:
            images = self._for_reference.setdefault(images, replace(images, features=None))
        features: Tensor = images.features
        if not self.has_features(images, version):
            with self._running(), torch.no_grad():
                features = torch.cat([self._encode(piece).cpu() for piece in self._pieces(images)], 1)
            images.features, images.version = features, version
        if not self.trains:
            images.pixels = None
        elif training:  # Gradients from several micro-batches add up in float32.
            features = self._leaves[images] = features.to(self._model.device, torch.float32, copy=True).requires_grad_()
        return features

    def backward(self, unfinished: Collection[Images], context: AbstractContextManager[Any]) -> None:
        """Pass the features' gradients through the tower, apart from `unfinished` ones. Pieces run in `context`."""
        for images in [images for images in self._leaves if images not in unfinished]:
            gradient, end = self._leaves.pop(images).grad, 0
            for piece in self._pieces(images) if gradient is not None else ():
                with context, self._running(), torch.enable_grad():
                    features = self._encode(piece)
                    assert gradient is not None
                    features.backward(gradient[:, end : (end := end + features.shape[1])].to(features))

    def clear_gradients(self) -> None:
        self._leaves.clear()

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Inside, the weights are not the policy's, so the features of a tower that trains are kept apart."""
        self._for_reference = {}
        try:
            yield
        finally:
            self._for_reference = None

    @contextmanager
    def _running(self) -> Iterator[None]:
        fast = nullcontext() if self._hardware.ranks.is_sharded else fast_linear_layers(self._model)
        with training_without_dropout(self._model), fast:
            yield

    def _pieces(self, images: Images) -> Iterator[dict[str, Tensor]]:
        """Cut the tower's inputs into pieces that do not attend to each other: pictures, or runs of tiles."""
        pixels = self.reader.pixels_of(images)
        if (grids := pixels.get("image_grid_thw")) is not None:
            for patches, grid in zip(pixels["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
                yield {"pixel_values": patches, "image_grid_thw": grid[None]}
            return
        axis, size = pixels["pixel_values"].dim() - 4, TILES.get(self._model.device.type, 1)
        names = [name for name in ("pixel_values", "pixel_attention_mask") if name in pixels]
        for values in zip(*(pixels[name].split(size, axis) for name in names), strict=True):
            yield dict(zip(names, values, strict=True))

    def _encode(self, piece: dict[str, Tensor]) -> Tensor:
        """Return a piece's features, [inputs of the language model, image tokens, width]."""
        inputs = {name: value.to(self._model.device) for name, value in piece.items()}
        with self._hardware.autocast():
            output = unwrapped(self._model).model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        # Versions of transformers give a tensor, or one for each picture.
        return torch.stack([(v if isinstance(v, Tensor) else torch.cat(list(v))).flatten(0, -2) for v in layers])
