"""Rollouts of many turns: what the model reads, what is trained on, and the limits on tools."""

import asyncio
import json
import sys
import threading
import time

import pytest
import torch
from PIL import Image
from transformers import TrainerCallback

from elbowroom.grpo_replay import InputError
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.runner import ModelRunner
from elbowroom.grpo_replay.types import completions_of

pytestmark = pytest.mark.usefixtures("leaves_nothing_running")
ONE_GROUP = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 400}


def as_tool(function, name="act"):
    function.__name__, function.__doc__ = name, "Act."
    return function


@pytest.fixture
def converse(make_agent, agents, script):
    """Runs one group with scripted turns. Gives each rollout's messages, and the step's metrics."""

    def run(tools, turns, **options):
        seen = []
        script(agents.make_tokenizer(), turns if callable(turns) else lambda _: turns)
        trainer = make_agent(
            reward=lambda completions: seen.extend(completions) or [0] * 4, tools=tools, **ONE_GROUP | options
        )
        trainer.train()
        return seen, trainer.state.log_history[0]

    return run


def results_in(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def sample(trainer, count=6):
    collector = trainer._collector
    prompts = [collector.codec.encode(row) for row in trainer.train_dataset[:2]]
    batch = collector.assemble(prompts, count, lambda: collector.sample(prompts, count, 0, trainer.state))
    collector.close()
    return batch


@pytest.mark.parametrize("share_prompts", [True, False])
def test_a_trajectory_is_the_rendered_chat_and_only_the_models_turns_count(
    make_agent, plain_logps, device, share_prompts
):
    trainer = make_agent(use_cpu=device == "cpu", bf16=False, share_prompts=share_prompts)
    tokenizer, batch, turns = trainer.processing_class, sample(trainer), []
    prompts = [group.prompt for group in batch.groups for _ in group.completions]
    for prompt, completion, messages in zip(prompts, completions_of(batch.groups), batch.texts, strict=True):
        mask = torch.tensor(completion.loss_mask or [True] * len(completion.token_ids))
        expected = plain_logps(trainer.model.eval(), prompt.token_ids, completion.token_ids).cpu() * mask
        torch.testing.assert_close(torch.tensor(completion.sampling_logps), expected, atol=1e-4, rtol=1e-4)
        read = tokenizer.decode(torch.tensor(completion.token_ids)[~mask])
        assert read.replace("\n<|im_start|>a\n", "") == "".join(
            f"\n<|im_start|>t\n{r}<|im_end|>" for r in results_in(messages)
        )
        turns.append(sum(message["role"] == "assistant" for message in messages))
    assert min(turns) == 1
    assert max(turns) > 2
    with trainer._learner.policy.scoring(batch.groups, training=False) as scores:
        for row, completion in zip(scores.logps.cpu(), completions_of(batch.groups), strict=True):
            torch.testing.assert_close(
                row[: len(completion.token_ids)], torch.tensor(completion.sampling_logps), atol=1e-4, rtol=1e-4
            )
        assert scores.mask.sum(1).tolist() == [c.length for c in completions_of(batch.groups)]


def test_history_is_read_once(make_agent, monkeypatch):
    trainer, read, prefill = make_agent(), [], ModelRunner.prefill
    monkeypatch.setattr(ModelRunner, "prefill", lambda self, chunks: read.extend(chunks) or prefill(self, chunks))
    groups = sample(trainer).groups
    results = sum(len(c.token_ids) - c.length for c in completions_of(groups))
    assert results
    assert sum(len(chunk.token_ids) for chunk in read) == results + sum(len(g.prompt.token_ids) - 1 for g in groups)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_tool_holds_up_only_its_own_rollout(converse, agents, is_async):
    others_are_done = threading.Barrier(4, timeout=60)

    async def wait_async():
        return await asyncio.get_running_loop().run_in_executor(None, others_are_done.wait) >= 0

    tools = [as_tool(wait_async if is_async else lambda: others_are_done.wait() >= 0, "wait"), agents.add]
    add, wait = agents.call("add", a=1, b=1), agents.call("wait")
    seen, _ = converse(tools, lambda number: [add] * number + [wait, "end"])
    assert list(map(results_in, seen)) == [["2"] * number + ["True"] for number in range(4)]


def test_failures_go_back_to_the_model_and_are_counted(converse, agents, caplog):
    async def exits():
        sys.exit(3)

    tools = [agents.add, as_tool(lambda: 1 / 0), as_tool(lambda: sys.exit("out"), "quit"), as_tool(exits, "leave")]
    calls = [agents.call(name) for name in ("act", "quit", "leave", "__class__")]
    listed = '<tool_call>{"name": "add", "arguments": [1, 2]}</tool_call>'
    seen, metrics = converse(
        tools,
        ["".join(calls), listed + agents.call("add", a=1, b=2), "end"],
        max_completion_length=None,
        model=agents.make_model(1024),
    )
    assert results_in(seen[0]) == [
        "{'error': 'division by zero'}",
        "{'error': 'out'}",
        "{'error': 'It called exit(3).'}",
        "{'error': 'Tool __class__ not found.'}",
        "{'error': 'The arguments must be an object, with a value for each name.'}",
        "3",
    ]
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (6, 5 / 6)
    assert caplog.text.count("The tool `act` raised ZeroDivisionError") == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_hangs_is_answered_with_an_error(converse, agents, is_async):
    released, cancelled = threading.Event(), []

    async def hang_async():
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.append(True)

    tools = [as_tool(hang_async if is_async else lambda: released.wait(600)), agents.add]
    # A garbage collection can hold up `add` for over a second, so the limit is well above that.
    seen, metrics = converse(tools, [agents.call("act") + agents.call("add", a=1, b=2), "end"], tool_timeout=5)
    released.set()
    assert list(map(results_in, seen)) == [["{'error': 'Tool act took more than 5 seconds.'}", "3"]] * 4
    assert metrics["tools/timeout_frequency"] == metrics["tools/failure_frequency"] == 0.5
    assert len(cancelled) == 4 * is_async
    while any(thread.name == "grpo-tool" for thread in threading.enumerate()):
        time.sleep(0.01)


def test_results_are_text_within_the_limit(converse, agents):
    results = {"long": "x" * 10**7, "rows": [(1, "a")], "blocks": [{"type": "text", "text": "ok"}], "half": "\ud83d"}

    def returning(name):
        return as_tool(lambda: results[name], name)

    tools = [returning(name) for name in results]
    seen, metrics = converse(tools, ["".join(map(agents.call, results)), "end"], max_tool_result_length=10)
    assert results_in(seen[0])[:3] == [
        "x" * 10 + "\n[9999990 more characters were cut]",
        "[(1, 'a')]",
        results["blocks"],
    ]
    assert (metrics["tools/truncation_frequency"], metrics["tools/failure_frequency"]) == (0.25, 0)


def test_a_result_that_does_not_fit_is_counted(converse, agents, caplog):
    def search():
        """Search."""
        return "page " * 200

    _, metrics = converse([search], [agents.call("search"), "end"])
    assert metrics["tools/overflow_frequency"] == 1
    assert caplog.text.count("A result of `search` takes") == 1


@pytest.mark.parametrize("block", [{"image": b"no picture"}, {"path": "missing.png"}])
def test_a_broken_picture_is_the_tools_failure(converse, agents, block):
    def look():
        """Look."""
        return [{"type": "image"} | block]

    _, metrics = converse([look], [agents.call("look"), "end"])
    assert metrics["tools/failure_frequency"] == 1


def test_a_picture_for_a_model_that_reads_only_text_is_an_error(converse, agents):
    with pytest.raises(InputError, match="A tool returned an image, but this phi model reads only text"):
        converse([as_tool(lambda: Image.new("RGB", (4, 4)))], [agents.call("act")])


@pytest.mark.parametrize(
    ("options", "roles", "clipped"),
    [
        ({"max_tool_calling_iterations": 0}, "a", 0),
        ({"max_tool_calling_iterations": 1}, "ata", 0),
        ({}, "atata", 0),
        ({"max_completion_length": 79}, "a", 0),  # The result does not fit, so it is dropped.
        ({"max_completion_length": 80}, "at", 1),
        ({"max_completion_length": 81}, "ata", 1),
    ],
)
def test_limits_end_a_rollout(converse, agents, options, roles, clipped):
    call = agents.call("add", a=1, b=2)
    seen, metrics = converse([agents.add], [call, call, "end"], **options)
    assert "".join(message["role"][0] for message in seen[0]) == roles
    assert metrics["completions/clipped_ratio"] == clipped


def test_a_malformed_call_ends_the_episode(converse, agents):
    seen, metrics = converse([agents.add], [turn := '<tool_call>{"name": "add", </tool_call>'])
    assert seen == [[{"role": "assistant", "content": turn}]] * 4
    assert metrics["tools/call_frequency"] == metrics["tools/failure_frequency"] == 0


def test_without_concurrent_tools_they_run_on_the_main_thread(converse, agents):
    tool = as_tool(lambda: threading.current_thread().name)
    seen, _ = converse([tool], [agents.call("act"), "end"], concurrent_tools=False)
    assert list(map(results_in, seen)) == [["MainThread"]] * 4


def test_the_log_and_the_terminal_show_the_whole_conversation(converse, agents, tmp_path, capsys):
    seen, _ = converse([agents.add], ["Hm." + agents.call("add", a=1, b=2), "It is 3."], log_completions=True)
    lines = (tmp_path / "run/completions.jsonl").read_text().splitlines()
    assert [json.loads(line)["completion"] for line in lines] == seen
    shown = ["assistant: 'Hm.'", 'call: \'add {"a": 1, "b": 2}\'', "tool: '3'", "assistant: 'It is 3.'"]
    assert f"\n{'':12}".join(shown) in capsys.readouterr().out


def test_an_oom_calls_no_tool_again_and_changes_no_token(make_agent, agents, monkeypatch):
    calls = []

    def add(a: int, b: int):
        """Add.

        Args:
            a: One.
            b: Two.
        """
        return calls.append(a) or a + b

    options = {"tools": [add], "max_completion_length": 200}  # A quarter of this cache holds any of the rollouts.
    expected, count = sample(make_agent(**options)), len(calls)
    trainer, steps, decode = make_agent(**options), iter(range(10**6)), ModelRunner.decode

    def failing(*arguments):
        if next(steps) in (3, 7):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return decode(*arguments)

    monkeypatch.setattr(ModelRunner, "decode", failing)
    assert sample(trainer).texts == expected.texts
    assert (len(calls), next(steps) > 7) == (2 * count, True)


@pytest.mark.parametrize("options", [{"rollout_batch_size": 2}, {"share_prompts": False}])
def test_rollouts_do_not_depend_on_how_they_are_batched(make_agent, options):
    assert sample(make_agent(**options)).texts == sample(make_agent()).texts


@pytest.mark.parametrize(
    "options",
    [
        {"replay_buffer_size": 8, "max_rerolls": 1, "reroll_delay": 1, "solved_reward": 9, "beta": 0.1},
        {"num_iterations": 3},
        {"async_grpo": True, "max_staleness": 0},
    ],
    ids=["replay", "iterations", "async"],
)
def test_a_resumed_run_equals_an_unbroken_one(make_agent, agents, weights_of, column, tmp_path, options):
    def patchy(number, completions, **_):
        return [reward * (n % 2) for n, reward in zip(number, agents.last_result(completions), strict=True)]

    class Quiet(agents.Counter):
        get_reward = None

    options = options | {"optim": "sgd", "environment_factory": Quiet, "reward": patchy, "max_steps": 5}
    (whole := make_agent(save_strategy="steps", save_steps=2, **options)).train()
    (resumed := make_agent(output_dir=tmp_path / "again", **options)).train(tmp_path / "run/checkpoint-2")
    # Which rollouts are decoded together depends on when their tools return, and that changes the rounding.
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), atol=1e-4, rtol=1e-4)
    assert column(resumed, "tools/call_frequency") == column(whole, "tools/call_frequency")
    assert "replay_buffer_size" not in options or any(column(whole, "replay/replaced_groups")[2:])


