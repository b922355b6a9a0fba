"""`numeric_answer` on answers as models write them, and `math_answer`."""

import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from elbowroom.grpo_replay.data.prompts import PromptCodec
from elbowroom.grpo_replay.rewards import math_answer, numeric_answer


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"\boxed{\frac{1}{2}}", 0.5, 2),
        (r"\boxed{-\dfrac34}", "-3/4", 34),
        (r"\boxed{2\frac{1}{2}}", 2.5, 0.5),
        (r"\boxed{1{,}000}", 1000, 0),
        (r"\boxed{72} clips in 2 months", 72, 2),
        (r"\boxed{3}, no: \boxed{x = 4 \text{ cm}^2}", 4, 3),
        (r"\boxed{6.6 \times 10^{-34}}", 6.6e-34, -34),
        (r"\boxed{90^\circ}", 90, 0),
        (r"\boxed{50\%}", 50, 0.5),
        ("25 m^2", 25, 2),
        ("\u20135", -5, 5),
        (r"-\$5", -5, 5),
        ("<think>try 42</think> 7", 7, 42),
        ("0.125", "0,125", 125),
        ("0", 0, 6.6e-34),
        ("125", 125, "0,125"),
        (r"\boxed{1 / 2}", 0.5, 2),
        ("2\u00bd", 2.5, 2),
        ("3\u00d710\u2078", 3e8, 10),
        ("In all:\n- 72 dollars", 72, -72),
        (r"\boxed{x_1 \approx \boldsymbol{3.14}\quad\Omega}", 3.14, 1),
        (r"\boxed{x = 3 + 4 = 7}", 7, 4),
        (r"\boxed{2.9 \times 10^{-6}}", 2.9e-6, 2e-6),
    ],
)
def test_the_number_that_a_completion_means(text, right, wrong):
    assert numeric_answer([text, text], answer=[right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "<think>try 2 and then",
        r"<think>\boxed{2}</think> no idea",
        r"\boxed{\sqrt{2}}",
        r"\boxed{2\pi}",
        r"\boxed{1, 2}",
        r"\boxed{2",
        *(
            rf"\boxed{{{box}}}"
            for box in ("x+2", "x/2", "2^n", "2 x", "x>2", "x != 2", "sqrt(2)", "x=1, y=2", "\u00b12")
        ),
        r"so it is \frac{\sqrt{3}}{2}",
        r"\frac{\pi}{2}",
    ],
)
def test_a_completion_with_no_single_number_for_an_answer(text):
    assert numeric_answer([text], answer=[2]) == [0]


@pytest.mark.parametrize("seed", range(5))
def test_every_spelling_of_a_fraction_is_that_fraction(seed):
    rng = random.Random(seed)
    for _ in range(100):
        top, bottom, sign = rng.randint(1, 10**7), rng.randint(1, 999), rng.choice(["", "-", "\u2212"])
        digits = rng.choice([str(top), f"{top:,}", f"{top:,}".replace(",", "{,}")])
        spelling = sign + rng.choice([f"{digits}/{bottom}", rf"\frac{{{digits}}}{{{bottom}}}"])
        text = rng.choice([rf"So $\boxed{{{spelling}}}$, in 2 steps.", f"Step 1 gives {spelling}."])
        value = Fraction(-top if sign else top, bottom)
        assert numeric_answer([text] * 2, answer=[str(value), str(-value)]) == [1, 0], text


def test_expressions_sets_and_intervals():
    pytest.importorskip("math_verify")
    cases = [
        (r"\boxed{\frac{1}{2}}", "0.5", "2"),
        (r"So \boxed{(x+1)^2} for 3 reasons", "x^2 + 2x + 1", "x^2 + 1"),
        (r"\boxed{\{3, 1, 2\}}", r"\{1,2,3\}", r"\{1,2\}"),
        (r"\boxed{[0, \infty)}", r"$[0,\infty)$", r"(0,\infty)"),
        (r"\boxed{1}, or rather \boxed{2\sqrt{2}}", r"It is $\boxed{\sqrt{8}}$.", 1),
        ("<think>maybe 5</think>The answer is 72.", "48 + 24\n#### 72", 5),
        (r"\boxed{0}", 0, 6.6e-34),
        (r"\boxed{1e5}", 100000, 5),
        ("It is \u20135", [4, -5], [4, 5]),
        (r"\boxed{listen}", "Listen", "silent"),
    ]
    for text, right, wrong in cases:
        assert math_answer([text] * 3, answer=[right, wrong, None], timeout=60) == [1, 0, None], text
    assert math_answer([r"<think>\boxed{4}", ""], answer=[4, 4], timeout=60) == [0, 0]


def test_the_time_limit_holds_off_the_main_thread():
    pytest.importorskip("math_verify")
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(math_answer, [r"\boxed{9^{9^{9^{9}}}}"], answer=["x"], timeout=0.5)
        assert late.result(300) == [0]
        assert thread.submit(math_answer, [r"\boxed{2}"], answer=[2], timeout=60).result(300) == [1]


@pytest.mark.parametrize(
    ("text", "rewards"),
    [("[THINK]so 3+4=7[/THINK]7", [1, 0]), ("[THINK]try 7[/THINK]no idea", [0, 0]), ("[THINK]try 7", [0, 0])],
)
def test_thinking_whose_markers_are_special_tokens(tokenizer, text, rewards):
    tokenizer.add_special_tokens({"extra_special_tokens": ["[THINK]", "[/THINK]"]})
    codec = PromptCodec(tokenizer, None, None)
    completion = codec.decode(codec.encode({"prompt": "a"}), tokenizer(f"{text}<eos>")["input_ids"])
    assert "THINK" not in completion
    assert numeric_answer([completion] * 2, answer=[7, 77]) == rewards
