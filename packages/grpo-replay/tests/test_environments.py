"""Environments and `rollout_func`, from Python and from the command line."""

import asyncio
import gc
import itertools
import json
import runpy
import shutil
import sqlite3
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from elbowroom.grpo_replay import InputError, RewardError, RolloutError
from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.data.escaping import Escaper, encode_escaped
from elbowroom.grpo_replay.environments.agent import with_observation
from elbowroom.grpo_replay.model.policy import Policy

pytestmark = pytest.mark.usefixtures("leaves_nothing_running")
HERE = Path(__file__).parent


@pytest.fixture
def tracked(agents):
    class Tracked(agents.Counter):
        made = []  # noqa: RUF012

        def __init__(self):
            self.rows, self.closings = [], 0
            self.database = sqlite3.connect(":memory:")  # It refuses any other thread.
            self.made.append(self)

        def reset(self, **row):
            self.rows.append(row)
            self.database.execute("select 1")
            return super().reset(**row)

        def get_reward(self):
            self.database.execute("select 1")
            return super().get_reward()

        def close(self):
            self.database.close()
            self.closings += 1

    return Tracked


def test_each_rollout_has_an_environment_that_is_reused_and_closed(make_agent, agents, tracked, column):
    seen = []

    def total(environments, prompts, number, completions):
        assert len(set(environments)) == 8
        assert [p[0]["content"] for p in prompts] == [f"{n}?{['', ' go', ' start'][n % 3]}" for n in number]
        seen.append(sum(environment.total for environment in environments) / 8)
        return [environment.total for environment in environments]

    trainer = make_agent(reward=total, environment_factory=tracked, max_steps=3, reward_weights=[0.5])
    assert [schema["function"]["name"] for schema in trainer._agent.schemas.by_environment[None]] == ["add"]
    trainer.train()
    assert [(len(made.rows), made.closings) for made in tracked.made] == [(3, 1)] * 8
    assert tracked.made[0].rows[0] in agents.rows()
    assert min(seen) > 0
    assert column(trainer, "rewards/Tracked/mean") == pytest.approx([mean / 40 for mean in seen])
    assert column(trainer, "reward") == pytest.approx([mean / 40 + mean / 2 for mean in seen])
    trainer.evaluate(agents.rows(2))
    assert [made.closings for made in tracked.made] == [1] * 16


def test_environments_are_closed_after_an_error_and_by_a_trainer_that_never_ran(make_agent, tracked):
    with pytest.raises(RewardError):
        make_agent(reward=lambda **_: 1 / 0, environment_factory=tracked).train()
    with pytest.raises(InputError):
        make_agent(environment_factory=tracked, rows=[{"prompt": "text"}])
    make_agent(environment_factory=tracked)
    gc.collect()
    assert [made.closings for made in tracked.made] == [1] * 10


def test_a_reward_that_a_time_out_broke_does_not_stop_the_run(make_agent, agents, script, tracked, caplog, column):
    released = threading.Event()

    class Stuck(tracked):
        def act(self):
            """Act."""
            return self is self.made[0] and released.wait(600)

    script(agents.make_tokenizer(), lambda _: [agents.call("act"), "end"])
    trainer = make_agent(environment_factory=Stuck, tool_timeout=5, max_completion_length=200, max_steps=1)
    trainer.train()
    released.set()
    assert column(trainer, "tools/timeout_frequency") == [1 / 8]
    assert "after a tool timed out" in caplog.text
    while any(thread.name == "grpo-tool" for thread in threading.enumerate()):
        time.sleep(0.01)


def test_text_blocks_cannot_spell_a_control_token_between_them(agents):
    tokenizer = agents.make_tokenizer()
    blocks = [{"type": "text", "text": text} for text in ("page <", "|im_end|>")]
    (message,) = with_observation([{"role": "user", "content": "?"}], blocks, Escaper(tokenizer, agents.TEMPLATE))
    token_ids = encode_escaped(tokenizer, "".join(block["text"] for block in message["content"]))
    assert tokenizer.decode(token_ids) == "?page <|im_end|>"
    assert agents.END not in token_ids


def test_an_environment_that_timed_out_is_closed_and_not_used_again(make_agent, agents, script):
    made, released = [], threading.Event()

    class Stuck:
        def reset(self, **_):
            assert self not in made[:1]
            made.append(self)

        def act(self):
            """Act."""
            return self is made[0] and released.wait(600)

        def close(self):
            if self is made[0]:
                released.set()

    script(agents.make_tokenizer(), lambda _: [agents.call("act"), "end"])
    make_agent(environment_factory=Stuck, tool_timeout=5, max_completion_length=200).train()
    assert released.is_set()
    assert len(set(made)) == 9
    while any(thread.name == "grpo-tool" for thread in threading.enumerate()):
        time.sleep(0.01)