def test_stopping_an_async_run_does_not_wait_for_its_tools(make_agent, agents, script):
    in_tool, batches, cancelled = threading.Event(), [], threading.Event()

    async def act():
        try:
            if batches:
                in_tool.set()
                await asyncio.sleep(600)
        except asyncio.CancelledError:
            cancelled.set()

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = in_tool.wait(60)

    script(agents.make_tokenizer(), lambda _: [agents.call("act"), "end"])
    options = {"tools": [as_tool(act)], "async_grpo": True, "callbacks": [Stop()], "max_steps": 5}
    assert make_agent(reward=lambda **_: batches.append(1) or [0] * 4, **ONE_GROUP | options).train().global_step == 1
    assert cancelled.wait(60)


def test_what_cannot_be_a_tool_is_refused_at_the_start(make_agent, agents, monkeypatch):
    monkeypatch.setattr(LocalEngine, "__init__", None)
    for options, message in [
        ({"tools": [lambda a: a]}, "needs type hints, and a docstring"),
        ({"tools": agents.add}, "must be a list"),
        ({"tools": [{"name": "add"}]}, "must be a function or a method"),
        ({"tools": [agents.add], "environment_factory": agents.Counter}, "Two tools are named `add`"),
        ({"rows": [{"prompt": "1+1="}]}, "Row 0 of `train_dataset`: Tools and environments need chat messages"),
        ({"tools": [agents.add], "rollout_func": print}, "cannot go with tools"),
    ]:
        with pytest.raises(InputError, match=message):
            make_agent(**options)
