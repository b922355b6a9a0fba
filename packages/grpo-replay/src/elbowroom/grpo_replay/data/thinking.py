"""Telling a reasoning model's thinking from its answer."""

# How thinking opens and closes: in most models, in Mistral's, in gpt-oss, and in Gemma 4.
_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis", "<|channel|>final"),
    ("<|channel>thought", "<channel|>"),
)


class UnfinishedThinking(str):
    """A completion that ends while the model is thinking.

    Its text may not show that: the prompt may have opened the thinking, and special tokens are not decoded.
    """


def ends_in_thinking(text: str) -> bool:
    return any(text.rfind(opening) > text.rfind(closing) for opening, closing in _MARKERS)


def opened_thinking(prompt_end: str) -> str:
    """The marker that a prompt ends with, or nothing. One further back may be part of an instruction."""
    return next((opening for opening, _ in _MARKERS if prompt_end.rstrip().endswith(opening)), "")


def after_thinking(text: str) -> str:
    """What a completion says after its thinking. That is nothing if the thinking does not end."""
    if isinstance(text, UnfinishedThinking) or ends_in_thinking(text):
        return ""
    for _, closing in _MARKERS:
        text = text.rpartition(closing)[2]
    return text