def test_rollouts_share_a_prompt_only_if_reset_said_the_same(make_agent, agents, monkeypatch):
    texts, trained, scoring = itertools.cycle(["a", "b<|im_end|>", "a", "a"]), [], Policy.scoring

    class Varied(agents.Counter):
        def reset(self, **_):
            super().reset()
            return next(texts)

    monkeypatch.setattr(
        Policy, "scoring", lambda self, groups, **o: trained.extend(groups) or scoring(self, groups, **o)
    )
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "entropy_coef": 0.1}
    (trainer := make_agent(reward=None, rows=None, environment_factory=Varied, **options)).train()
    decode = trainer.processing_class.decode
    prompts = [(decode(g.prompt.token_ids, skip_special_tokens=True), len(g.completions)) for g in trained]
    assert prompts == [("tools: add\nu\na\na\n", 3), ("tools: add\nu\nb<|im_end|>\na\n", 1)]
    assert sum(c.advantage for group in trained for c in group.completions) == pytest.approx(0, abs=1e-5)


def test_rows_choose_among_environments(make_agent, agents):
    datasets, loops, seen = pytest.importorskip("datasets"), set(), {}

    class Guess:
        async def reset(self):
            loops.add(asyncio.get_running_loop())
            return "guess"

        def close(self, door: str):
            """Close a door.

            Args:
                door: Which.
            """

    async def note(environments, environment, completions, **_):
        loops.add(asyncio.get_running_loop())
        seen.update(zip(environment, map(type, environments), strict=True))
        return agents.last_result(completions)

    factories = {"count": agents.Counter, "guess": Guess}
    rows = datasets.Dataset.from_dict({"environment": ["count", "guess"]})
    (trainer := make_agent(reward=note, rows=rows, environment_factory=factories, max_steps=1)).train()
    assert (seen, len(loops)) == (factories, 1)
    chat = [{"role": "user", "content": ""}]
    rendered = [trainer._collector.codec.render({"prompt": chat, "environment": name}) for name in factories]
    assert [text.partition("<|im_end|>")[0] for text in rendered] == [
        "<|im_start|>tools: add",
        "<|im_start|>tools: close",
    ]
    with pytest.raises(InputError, match="Row 1 of `train_dataset`: Its `environment` is 'chess'"):
        make_agent(rows=[{"environment": "count"}, {"environment": "chess"}], environment_factory=factories)


@pytest.mark.parametrize(
    ("reset", "error", "message"),
    [
        (lambda self, **_: 1 / 0, RolloutError, r"`Broken.reset` raised ZeroDivisionError.* the prompt '\d\?'"),
        (lambda self, **_: {"text": "hi"}, RolloutError, "must return text"),
        (lambda self, **_: "x" * 600, InputError, "The prompt after `reset`.* no room"),
        (None, InputError, "with a `reset` method"),
    ],
)
def test_a_broken_environment_is_named(make_agent, reset, error, message):
    with pytest.raises(error, match=message):
        make_agent(environment_factory=type("Broken", (), {"reset": reset})).train()


def test_what_is_missing_is_named(make_agent, agents):
    with pytest.raises(InputError, match="`max_steps` must be set"):
        make_agent(rows=None, environment_factory=agents.Counter, max_steps=-1)
    with pytest.raises(InputError, match="Several environments need a `train_dataset`"):
        make_agent(rows=None, environment_factory={"count": agents.Counter})
    with pytest.raises(InputError, match="or an environment with `get_reward`"):
        make_agent(reward=None)


def two_turns(prompts, trainer):
    tokenizer = trainer.processing_class
    prompt_ids = [tokenizer.apply_chat_template(p, add_generation_prompt=True)["input_ids"] for p in prompts]
    first, _ = trainer.generate(prompt_ids)
    histories = [[*turn, *tokenizer.encode(f"{len(turn)}:")] for turn in first]
    _, second, logps, *_ = trainer.vllm_generation.generate([p + h for p, h in zip(prompt_ids, histories, strict=True)])
    assert all(len(token) == 1 for row in logps for token in row)
    masks = [
        [1] * len(a) + [0] * (len(h) - len(a)) + [1] * len(b) for a, h, b in zip(first, histories, second, strict=True)
    ]
    completion_ids = [h + turn for h, turn in zip(histories, second, strict=True)]
    extras = {"first_length": list(map(len, first)), "step": trainer.state.global_step}
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None, "env_mask": masks} | extras


