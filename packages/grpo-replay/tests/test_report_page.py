"""report.html, and what the trainer says when a run cannot be learning."""

import json
from html.parser import HTMLParser

import pytest

from elbowroom.grpo_replay.report.diagnosis import Diagnosis

MARKUP = "</script><img src=x onerror=alert(1)><!-- <script> RUN_DATA \u2028 é & \"'"
HEALTHY = {"sampling/masked_token_share": 0.0, "sampling/importance_sampling_ratio/mean": 1.0} | {
    "completions/clipped_ratio": 0.5,
    "frac_reward_zero_std": 0.9,
    "entropy": 0.5,
    "reward": 0.25,
}
HEALTHY |= {"rewards/mine/mean": 0.25, "rewards/mine/std": 0.1}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._is_data = [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._is_data = ("id", "data") in attributes

    def handle_data(self, text):
        if self._is_data:
            (self.run, *self.groups), self._is_data = json.loads(text, parse_constant=pytest.fail), False


def test_the_page_has_the_run_and_text_stays_text(make_trainer, column, tmp_path):
    rows = [{"prompt": f"{MARKUP}{n}", MARKUP: MARKUP, "long": "a" * 9999} for n in range(4)]
    options = {"eval_dataset": {"held": rows * 3}, "eval_strategy": "steps", "eval_steps": 2, "run_name": MARKUP}
    (trainer := make_trainer(rows=rows, beta=0.1, max_grad_norm=float("inf"), **options)).train()
    page = Page(tmp_path / "run/report.html")
    assert [tag for tag, _ in page.tags].count("script") == 2
    assert not any(tag == "img" or attributes.keys() & {"src", "href"} for tag, attributes in page.tags)
    for name in ("reward", "kl", "entropy", "completions/mean_length", "eval_held_reward"):
        assert [value for _, value in page.run["curves"][name]] == pytest.approx(column(trainer, name), rel=1e-4)
    assert page.run["seconds"]["time/rollout"] == pytest.approx(sum(column(trainer, "time/rollout")))
    assert page.run["parts"]["resident weights"] == sum(weight.nbytes for weight in trainer.model.parameters())
    expected = [("training", 1)] * 2 + [("training", 2)] * 2 + [("eval_held", 2)] * 8
    assert [(group["split"], group["step"]) for group in page.groups] == expected
    assert (page.groups[0]["columns"][MARKUP], page.run["options"]["run_name"]) == (MARKUP, MARKUP)
    assert len(page.groups[0]["columns"]["long"]) < 600
    assert sum(group["reward"] for group in page.groups[:2]) / 2 == pytest.approx(column(trainer, "reward")[0])


def test_a_long_run_is_thinned(make_trainer, column, tmp_path, monkeypatch):
    monkeypatch.setattr("elbowroom.grpo_replay.report.page._MOST_POINTS", 3)
    monkeypatch.setattr("elbowroom.grpo_replay.report.reporter._SAMPLED_STEPS", 2)
    (trainer := make_trainer(max_steps=5)).train()
    page, rewards = Page(tmp_path / "run/report.html"), column(trainer, "reward")
    assert page.run["curves"]["reward"][1] == pytest.approx([3.5, sum(rewards[2:4]) / 2], rel=1e-4)
    assert sorted({group["step"] for group in page.groups}) == [1, 4, 5]


def test_a_resumed_run_has_each_steps_groups_once(make_trainer, tmp_path):
    for checkpoint in (None, tmp_path / "run/checkpoint-1"):
        make_trainer(max_steps=3, save_strategy="steps", save_steps=1).train(checkpoint)
    assert [group["step"] for group in Page(tmp_path / "run/report.html").groups] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("changes", "step", "advice"),
    [
        ({"completions/clipped_ratio": 0.97}, 10, "`max_completion_length`"),
        ({"frac_reward_zero_std": 1.0}, 20, "`num_generations`"),
        ({"rewards/mine/std": 0.0}, 20, "The reward `mine` has given every completion 0.25"),
        ({"sampling/masked_token_share": 0.22}, 10, "masked 22% of the off-policy tokens"),
        ({"sampling/importance_sampling_ratio/mean": 0.25}, 10, "off-policy tokens was 0.25"),
        ({"entropy": 0.01}, 10, "`entropy_coef`"),
    ],
)
def test_each_finding_is_said_once_and_only_after_it_has_lasted(changes, step, advice):
    diagnosis = Diagnosis()
    assert not any(diagnosis.add_step(HEALTHY | (changes if number % 5 else {})) for number in range(51))
    said = [diagnosis.add_step(HEALTHY | changes) for _ in range(60)]
    ((message,),) = filter(None, said)
    assert advice in message
    assert said.index([message]) in (step - 2, step - 1)


def test_a_run_with_a_constant_reward_is_told(make_trainer, caplog, tmp_path):
    make_trainer(reward=lambda prompts: [0.0] * len(prompts), max_steps=22, max_completion_length=1).train()
    findings = Page(tmp_path / "run/report.html").run["findings"]
    assert sum("nothing to learn from" in finding or "teaches nothing" in finding for finding in findings) == 2
    assert all(caplog.messages.count(finding) == 1 for finding in findings)
