"""The demo's task: pick the word of a kind out of three, and say that word alone."""

import random
import re
from collections.abc import Sequence
from typing import Any

from ..data.prompts import text_of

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
    """No two have the same set of words, so any of them can be held out."""
    rng = random.Random(seed)
    rows: dict[frozenset[str], dict[str, Any]] = {}
    while len(rows) < count:
        kinds = rng.sample(list(_WORDS), _CHOICES)
        words = [rng.choice(_WORDS[kind].split()) for kind in kinds]
        asked = rng.randrange(_CHOICES)
        question = f"Which is {kinds[asked]}: {', '.join(words[:-1])} or {words[-1]}?"
        prompt = [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": question}]
        rows[frozenset(words)] = {"prompt": prompt, "answer": words[asked], "choices": words}
    return list(rows.values())


def right_word(
    completions: Sequence[Any], answer: Sequence[str], choices: Sequence[Sequence[str]], **_: Any
) -> list[float]:
    """1 for the right word alone. 0 without it, or with another of the choices.

    In between, each extra word costs something. So right answers of different lengths still differ in
    reward, and the model does not settle on whole sentences with no signal left to shorten them.
    """
    rewards = []
    for completion, right, offered in zip(completions, answer, choices, strict=True):
        said = re.findall(r"\w+", text_of(completion).lower())
        named = {word for word in offered if word.lower() in said}
        rewards.append(len(said) ** -0.5 if named == {right} else 0.0)
    return rewards
