"""The examples and the benchmark that use tools, at toy size. Their turns are scripted, as a tiny model cannot play."""

import json
import random
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

PACKAGE = Path(__file__).parents[1]
EXAMPLES = PACKAGE.parent.parent / "examples"

pytestmark = pytest.mark.hub


@pytest.fixture
def smol_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def tiny_smol(make_model, smol_tokenizer, tmp_path):
    folder, end = tmp_path / "model", smol_tokenizer.eos_token_id
    smol_tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(smol_tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 512}
    make_model(**sizes, eos_token_id=end).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def tool_agent(monkeypatch):
    if not (EXAMPLES / "tool_agent.py").exists():
        pytest.skip("needs the repository's examples")
    monkeypatch.syspath_prepend(EXAMPLES)
    return import_module("tool_agent")


@pytest.fixture
def run_example(tiny_smol, tmp_path, monkeypatch):
    """Runs an example for one step on the CPU, where turns can be scripted, and gives that step's metrics."""

    def run(example, *options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        common = ["--model", tiny_smol, "--output-dir", str(tmp_path / "run"), "--steps", "1"]
        monkeypatch.setattr(sys, "argv", [example.__file__, *common, *options])
        example.main()
        assert (tmp_path / "run" / "adapter_model.safetensors").exists()
        return json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])

    return run


def test_the_game_trains_and_only_both_right_visits_win(tool_agent, run_example, script, smol_tokenizer, capsys):
    row = {"prompt": [{"role": "user", "content": "Play."}], "rooms": ["attic", "barn"], "note": "barn", "key": "attic"}
    plays = [("barn", "attic"), ("barn", "barn"), ("attic", "barn"), ("attic",)]
    script(smol_tokenizer, lambda number: [*(f"visit(room: {room})" for room in plays[number % 4]), "Done."])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tool_agent, "make_rows", lambda rooms, count, rng: [row] * count)
        metrics = run_example(tool_agent, "--warm-up-games", "2", "--held-out-games", "2")
    assert (metrics["rewards/found_note/mean"], metrics["rewards/found_key/mean"]) == (0.5, 0.25)
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (1.75, 0)
    assert metrics["grad_norm"] > 0
    printed = capsys.readouterr().out  # An evaluation has one rollout of each game, which is the first play.
    assert "before GRPO: 100%" in printed
    assert "after GRPO: 100%" in printed


def test_the_warm_up_shows_neither_the_solution_nor_a_held_out_room(tool_agent):
    rng = random.Random(0)
    rows = tool_agent.make_rows(tool_agent.TRAINING_ROOMS, 2000, rng)
    games = [tool_agent.random_game(row, rng) for row in rows]
    wins = [game[-2]["content"] == "You found the key." for game in games]
    assert sum(wins) / len(wins) == pytest.approx(1 / 9, abs=0.03)
    text = json.dumps(games)
    assert [room for room in tool_agent.HELD_OUT_ROOMS if room in text] == []


def test_the_warm_up_learns_only_the_assistants_turns(tool_agent, tiny_smol):
    rng = random.Random(0)
    model, tokenizer = tool_agent.load_model(tiny_smol)
    chat = tool_agent.random_game(*tool_agent.make_rows(tool_agent.TRAINING_ROOMS, 1, rng), rng)
    token_ids, labels = tool_agent.tokens_and_labels(chat, tokenizer)
    turns = [message["content"] + tokenizer.eos_token for message in chat if message["role"] == "assistant"]
    assert tokenizer.decode(labels[labels != -100]) == "".join(turns)

    before = model(input_ids=token_ids[None], labels=labels[None]).loss.item()
    tool_agent.warm_up(model, tokenizer, [chat] * 3, batch_size=1)
    assert model(input_ids=token_ids[None], labels=labels[None]).loss.item() < before


def test_an_openenv_server_rewards_a_step(tool_agent, run_example, script, smol_tokenizer, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    pytest.importorskip("openenv")
    example, client_class = import_module("openenv_echo"), import_module("openenv.core").SyncEnvClient
    close, closed = client_class.close, set()

    def noted_close(client):
        close(client)
        closed.add(client)

    monkeypatch.setattr(client_class, "close", noted_close)
    script(smol_tokenizer, lambda number: [f"echo(message: {['ox', 'rabbit'][number % 2]})", "Done."])
    metrics = run_example(example, "--warm-up-chats", "2")
    assert metrics["rewards/Echo/mean"] == pytest.approx(0.4)  # Only the server knows that a letter is worth 0.1.
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (1, 0)
    assert metrics["grad_norm"] > 0
    assert len(closed) == example.ROLLOUTS


def test_the_benchmark_gives_both_trainers_the_same_tokens(tiny_smol, monkeypatch, capsys):
    pytest.importorskip("trl")
    options = ["--model", tiny_smol, "--steps", "1", "--generations", "2", "--longest-sleep", "0.01"]
    results = []
    for setting, workload in [("elbowroom", "plain"), ("elbowroom", "async"), ("trl-1-batch", "plain")]:
        monkeypatch.setattr(sys, "argv", ["bench_agents.py", *options, "--workloads", workload, "--only", setting])
        runpy.run_path(str(PACKAGE / "benchmarks" / "bench_agents.py"), run_name="__main__")
        results.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    assert len({result["tokens"] for result in results}) == 1
    assert all(0 < result["rollout"][0] < result["seconds"][0] for result in results)
