"""Rollouts on a server. Those that inject no fault also run against a real one:

    ELBOWROOM_VLLM_URL=http://127.0.0.1:8000 pytest test_vllm.py

It must serve, in float32, the model whose folder or name is in ELBOWROOM_VLLM_MODEL, and share this file system.
"""

import json
import os
import runpy
import statistics
import threading
import urllib.request
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

StandIn = runpy.run_path(str(Path(__file__).with_name("vllm_stand_in.py")))["StandIn"]
REAL = os.environ.get("ELBOWROOM_VLLM_URL")
COMPLETE, LOAD = "/v1/completions", "/v1/load_lora_adapter"

pytestmark = pytest.mark.usefixtures("leaves_nothing_running")


@pytest.fixture
def server(model_folder):
    yield (stand_in := StandIn(model_folder, "secret"))
    stand_in.stop()


@pytest.fixture
def on_stand_in(make_trainer, server, lora):
    defaults = {"use_vllm": True, "vllm_server_base_url": server.url, "vllm_api_key": "secret", "peft_config": lora}
    return lambda *model, **options: make_trainer(*model, **defaults | {"max_completion_length": 3} | options)


@pytest.fixture
def on_any(request, make_trainer, lora):
    if not REAL:
        return request.getfixturevalue("on_stand_in")
    model, lora.r = AutoModelForCausalLM.from_pretrained(os.environ["ELBOWROOM_VLLM_MODEL"], dtype=torch.float32), 8
    defaults = {"use_vllm": True, "vllm_server_base_url": REAL, "peft_config": lora}
    return lambda **options: make_trainer(model, **defaults | options)


def adapters(trainer):
    key = trainer.args.vllm_api_key or os.environ.get("VLLM_API_KEY")
    request = urllib.request.Request(
        f"{trainer.args.vllm_server_base_url}/v1/models", headers={"Authorization": f"Bearer {key}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return [each["id"] for each in json.load(reply)["data"] if each["parent"]]


@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"top_p": 0.5}])
def test_the_server_has_each_steps_weights_and_nothing_is_left(on_any, column, tmp_path, sampling):
    names = []

    class Look(TrainerCallback):
        def on_step_end(self, *_, **__):
            names.extend(adapters(trainer))

    (trainer := on_any(max_steps=3, callbacks=[Look()], **sampling)).train()
    assert max(column(trainer, "sampling/sampling_logp_difference/mean")) < 1e-3
    assert column(trainer, "sampling/importance_sampling_ratio/mean") == pytest.approx([1] * 3, abs=5e-3)
    assert len(set(names)) == len(names) == 3
    assert trainer.evaluate([{"prompt": "1="}])["eval_completions/max_length"] <= 6
    assert not adapters(trainer)
    assert not (tmp_path / "run/vllm-adapters").exists()


def test_the_async_trainer_learns_on_it(on_any, column):
    (trainer := on_any(async_grpo=True, max_steps=40, replay_buffer_size=4, per_device_train_batch_size=16)).train()
    rewards = column(trainer, "reward")
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.05
    assert max(column(trainer, "async/staleness")) > 0


