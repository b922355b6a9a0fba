"""Separating a reasoning model's thinking from its answer."""

# These open and close thinking in most models, and then in Mistral's, gpt-oss, Gemma 4, Seed-OSS and Cohere's.
_MARKERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis", "<|channel|>final"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)


class TextWithThinking(str):
    """A completion whose `answer` is the text that follows its thinking.

    The completion's text may not show where that is. The prompt may open the thinking, and special tokens are skipped.
    """

    answer = ""


def opened_thinking(prompt_end: str) -> str:
    """Return the opening marker that a prompt ends with, or "". An earlier one may be part of an instruction."""
    return next((opening for opening, _ in _MARKERS if prompt_end.rstrip().endswith(opening)), "")


def after_thinking(text: str) -> str:
    """Return what a completion says after its thinking, or "" if the thinking never ends."""
    if isinstance(text, TextWithThinking):
        return text.answer
    if any(text.rfind(opening) > text.rfind(closing) for opening, closing in _MARKERS):
        return ""
    for _, closing in _MARKERS:
        text = text.rpartition(closing)[2]
    return text