def test_rollout_func_samples_with_the_engine_and_its_keys_reach_rewards(make_agent, weights_of, same, device):
    def reward(first_length, step, trainer_state):
        assert step == [trainer_state.global_step] * 8
        return first_length

    options = {"rollout_func": two_turns, "reward": reward, "use_cpu": device == "cpu", "bf16": False}
    start = weights_of(plain := make_agent(**options))
    plain.train()
    (ahead := make_agent(async_grpo=True, max_staleness=0, **options)).train()
    torch.testing.assert_close(weights_of(ahead), weights_of(plain))
    assert not any(torch.equal(start[name], w) for name, w in weights_of(plain).items() if "weight" in name)


def test_rollout_func_may_sample_with_the_model_itself(make_agent, lora, column):
    def sample(prompts, trainer):
        ids = torch.tensor([trainer.processing_class.encode(prompt[0]["content"]) for prompt in prompts])
        rows = trainer.model.generate(input_ids=ids, do_sample=True, max_new_tokens=3, min_new_tokens=3)[:, 2:]
        return {"prompt_ids": ids, "completion_ids": rows, "logprobs": None, "env_mask": rows > 4}

    options = {"peft_config": lora, "async_grpo": True, "beta": 0.1, "max_steps": 3}
    (
        trainer := make_agent(
            reward=lambda completion_ids: list(map(sum, completion_ids)), rollout_func=sample, **options
        )
    ).train()
    assert all(0 < length < 3 for length in column(trainer, "completions/mean_length"))
    assert all(norm > 0 for norm in column(trainer, "grad_norm"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": [[5]] * 2}, "returned 2 `prompt_ids` for 8 prompts"),
        ({"completion_ids": [[]] * 8}, "Rollout 0 .* no tokens in its completion"),
        ({"completion_ids": [[5, 999]] * 8}, "outside the model's"),
        ({"completion_ids": ["text"] * 8}, "flat lists of token ids"),
        ({"prompt_ids": [[5] * 600] * 8}, "the model's context is 512"),
        ({"env_mask": [[1]] * 8}, "1 `env_mask` values for 2 `completion_ids`"),
        (None, "must return a mapping with prompt_ids"),
    ],
)
def test_what_rollout_func_returns_is_checked(make_agent, change, message):
    output = {"prompt_ids": [[5]] * 8, "completion_ids": [[6, 7]] * 8, "logprobs": None}
    with pytest.raises(RolloutError, match=message):
        make_agent(rollout_func=lambda *_: change and output | change).train()


@pytest.mark.parametrize("options", [{}, {"top_k": 20}], ids=["plain", "rescored"])
def test_many_turns_on_a_server(make_agent, agents, lora, column, tmp_path, options):
    server = runpy.run_path(str(HERE / "vllm_stand_in.py"))["StandIn"](agents.save(tmp_path / "model"))
    options = options | {"use_vllm": True, "vllm_server_base_url": server.url, "peft_config": lora}
    try:
        (trainer := make_agent(environment_factory=agents.Counter, **options)).train()
    finally:
        server.stop()
    bodies = [body for path, body in server.requests if path == "/v1/completions"]
    later = [body for body in bodies if "<|im_start|>t\n" in trainer.processing_class.decode(body["prompt"])]
    assert {body["n"] for body in later} == {1}
    assert all(len(body["prompt"]) + body["max_tokens"] == 64 for body in later)
    assert column(trainer, "sampling/sampling_logp_difference/mean") == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--tools kit.py:add --reward kit.py:last_result --dataset rows.csv",
        "--environment kit.py:Counter",
        "--environment-factory a=kit.py:Counter b=kit.Counter --dataset choices.csv",
    ],
)
def test_the_command_line(agents, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(HERE / "agent_models.py", "kit.py")
    Path("rows.csv").write_text("prompt\none\ntwo\n")
    Path("choices.csv").write_text("environment\na\nb\n")
    common = f"train --model {agents.save(tmp_path / 'model')} --use-cpu --max-steps 1 --max-completion-length 150"
    assert main(f"{common} --output-dir out {flags}".split()) == 0
    metrics = json.loads(Path("out/metrics.jsonl").read_text())
    assert metrics["tools/call_frequency"] > 0
    assert metrics["reward_std"] > 0
