"""Turning pictures into a vision model's tokens and pixel tensors, with its transformers processor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

from ..errors import InputError
from ..types import Images
from .escaping import CUT
from .pictures import digest_of

_QWEN = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}
_QWEN |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen3VLProcessor")
# SmolVLM 2's own processor differs only for video, and needs another package for that.
PROCESSORS = {"idefics3": "Idefics3Processor", "smolvlm": "Idefics3Processor", "gemma3": "Gemma3Processor", **_QWEN}
_TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MARKER_TOKENS = 10  # At most this many tokens mark the start and the end of a tile.


class ImageSize(NamedTuple):
    """What some pictures become.

    Attributes:
        tokens: An upper bound on their tokens in the prompt.
        patches: The vision tower's tokens.
        attended: The most patches that attend to each other: those of a tile, or of a whole picture.
        pixels: The pixels of the pictures as they are given.
    """

    tokens: int = 0
    patches: int = 0
    attended: int = 0
    pixels: int = 0


class ImageReader:
    """Processes pictures for one model. Nothing is loaded before the first picture.

    Args:
        config: The model's config, whose type is in `PROCESSORS`.
        tokenizer: The run's tokenizer.
        processor: The user's processor, or None.
        load: Returns the checkpoint's image processor and its chat template for images, which may be None.
    """

    def __init__(self, config: Any, tokenizer: Any, processor: Any, load: Callable[[], tuple[Any, Any]]) -> None:
        self.config, self._tokenizer, self._given, self._load = config, tokenizer, processor, load

    @cached_property
    def processor(self) -> Any:
        if self._given is not None:
            return self._given
        config, (image_processor, chat_template) = self.config, self._load()
        chat_template = chat_template or self._tokenizer.chat_template
        options = {"image_processor": image_processor, "tokenizer": self._tokenizer, "chat_template": chat_template}
        if config.model_type == "gemma3":
            options["image_seq_length"] = config.mm_tokens_per_image
        elif config.model_type not in _QWEN:
            options["image_seq_len"] = self._tile_patches // config.scale_factor**2
        return without_video(getattr(import_module("transformers"), PROCESSORS[config.model_type]))(**options)

    @property
    def placeholder(self) -> str:
        """The text that a chat template writes for an image."""
        return str(self.processor.image_token)

    def size_of(self, pictures: Sequence[Any]) -> ImageSize:
        """Work out what pictures would become, from their sizes alone."""
        processor, sizes = self.processor, []
        for picture in pictures:
            if self.config.model_type == "gemma3":
                sizes.append((self.config.mm_tokens_per_image + _MARKER_TOKENS, self._tile_patches, self._tile_patches))
                continue
            try:
                found = processor.image_processor.get_number_of_image_patches(picture.height, picture.width, {})
            except ValueError as error:  # Qwen's refuses a very narrow picture.
                raise InputError(f"The processor refuses an image: {error}.") from None
            if self.config.model_type in _QWEN:
                sizes.append((found // processor.image_processor.merge_size**2, found, found))
            else:
                tiles, patches = found[1] * found[2] + 1, processor.image_seq_len * self.config.scale_factor**2
                sizes.append((tiles * (processor.image_seq_len + _MARKER_TOKENS), tiles * patches, patches))
        tokens, patches, attended = zip(*sizes, strict=True)
        return ImageSize(sum(tokens), sum(patches), max(attended), sum(p.width * p.height for p in pictures))

    def read(self, text: str, pictures: Sequence[Any]) -> tuple[list[int], Images]:
        """Return the tokens of a rendered chat, with each placeholder expanded, and its images."""
        # A processor tokenizes the text whole, so a space has to break up any control token in it.
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            output = self.processor(text=[text.replace(CUT, " ")], images=[list(pictures)], **options)
        except ValueError as error:
            raise InputError(f"The processor refuses an image: {error}") from error
        pixels = {name: value for name, value in output.items() if name not in _TOKEN_KEYS}
        if "pixel_attention_mask" in pixels:  # It comes as int64, which is most of the pixels' own size.
            pixels["pixel_attention_mask"] = pixels["pixel_attention_mask"].bool()
        grids = tuple(map(tuple, pixels["image_grid_thw"].tolist())) if "image_grid_thw" in pixels else ()
        return output["input_ids"][0].tolist(), Images(digest_of(pictures), tuple(pictures), grids, pixels)

    def pixels_of(self, images: Images) -> dict[str, Any]:
        """Return the tower's inputs. They are made again for images from a checkpoint, another rank or replay."""
        return images.pixels or self.read(self.placeholder * len(images.pictures), images.pictures)[1].pixels or {}

    @property
    def _tile_patches(self) -> int:
        return int(self.config.vision_config.image_size // self.config.vision_config.patch_size) ** 2


def without_video(processor_class: Any) -> Any:
    """Return a subclass that has no video processor, as those need torchvision."""
    names = [name for name in processor_class.get_attributes() if name != "video_processor"]
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: names)})
