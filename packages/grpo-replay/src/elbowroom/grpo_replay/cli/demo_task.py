"""The demo's task: pick the one word of three that is in a category, and say only that word."""

import random
import re
from collections.abc import Sequence
from typing import Any

from ..data.rows import text_of

_WORDS = {
    "an animal": "tiger horse rabbit monkey wolf sheep lion goat fox bear dog cat cow elephant deer pig",
    "a fruit": "apple banana lemon cherry mango grape pear peach plum melon strawberry pineapple",
    "a color": "red blue green yellow purple pink brown black white gray",
    "a country": "France Japan Brazil Canada Egypt India Spain Mexico Italy Kenya China Germany",
    "a vehicle": "car truck bus train bicycle boat tractor airplane van motorcycle",
    "a job": "doctor teacher farmer lawyer nurse pilot baker dentist plumber chef",
}
_CHOICES = 3


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    """Return `count` rows. No two have the same set of words, so any of them can be held out."""
    rng = random.Random(seed)
    rows: dict[frozenset[str], dict[str, Any]] = {}
    while len(rows) < count:
        categories = rng.sample(list(_WORDS), _CHOICES)
        words = [rng.choice(_WORDS[category].split()) for category in categories]
        asked = rng.randrange(_CHOICES)
        question = f"Which is {categories[asked]}: {', '.join(words[:-1])} or {words[-1]}?"
        prompt = [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": question}]
        rows[frozenset(words)] = {"prompt": prompt, "answer": words[asked], "choices": words}
    return list(rows.values())


def right_word(
    completions: Sequence[Any], answer: Sequence[str], choices: Sequence[Sequence[str]], **_: Any
) -> list[float]:
    """Score 1 for the right word alone, and 0 if it is missing or another of the choices is named.

    Each extra word lowers the reward. Right answers of different lengths then still differ in reward, so the model
    does not get stuck on full sentences with no signal to shorten them.
    """
    rewards = []
    for completion, right, offered in zip(completions, answer, choices, strict=True):
        said = re.findall(r"\w+", text_of(completion).lower())
        named = {word for word in offered if word.lower() in said}
        rewards.append(1 / len(said) if named == {right} else 0.0)
    return rewards
