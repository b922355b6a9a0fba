"""The memory that images take: in the vision tower, as features, and as pictures and pixels on the host."""

from dataclasses import dataclass
from typing import Any

from ..data.image_reader import ImageSize
from ..model.architecture import unwrapped
from ..model.private_api import attention_implementation
from ..model.towers import tower_weights
from ..model.vision.encoder import TILES

_PROCESSING_COPIES = 5  # A processor holds the pixels this many times over while it resizes, scales and pads them.


@dataclass(frozen=True)
class TowerProfile:
    """The sizes of a vision tower. Widths are in elements.

    Attributes:
        is_tiled: Whether it takes tiles of one size, several at once, and not whole pictures.
        mlp_tensors: The tensors of `inner_width` that a layer's MLP saves for backward.
        eager_heads: The heads whose scores are held. It is 0 where attention is fused.
        patch_values: The numbers in one patch of the processor's output.
        feature_width: The width of all features of one image token.
    """

    trains: bool
    is_tiled: bool
    layers: int
    width: int
    inner_width: int
    mlp_tensors: int
    eager_heads: int
    patch_values: int
    feature_width: int

    def forward_bytes(self, size: ImageSize, is_gpu: bool, itemsize: int) -> int:
        """Return the peak of encoding one piece with no gradient."""
        per_patch = 3 * self.inner_width + 10 * self.width + self.patch_values
        return self._piece(size, is_gpu) * (per_patch * itemsize + 2 * self._scores(size))

    def backward_bytes(self, size: ImageSize, is_gpu: bool, itemsize: int, checkpoints: bool) -> int:
        """Return the peak of one piece's forward and backward."""
        layer = (self.mlp_tensors * self.inner_width + 10 * self.width) * itemsize + 2 * self._scores(size)
        saved = self.layers * self.width * 4 + layer if checkpoints else self.layers * layer
        return self._piece(size, is_gpu) * saved + self.forward_bytes(size, is_gpu, itemsize)

    def feature_bytes(self, size: ImageSize) -> int:
        return 4 * size.tokens * self.feature_width

    def pixel_bytes(self, size: ImageSize) -> int:
        """Return the size of the processor's output, with a mask of one byte for each pixel."""
        return size.patches * self.patch_values * 13 // 3

    def processing_bytes(self, size: ImageSize) -> int:
        return _PROCESSING_COPIES * self.pixel_bytes(size) + 16 * size.pixels

    def _piece(self, size: ImageSize, is_gpu: bool) -> int:
        return min(size.attended * (TILES["cuda" if is_gpu else "cpu"] if self.is_tiled else 1), size.patches)

    def _scores(self, size: ImageSize) -> int:
        """Return the bytes of one patch's attention scores in a layer, where they are held."""
        return 4 * size.attended * self.eager_heads


def profile_tower(model: Any) -> TowerProfile:
    """Read a tower's sizes from its config, under the names that each family has for them."""
    config, text = unwrapped(model).config.vision_config, unwrapped(model).config.get_text_config()
    is_tiled, width = not hasattr(config, "depth"), getattr(config, "embed_dim", config.hidden_size)
    heads = config.num_attention_heads if is_tiled else config.num_heads
    return TowerProfile(
        trains=any(weight.requires_grad for weight in tower_weights(model)),
        is_tiled=is_tiled,
        layers=config.num_hidden_layers if is_tiled else config.depth,
        width=width,
        inner_width=getattr(config, "intermediate_size", None) or int(width * config.mlp_ratio),
        mlp_tensors=4 if config.hidden_act == "silu" else 2,
        eager_heads=heads if attention_implementation(config) == "eager" else 0,
        patch_values=3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1),
        feature_width=text.hidden_size * (1 + len(getattr(config, "deepstack_visual_indexes", None) or ())),
    )
