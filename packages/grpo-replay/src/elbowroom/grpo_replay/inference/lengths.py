"""The limit on a completion's length."""

import logging

from ..errors import InputError

logger = logging.getLogger(__name__)


class CompletionLimit:
    """The user's `max_completion_length` and the model's context length, of which one may be None."""

    def __init__(self, wanted: int | None, context: int | None) -> None:
        if wanted is None and context is None:
            raise InputError("This model has no context limit, so `max_completion_length` must be set.")
        self._wanted, self._context, self._has_warned = wanted, context, False

    def room_after(self, prompt_length: int) -> int:
        """Return the most tokens that may follow a prompt. Warn once if the context is what limits them."""
        if self._context is None:
            assert self._wanted is not None
            return self._wanted
        room = self._context - prompt_length
        if room < 1:
            raise InputError(f"A prompt of {prompt_length} tokens fills the model's context of {self._context}.")
        if self._wanted is not None and room < self._wanted and not self._has_warned:
            self._has_warned = True
            logger.warning("Completions end where the model's context of %d tokens does.", self._context)
        return min(room, self._wanted or room)
