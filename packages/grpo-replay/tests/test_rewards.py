import asyncio
import functools
import math
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy
import peft
import pytest
import torch
import transformers

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import RewardSettings
from elbowroom.grpo_replay.rewards import exact_match, length, numeric_answer, regex_format
from elbowroom.grpo_replay.rewards.scorer import Scorer

ROWS = [{"prompt": "first", "answer": "1"}, {"prompt": "second", "hint": "h"}]


def first_log(make_trainer, reward, rows=ROWS, **options):
    trainer = make_trainer(reward=reward, rows=rows, max_steps=1, shuffle_dataset=False, **options)
    trainer.train()
    return trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("8 + 2 = 10", "10", 1),
        ("It is 10.", 10, 1),
        ("10, or else 11", "10", 0),
        ("$1,234.50", "1234.5", 1),
        ("1234", "1,234", 1),
        ("1,2,3", "3", 1),
        ("x = -3", "-3", 1),
        ("x = \u22123", -3, 1),
        ("pages 2-3", "3", 1),
        ("1/4", 0.25, 1),
        ("about .5", "1/2", 1),
        ("2e3", "2000", 1),
        ("72", "48 + 24 = 72\n#### 72", 1),
        ("12345678901234567891", "12345678901234567890", 0),
        ("no number", "0", 0),
        ("9" * 5000, "9", 0),
        ("0", 0, 1),
        ("5", None, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_numeric_answer(text, answer, reward):
    assert numeric_answer([text], answer=[answer]) == [reward]


def test_the_other_built_ins():
    chat = [{"role": "assistant", "content": " Paris\n"}]
    assert exact_match([chat, "paris", "b", "7", "x"], answer=["Paris", "Paris", ["a", "b"], 7, ""]) == [
        1,
        0,
        1,
        1,
        None,
    ]
    assert exact_match(["paris"], column="city", ignore_case=True, city=["PARIS"]) == [1]
    assert regex_format(["<a>1\n2</a>\n", "so <a>1</a>"], pattern="<a>.*</a>") == [1, 0]
    assert length([[0] * 4, [0] * 2, [0] * 8], target=4) == [1, 0.5, 0.5]
    with pytest.raises(ValueError, match="'1,5' is not a number"):
        numeric_answer(["1"], answer=["1,5"])


@pytest.mark.parametrize("chat", [False, True])
def test_rewards_get_trls_arguments(make_trainer, tokenizer, chat):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS] if chat else ROWS
    got = {}

    def reward(**arguments):
        got.update(arguments, thread=threading.current_thread())
        arguments["log_metric"]("mine", 3)
        return numpy.arange(8)

    assert first_log(make_trainer, reward, rows)["mine"] == 3
    texts = tokenizer.batch_decode(got["completion_ids"], skip_special_tokens=True)
    assert got["completions"] == ([[{"role": "assistant", "content": text}] for text in texts] if chat else texts)
    assert got["prompts"] == [rows[0]["prompt"]] * 4 + [rows[1]["prompt"]] * 4
    assert (got["answer"], got["hint"]) == (["1"] * 4 + [None] * 4, [None] * 4 + ["h"] * 4)
    assert isinstance(got["trainer_state"], transformers.TrainerState)
    assert got["thread"] is threading.main_thread()


def test_chat_template_options_reach_the_prompt(make_trainer, tokenizer):
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    log = first_log(make_trainer, partial(length, target=1), rows, chat_template_kwargs={"opening": "so"})
    prompt_tokens = log["num_tokens"] / 8 - log["completions/mean_length"]
    assert prompt_tokens == len(tokenizer("u:hi<turn>\na:so")["input_ids"])


def test_weights_none_and_names(make_trainer):
    class Judge:
        def __call__(self, prompts):
            return [1.0 if prompt == "first" else None for prompt in prompts]

    def constant(prompts, value):
        return torch.full((len(prompts),), value)

    rewards = [Judge(), partial(constant, value=2.0), partial(constant, value=4.0)]
    log = first_log(make_trainer, rewards, reward_weights=[10, 1, 0.5])
    assert [log[f"rewards/{name}/mean"] for name in ("Judge", "constant", "constant_3")] == [1, 2, 4]
    assert log["reward"] == 9


def test_a_batch_with_no_reward_at_all_is_logged_as_none(make_trainer, caplog):
    log = first_log(make_trainer, lambda prompts: [None] * len(prompts))
    assert (log["reward"], log["grad_norm"]) == (None, 0)
    assert "'first'" in caplog.text


def test_async_rewards_run_together_even_inside_a_running_loop(make_trainer):
    both = asyncio.Barrier(2)

    async def meet(prompts):
        await asyncio.wait_for(both.wait(), 20)
        return [1.0] * len(prompts)

    async def as_in_a_notebook():
        return first_log(make_trainer, [meet, meet])

    assert asyncio.run(as_in_a_notebook())["reward"] == 2


def raises(prompts):
    return [1 / (prompt != "second") for prompt in prompts]


