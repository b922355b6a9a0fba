"""Drafts that need no model: what followed the row's latest tokens before, in its own text or in a sibling's."""

from collections import defaultdict

from ..requests import Request

_MATCHED = (12, 6, 3, 2)  # A longer match is tried first.


class Lookup:
    """Searches the requests of one rollout. Tokens are held as characters, so that `str.rfind` does the search."""

    def __init__(self) -> None:
        self._prompts: dict[tuple[int, ...], str] = {}
        self._completions: dict[tuple[int, ...], dict[Request, str]] = defaultdict(dict)

    def add(self, request: Request) -> None:
        """Follow a request. Its text still serves its siblings once it has ended."""
        if request.prompt not in self._prompts:
            self._prompts[request.prompt] = "".join(map(chr, request.prompt))
        self._completions[request.prompt].setdefault(request, "")

    def draft(self, request: Request, length: int) -> list[int]:
        """Return up to `length` tokens that may come next."""
        prompt, completions = self._prompts[request.prompt], self._completions[request.prompt]
        opening = prompt[-_MATCHED[0] :]  # A match may begin in the prompt.
        for sibling, text in completions.items():
            completions[sibling] = text + "".join(map(chr, sibling.token_ids[len(text) :]))
        own = opening + completions[request]
        texts = [own, *(opening + text for sibling, text in completions.items() if sibling is not request), prompt]
        for size in _MATCHED:
            latest = own[-size:]
            starts = ((text, text.rfind(latest, 0, len(text) - 1)) for text in texts)
            drafts = (text[start + len(latest) :][:length] for text, start in starts if start >= 0)
            if best := max(drafts, key=len, default=""):
                return list(map(ord, best))
        return []
