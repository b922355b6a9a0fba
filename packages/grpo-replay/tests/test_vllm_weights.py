"""Whole weights for a server, and vLLM in the trainer's process."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
from transformers import TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, InputError, ServerError
from elbowroom.grpo_replay.config.notices import notices
from elbowroom.grpo_replay.inference.vllm.whole_weights import WholeWeights

stand_ins = runpy.run_path(str(Path(__file__).with_name("vllm_stand_in.py")))
GAP = "sampling/sampling_logp_difference/mean"
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
POLICIES = {
    "all weights": ("llama", {}, None),
    "tied": ("llama", {"tie_word_embeddings": True}, None),
    "experts": ("mixtral", {"num_local_experts": 2}, None),
    "LoRA": ("llama", {}, {"target_modules": "all-linear", "use_rslora": True}),
    "LoRA on experts": ("mixtral", {"num_local_experts": 2}, EXPERTS),
    "LoRA and a head": ("llama", {}, {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
    "PiSSA": ("llama", {}, {"target_modules": ["v_proj"], "init_lora_weights": "pissa"}),
    "transposed LoRA": ("gpt2", {}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
}

pytestmark = pytest.mark.usefixtures("leaves_nothing_running")


@pytest.fixture
def saved(make_model, tokenizer, tmp_path):
    """A policy's folder and its `peft_config`."""

    def save(policy):
        kind, shape, lora = POLICIES[policy]
        make_model(kind, **shape).save_pretrained(folder := tmp_path / "policy")
        tokenizer.save_pretrained(folder)
        return str(folder), lora and peft.LoraConfig(task_type="CAUSAL_LM", r=2, **lora)

    return save


@pytest.fixture
def install(monkeypatch):
    def put(server=None):
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        for name, module in stand_ins["package"](server).items():
            monkeypatch.setitem(sys.modules, name, module)

    return put


@pytest.fixture
def on_trl_server(saved, make_trainer):
    servers = []

    def make(policy="all weights", prepare=id, **options):
        folder, lora = saved(policy)
        servers.append(server := stand_ins["StandIn"](folder, is_for_trl=True))
        prepare(server)
        options |= {"use_vllm": True, "vllm_server_base_url": server.url, "peft_config": lora}
        return make_trainer(folder, max_completion_length=3, disable_dropout=True, **options), server

    yield make
    for server in servers:
        server.stop()


@pytest.mark.parametrize("policy", POLICIES)
def test_trls_server_has_each_steps_weights(on_trl_server, column, logits_of, tmp_path, policy):
    trainer, server = on_trl_server(policy)
    trainer.train()
    assert max(column(trainer, GAP)) < 1e-4
    sent = len([path for path, _ in server.requests if path == "/collective_rpc"])
    trainer.evaluate([{"prompt": "1="}] * 6)  # Its three batches need the weights once.
    assert len([path for path, _ in server.requests if path == "/collective_rpc"]) == sent + 1
    torch.testing.assert_close(logits_of(server.model), logits_of(trainer.model), atol=1e-4, rtol=0)
    assert not torch.allclose(logits_of(server.base), logits_of(trainer.model), atol=1e-3)
    assert not (tmp_path / "run/vllm-adapters").exists()


def test_the_checks_leave_all_weights_as_they_were(on_trl_server, make_trainer, weights_of, same):
    trainer, server = on_trl_server()
    same(weights_of(trainer), weights_of(make_trainer()))
    same(server.model.state_dict(), server.base.state_dict())


def test_merging_lora_into_bf16_is_warned_of(make_model, make_policy, lora, caplog):
    policy = make_policy(peft.get_peft_model(make_model(), lora))
    for dtype in (torch.float32, torch.bfloat16):
        sent = dict(WholeWeights(policy, dtype))
        assert (sent["lm_head.weight"].dtype, sent["model.norm.weight"].dtype) == (dtype, torch.float32)
        assert ("rounds away" in caplog.text) == (dtype == torch.bfloat16)


def test_async_rollouts_send_the_weights_of_their_version(on_trl_server, weights_of):
    trainers = [on_trl_server(async_grpo=is_async, max_staleness=0, optim="sgd")[0] for is_async in (False, True)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*map(weights_of, trainers))


@pytest.mark.parametrize("ignored", ["", "lm_head", "1.mlp.down_proj"])
def test_a_server_that_ignores_new_weights_is_refused(on_trl_server, ignored):
    with pytest.raises(InputError, match="does not take up new weights"):
        on_trl_server(prepare=lambda server: setattr(server, "ignored", ignored))