def test_faults_and_a_restart_change_nothing(on_stand_in, server, weights_of, same, tmp_path):
    class Restart(TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            if state.global_step == 1:
                server.stop()
                threading.Timer(0.5, server.start).start()
            elif state.global_step == 2:
                server.faults[COMPLETE].append("forget")

    (calm := on_stand_in(max_steps=3)).train()
    trainer = on_stand_in(max_steps=3, callbacks=[Restart()], vllm_request_timeout=1.5)
    server.faults = {COMPLETE: [0.1, 0.1, 500, "drop", 429, 2.0], LOAD: [503, "lose"]}
    trainer.train()
    same(weights_of(trainer), weights_of(calm))
    assert not any(server.faults.values())
    trainer.save_model()
    assert "secret" not in (tmp_path / "run/grpo_config.json").read_text() + repr(trainer.args)


def test_a_batchs_prompts_are_sent_at_once(on_stand_in, server):
    meetings = []
    server.barrier = threading.Barrier(2, action=lambda: meetings.append(1))
    on_stand_in(num_generations=5, per_device_train_batch_size=10, vllm_max_retries=0).train()
    assert len(meetings) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_a_sync_that_keeps_failing_is_an_error_and_old_weights_are_never_used(on_stand_in, server, is_async):
    class Break(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            server.faults, server.requests = {LOAD: [500] * 9}, []

    trainer = on_stand_in(callbacks=[Break()], vllm_max_retries=2, async_grpo=is_async, max_staleness=0)
    with pytest.raises(ConnectionError, match="adapter could not be loaded"):
        trainer.train()
    paths = [path for path, _ in server.requests]
    assert (paths.count(LOAD), paths.count(COMPLETE), server.adapters) == (3, 0, {})


def test_a_crash_does_not_wait_for_a_slow_server(on_stand_in, server):
    class Crash(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyError

    trainer = on_stand_in(async_grpo=True, callbacks=[Crash()])
    server.faults = {COMPLETE: [0.0, 0.0, 60.0, 60.0]}
    with pytest.raises(KeyError):
        trainer.train()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda server: setattr(server, "is_raw", True), {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        (lambda server: server.base.lm_head.weight.data.neg_(), {}, r"It serves .*model.*Check its `--model`"),
        (
            lambda server: setattr(server, "takes_adapters", False),
            {},
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora",
        ),
        (lambda server: server.stop(), {"vllm_server_timeout": 0}, "no healthy vLLM.*'colocate'.*`use_vllm=False`"),
        (lambda server: setattr(server, "ignored", ""), {}, "does not take up the adapter"),
        (lambda server: setattr(server, "ignored", "mlp"), {}, "does not take up the adapter"),
        (id, {"vllm_api_key": "wrong"}, "`vllm_api_key`"),
        (id, {"peft_config": None}, "no LoRA adapter. They cannot go whole, as .* VLLM_SERVER_DEV_MODE=1"),
        (id, {"vllm_server_base_url": "127.0.0.1:1"}, "must look like"),
    ],
)
def test_a_wrong_server_is_named_at_the_start(on_stand_in, server, change, options, message):
    change(server)
    with pytest.raises((ValueError, ConnectionError), match=message):
        on_stand_in(**options)
    assert not server.adapters


def test_a_stop_string_ends_a_completion_on_the_server(on_stand_in, column):
    seen = []

    def note(completions):
        seen.extend(completions)
        return [0] * len(completions)

    trainer = on_stand_in(None, note, max_completion_length=60, generation_kwargs={"stop_strings": list("0123456789")})
    trainer.train()
    assert not any(character.isdigit() for text in seen for character in text[:-1])
    assert column(trainer, "completions/clipped_ratio") == [0, 0]


@pytest.mark.parametrize(("sampling", "tolerance"), [({}, 9.0), ({"top_p": 0.5}, 9.0), ({}, 0.15)])
def test_a_server_that_starts_to_ignore_the_adapter_stops_the_run_at_once(on_stand_in, server, sampling, tolerance):
    class Ignore(TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            server.ignored = "" if state.global_step == 2 else None

    trainer = on_stand_in(callbacks=[Ignore()], max_steps=4, vllm_logprob_tolerance=tolerance, **sampling)
    with pytest.raises(ConnectionError, match=r"After step 2, .* samples from the base model"):
        trainer.train()
    assert trainer.state.global_step == 2


def test_the_checks_leave_the_weights_as_they_were(on_stand_in, make_trainer, lora, weights_of, same):
    same(weights_of(on_stand_in()), weights_of(make_trainer(peft_config=lora)))


def test_lora_on_stacked_experts_is_marked_and_checked_apart(make_model, make_trainer, tokenizer, tmp_path):
    make_model("mixtral", num_local_experts=2).save_pretrained(folder := tmp_path / "experts")
    tokenizer.save_pretrained(folder)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    server = StandIn(folder)
    try:
        options = {"use_vllm": True, "vllm_server_base_url": server.url, "peft_config": lora}
        make_trainer(str(folder), **options)
        assert all(body["is_3d_lora_weight"] for path, body in server.requests if path == LOAD)
        server.ignored = "experts"
        with pytest.raises(ValueError, match="does not take up the adapter on the experts"):
            make_trainer(str(folder), **options)
    finally:
        server.stop()
