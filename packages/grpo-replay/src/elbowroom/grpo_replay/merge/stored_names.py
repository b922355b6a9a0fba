"""Finding a model's weights in its checkpoint. transformers renames some as it loads them, and stacks experts."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.private_api import in_checkpoint_layout


class StoredNames:
    """Maps the weights of a meta `model` to the tensors of a checkpoint that has these names."""

    def __init__(self, model: Any, stored: Collection[str]) -> None:
        self._model, self._stored = model, stored

    def split(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Return a weight's values under their stored names and in their stored shapes, or nothing if it is absent."""
        if name in self._stored:
            return {name: values}
        prefix = f"{self._model.base_model_prefix}."
        for parts in ({name: values}, in_checkpoint_layout(self._model, {name: values})):
            for renamed in (parts, {part.removeprefix(prefix): piece for part, piece in parts.items()}):
                if all(part in self._stored for part in renamed):
                    return renamed
        return {}

    def of(self, name: str) -> list[str]:
        """Return the names of the tensors that hold a weight."""
        return list(self.split(name, self._like(name)))

    def required(self, name: str) -> list[str]:
        if not (names := self.of(name)):
            raise InputError(f"The adapter changes {name}, which is not among the base checkpoint's tensors.")
        return names

    def unchanged(self, name: str) -> str | None:
        """Return a weight's stored name if that is all that differs, and None if it is split or rearranged."""
        parts = self.split(name, values := self._like(name))
        return next((part for part, piece in parts.items() if piece is values), None)

    def new(self, name: str) -> str:
        """Return the name to store a weight under that the checkpoint lacks."""
        return next(iter(in_checkpoint_layout(self._model, {name: self._like(name)})))

    def _like(self, name: str) -> Tensor:
        return torch.empty_like(self._model.get_parameter_or_buffer(name))