@pytest.mark.parametrize(
    ("fault", "message"), [("ignored", "no longer samples from the policy"), ("restart", "has restarted")]
)
def test_a_server_that_loses_the_weights_stops_the_run(on_trl_server, fault, message):
    class Lose(TrainerCallback):
        def on_step_end(self, *_, **__):
            server.ignored = ""
            if fault == "restart":
                server.faults["/v1/completions"] = ["forget"]

    trainer, server = on_trl_server(callbacks=[Lose()])
    with pytest.raises(ServerError, match=message):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("policy", ["all weights", "LoRA on experts"])
def test_a_gpu_sends_them_over_nccl(on_trl_server, install, column, policy):
    trainer, server = on_trl_server(policy, install, use_cpu=False, bf16=False, vllm_group_port=4242)
    trainer.train()
    assert max(column(trainer, GAP)) < 1e-3
    paths = [path for path, _ in server.requests]
    assert ("/update_weights" in paths, "/collective_rpc" in paths) == (True, False)
    (joined,) = [body["init_info"] for path, body in server.requests if path == "/init_weight_transfer_engine"]
    assert (joined["master_port"], joined["world_size"]) == (4242, 2)


@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("policy", ["all weights", "LoRA", "LoRA on experts"])
def test_a_colocated_vllm_has_each_steps_weights(saved, install, make_trainer, column, device, policy, sleeps):
    install()
    folder, lora = saved(policy)
    options = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.5, "vllm_enable_sleep_mode": sleeps}
    asleep = []

    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            asleep.append(bool(llm.asleep))

    options |= {"callbacks": [Look()], "use_cpu": device == "cpu", "bf16": False, "max_completion_length": 3}
    trainer = make_trainer(folder, peft_config=lora, **options)
    llm = trainer._collector.runner.engine._backend._llm
    trainer.train()
    assert max(column(trainer, GAP)) < 1e-3
    assert asleep == [sleeps] * 2
    assert set(llm.levels) == ({1 if policy == "LoRA" else 2} if sleeps else set())
    assert (llm.options["gpu_memory_utilization"], "enable_lora" in llm.options) == (0.5, policy == "LoRA")
    assert not llm.waiting
    assert not Path(trainer.args.output_dir, "vllm-adapters").exists()


def test_a_colocated_vllm_takes_keywords_and_leaves_the_trainers_threads(
    install, make_trainer, model_folder, monkeypatch
):
    install()
    threads, seen = torch.get_num_threads(), []

    def start(**options):
        torch.set_num_threads(threads + 1)
        seen.append(options["max_model_len"])
        return stand_ins["LLM"](**options)

    monkeypatch.setattr(sys.modules["vllm"], "LLM", start)
    make_trainer(str(model_folder), use_vllm=True, vllm_engine_kwargs={"max_model_len": 77}, max_steps=1).train()
    assert (seen, torch.get_num_threads()) == ([77], threads)


def test_a_colocated_vllm_waits_for_tools(agents, make_agent, install, column, tmp_path):
    install()
    agents.make_model().save_pretrained(tmp_path / "agent")
    agents.make_tokenizer().save_pretrained(tmp_path / "agent")
    trainer = make_agent(str(tmp_path / "agent"), use_vllm=True, vllm_mode="colocate", max_steps=1, num_generations=2)
    trainer.train()
    assert column(trainer, "tools/call_frequency")[0] > 0
    assert max(column(trainer, GAP)) < 1e-3


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "server"),
        ({"vllm_gpu_memory_utilization": 0.3}, "server"),
        ({"vllm_gpu_memory_utilization": 0.7}, "colocate"),
        ({"vllm_enable_sleep_mode": True}, "colocate"),
        ({"vllm_max_model_length": 99}, "colocate"),
        ({"vllm_gpu_memory_utilization": 0.7, "vllm_mode": "server"}, "server"),
        ({"vllm_gpu_memory_utilization": 0.7, "vllm_server_port": 8000}, "server"),
        ({"vllm_gpu_memory_utilization": 0.7, "vllm_server_base_url": "http://host"}, "server"),
    ],
)
def test_the_mode_follows_from_the_options(options, mode):
    config = GRPOConfig(use_vllm=True, **options)
    config.__post_init__()  # The trainer validates it again.
    assert (config.vllm_mode, config.vllm_server_host, config.vllm_server_port) == (mode, "127.0.0.1", 8000)
    is_idle = mode == "server" and options.get("vllm_gpu_memory_utilization") == 0.7
    assert ("`vllm_gpu_memory_utilization`" in "".join(notices(config))) == is_idle


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_colocation_without_vllm_names_the_other_ways(make_trainer):
    with pytest.raises(InputError, match=r"not installed.*'server'.*`use_vllm=False`"):
        make_trainer("no model is looked for", use_vllm=True, vllm_mode="colocate")