async def raises_later(prompts):
    return raises(prompts)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (raises, "`raises` raised ZeroDivisionError.* the prompt 'second'"),
        (raises_later, "`raises_later` raised ZeroDivisionError.* the prompt 'second'"),
        (lambda prompts: [0] * 5 + [math.nan] * 3, "returned nan for the prompt 'second'"),
        (lambda prompts: [math.inf] * 8, "returned inf for the prompt 'first'"),
        (lambda prompts: ["1"] * 8, "returned '1' for the prompt 'first'"),
        (lambda prompts: [1], "returned 1 rewards for 8 completions .* the prompt 'first'"),
        (lambda prompts: 1.0, "not a list, for 8 completions .* the prompt 'first'"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt(make_trainer, reward, message):
    with pytest.raises(ValueError, match=message):
        first_log(make_trainer, reward)


def test_a_reward_model_scores_prompt_and_completion(make_trainer, make_model, tokenizer, tmp_path):
    judge = make_model(auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")

    def one_at_a_time(prompts, completions):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        return [judge(torch.tensor([tokenizer(text)["input_ids"]])).logits.item() for text in texts]

    log = first_log(make_trainer, [str(tmp_path / "judge"), one_at_a_time])
    for figure in ("mean", "std"):
        assert log[f"rewards/judge/{figure}"] == pytest.approx(log[f"rewards/one_at_a_time/{figure}"], abs=1e-5)


def test_a_reward_model_that_runs_out_scores_fewer_at_once(make_trainer, make_model, tokenizer, tmp_path, caplog):
    def limit(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    judge = make_model(auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    tokenizer.save_pretrained(tmp_path / "judge")
    judge.name_or_path = tmp_path / "judge"
    whole = first_log(make_trainer, judge)
    judge.get_input_embeddings().register_forward_pre_hook(limit)
    shrunk = first_log(make_trainer, judge)
    assert shrunk["reward"] == pytest.approx(whole["reward"], abs=1e-5)
    assert "A reward model ran out of memory" in caplog.text


def test_a_reward_may_edit_what_it_is_given(make_trainer):
    def takes_three(numbers, prompts, **_):
        rewards = []
        for own, prompt in zip(numbers, prompts, strict=True):
            rewards.append(float(3 in own and len(prompt) == 1))
            own.clear()
            prompt.append({"role": "assistant", "content": "a"})
        return rewards

    rows = [{"prompt": [{"role": "user", "content": "a"}], "numbers": [1, 3]} for _ in range(2)]
    trainer = make_trainer(reward=takes_three, rows=rows)
    trainer.train()
    assert [entry["reward"] for entry in trainer.state.log_history[:2]] == [1, 1]
    assert rows[0] == {"prompt": [{"role": "user", "content": "a"}], "numbers": [1, 3]}


def test_a_decorated_reward_is_called_by_its_wrappers_signature(make_trainer):
    def correct(text, gold):
        return float(gold == "b")

    @functools.wraps(correct)
    def for_batches(completions, completion, **others):
        others["log_metric"]("seen", 2)
        return list(map(correct, completions, completion))

    trainer = make_trainer(reward=for_batches, rows=[{"prompt": "a", "completion": "b"}] * 2)
    trainer.train()
    assert (trainer.state.log_history[0]["reward"], trainer.state.log_history[0]["seen"]) == (1, 2)


def test_answers_from_a_table_with_gaps():
    assert exact_match(["2", "2.0", "nan", "2"], answer=[2.0, 2.0, math.nan, 2.5]) == [1, 1, None, 0]


def test_a_pattern_that_lost_its_backslash_is_refused():
    with pytest.raises(ValueError, match="raw string"):
        regex_format(["yes"], pattern="\byes\b")


def test_a_reward_model_is_found_in_the_policys_cache_dir(make_trainer, make_model, tokenizer, model_folder, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--judge", "a" * 40
    judge = make_model(auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    for part in (judge, tokenizer):
        part.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    hub = {"cache_dir": str(tmp_path / "cache"), "local_files_only": True}
    by_name = first_log(make_trainer, "someone/judge", model=model_folder, model_init_kwargs=hub)
    assert by_name["reward"] == first_log(make_trainer, str(repository / "snapshots" / commit))["reward"]


def test_a_reward_model_with_no_score_layer_is_refused(make_trainer, model_folder):
    with pytest.raises(ValueError, match=r"lacks 1 of the weights .* score\.weight"):
        make_trainer(reward=str(model_folder))


def test_a_reward_model_may_be_an_adapter(make_trainer, model_folder, as_if_trained, tokenizer, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    judge = as_if_trained(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))).eval()
    judge.save_pretrained(tmp_path / "judge")

    def alone(prompts, completions):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        return [judge(torch.tensor([tokenizer(text)["input_ids"]])).logits.item() for text in texts]

    log = first_log(make_trainer, [str(tmp_path / "judge"), alone])
    assert log["rewards/judge/mean"] == pytest.approx(log["rewards/alone/mean"], abs=1e-5)


def test_logged_columns_stay_with_their_rows_when_a_group_times_out():
    def slow(prompts, log_extra, **_):
        time.sleep(600 * (prompts[0] == "b"))
        if prompts[0] != "c":
            log_extra("seen", prompts)
        return [1.0] * len(prompts)

    scorer = Scorer([slow], RewardSettings.of(GRPOConfig(reward_num_workers=1, reward_timeout=5)))
    rows = [row for prompt in "abcd" for row in [{"prompt": prompt}] * 2]
    try:
        rewards = scorer.score(rows, ["x"] * 8, [[1]] * 8, SimpleNamespace(global_step=0))
    finally:
        scorer.close()
    assert rewards.by_function["slow"] == [1, 1, None, None, 1, 1, 1, 1]
    assert rewards.extras["seen"] == ["a", "a", None, None, None, None, "d", "d"]
