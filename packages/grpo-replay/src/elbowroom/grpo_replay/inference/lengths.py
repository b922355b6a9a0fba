"""How long a completion may be."""

import logging

from ..errors import InputError

logger = logging.getLogger(__name__)


class Lengths:
    def __init__(self, wanted: int | None, context: int | None) -> None:
        if wanted is None and context is None:
            raise InputError("This model has no context limit, so `max_completion_length` must be set.")
        self._wanted, self._context = wanted, context
        self._said_context_is_short = False

    def room_after(self, prompt_length: int) -> int:
        wanted = self._wanted
        if self._context is None:
            assert wanted is not None
            return wanted
        room = self._context - prompt_length
        if room < 1:
            raise InputError(f"A prompt of {prompt_length} tokens fills the model's context of {self._context}.")
        if wanted is not None and room < wanted and not self._said_context_is_short:
            self._said_context_is_short = True
            logger.warning("Completions end where the model's context of %d tokens does.", self._context)
        return min(room, wanted or room)
