"""Telling a reasoning model's thinking from its answer."""

# How thinking opens and closes: in most models, and in Mistral's, gpt-oss, Gemma 4, Seed-OSS and Cohere's.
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
    """A completion that knows its `answer`, which is what follows its thinking.

    Its text may not show that: the prompt may have opened the thinking, and special tokens are not decoded.
    """

    answer = ""


def ends_in_thinking(text: str) -> bool:
    return any(text.rfind(opening) > text.rfind(closing) for opening, closing in _MARKERS)


def opened_thinking(prompt_end: str) -> str:
    """The marker that a prompt ends with, or nothing. One further back may be part of an instruction."""
    return next((opening for opening, _ in _MARKERS if prompt_end.rstrip().endswith(opening)), "")


def after_thinking(text: str) -> str:
    """What a completion says after its thinking. That is nothing if the thinking does not end."""
    if isinstance(text, TextWithThinking):
        return text.answer
    if ends_in_thinking(text):
        return ""
    for _, closing in _MARKERS:
        text = text.rpartition(closing)[2]
    return text
