"""The rollout engine against each model's own forward: with a small cache, with pauses, and with each kernel."""

import dataclasses
import random
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model

from elbowroom.grpo_replay.inference import capacity
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.requests import Request
from elbowroom.grpo_replay.inference.runner import ModelRunner
from elbowroom.grpo_replay.inference.sampler import Sampling

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MIXED = ["sliding_attention", "full_attention"]
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
LINEAR |= {f"linear_{part}_head_dim": 4 for part in ("key", "value")}
LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
FAMILIES = {
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma4_text": {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "layer_types": MIXED * 2}
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0},
    "gpt_oss": {"head_dim": 16, "sliding_window": 18, "num_local_experts": 4, **EXPERTS},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR
    | {"num_experts": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    | EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False, **EXPERTS},
    "mamba": {"state_size": 4},
    "bloom": {},  # It decodes with its own cache.
}
STOPS = Sampling(frozenset([1, 2]), max_tokens=40, temperature=1.5)


def prompts_of(*lengths):
    rng = random.Random(0)
    return [tuple(rng.randrange(4, 40) for _ in range(length)) for length in lengths]


def ids_of(groups):
    return [completion.token_ids for group in groups for completion in group]


@pytest.fixture
def family(make_model, as_if_trained):
    def make(name):
        options = dict(FAMILIES[name])
        implementation, model = options.pop("attn_implementation", None), make_model(name, **options)
        if implementation:
            model.set_attn_implementation(implementation)
        return as_if_trained(model)  # Norms, sinks and biases get values that matter.

    return make


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of all chunks that are prefilled."""
    lengths, prefill = [], ModelRunner.prefill

    def noting(runner, chunks):
        lengths.extend(len(chunk.token_ids) for chunk in chunks)
        prefill(runner, chunks)

    monkeypatch.setattr(ModelRunner, "prefill", noting)
    return lengths


@pytest.mark.parametrize("name", FAMILIES)
def test_a_small_cache_and_the_kernels_change_nothing(family, make_policy, plain_logps, monkeypatch, prefilled, name):
    policy, prompts = make_policy(family(name)), prompts_of(37, 1, 17)
    sampling = dataclasses.replace(STOPS, min_tokens=18)
    roomy = LocalEngine(policy, sampling).generate(prompts, 3, seed=0)
    monkeypatch.setitem(capacity.PREFILL_TOKENS, "cpu", 24)
    monkeypatch.setattr("elbowroom.grpo_replay.inference.scheduler._HEADROOM", 1)
    engine = LocalEngine(policy, sampling, cache_bytes=0, cpu_kernels=True)
    prefilled.clear()
    tight = engine.generate(prompts, 3, seed=0)
    assert ids_of(tight) == ids_of(roomy)
    assert sum(prefilled) > 36 + 16 or name in ("bloom", "mamba")  # Where there are pages, some rows are preempted.
    for prompt, group in zip(prompts * 2, roomy + tight, strict=True):
        for completion in group:
            expected = plain_logps(policy.model, prompt, completion.token_ids, 1.5)
            assert completion.sampling_logps == pytest.approx(expected.tolist(), abs=5e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_paused_request_goes_on_from_its_cache(family, make_policy, plain_logps, prefilled, device, name):
    policy, appended = make_policy(family(name), device), prompts_of(19)[0]
    engine = LocalEngine(policy, Sampling(frozenset(range(1, 12)), None, repetition_penalty=1.2))
    requests = [Request(prompt, 60, str(n)) for n, prompt in enumerate(prompts_of(6) * 2)]
    prefilled.clear()
    with engine.session(requests, max_rows=2) as session:
        left = len(requests)
        while left:
            for request in session.step():
                if request.turn_start:
                    left -= 1
                else:
                    request.append(appended)
                    session.submit(request)
    assert sum(prefilled) == (5 + 2 * len(appended)) * (name != "bloom")
    for request in requests:
        expected = plain_logps(policy.model, request.prompt, request.token_ids).tolist()
        expected[request.turn_start - len(appended) : request.turn_start] = [0] * len(appended)
        assert request.logps == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_a_stop_string_ends_a_turn_with_the_token_that_completes_it(
    make_model, make_policy, plain_logps, tokenizer, device, name
):
    policy, prompts = make_policy(make_model(name, **FAMILIES.get(name, {})), device), prompts_of(3)
    free = Sampling(frozenset(), 12, suppressed_ids=(0, 1, 2, 3))
    (whole,) = ids_of(LocalEngine(policy, free).generate(prompts, 1, seed=0))
    string = tokenizer.decode(whole[3:6])
    engine = LocalEngine(policy, dataclasses.replace(free, stop_strings=("é", string)), decode=tokenizer.decode)
    ((completion,),) = engine.generate(prompts, 1, seed=0)
    assert (completion.token_ids, completion.truncated) == (whole[:6], False)

    with engine.session([request := Request(prompts[0], 12, "0/0/0")], 1) as session:
        while not session.step():
            pass
        request.append([9, 10])  # A GPU has decoded past the string, and must forget that.
        session.submit(request)
        while not session.step():
            pass
    assert request.logps[8:] == pytest.approx(
        plain_logps(policy.model, prompts[0], request.token_ids)[8:].tolist(), abs=2e-4
    )


@pytest.mark.parametrize("option", ["stop_strings", "stop"])
def test_a_trainer_takes_stop_strings(make_trainer, option):
    seen = []

    def note(completions):
        seen.extend(completions)
        return [0] * len(completions)

    make_trainer(reward=note, max_completion_length=30, generation_kwargs={option: list("0123456789")}).train()
    assert any(text[-1:].isdigit() for text in seen)
    assert not any(character.isdigit() for text in seen for character in text[:-1])
    with pytest.raises(ValueError, match="`stop_strings` must be text"):
        make_trainer(generation_kwargs={option: ["a", 3]})


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_prompts_of_any_lengths_decode_together_in_a_hybrid(family, make_policy, name):
    policy, calls = make_policy(family(name)), []
    engine = LocalEngine(policy, Sampling(frozenset(), 15))
    policy.model.register_forward_pre_hook(lambda *_: calls.append(1))
    engine.generate(prompts_of(*range(2, 10)), 2, seed=0)
    assert len(calls) == 8 + 15


def test_layers_that_read_the_same_keys_store_them_once(family, make_policy):
    layers = LocalEngine(make_policy(family("gemma4_text")), STOPS)._layout.layers
    assert (len(layers), layers.token_bytes()) == (4, {7: 2 * 2 * 16 * 4, None: 2 * 2 * 32 * 4})


@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, 3), (torch.float32, 16), (torch.bfloat16, 4)])
def test_the_cpu_kernels_follow_an_adapter_as_it_trains(
    make_model, make_policy, as_if_trained, plain_logps, dtype, rank
):
    model = make_model("qwen2", hidden_size=64).to(dtype)
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=5, target_modules="all-linear")).eval()
    engine, (prompt,) = LocalEngine(make_policy(model), STOPS, cpu_kernels=True), prompts_of(20)
    engine.generate([prompt], 1, seed=0)
    as_if_trained(model)
    for completion in engine.generate([prompt], 5, seed=0)[0]:
        expected = plain_logps(model, prompt, completion.token_ids, 1.5).tolist()
        assert completion.sampling_logps == pytest.approx(expected, abs=5e-4 if dtype == torch.float32 else 0.3)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("bf16", [False, True])
def test_graphs_follow_an_adapter_as_it_trains(make_model, make_policy, as_if_trained, plain_logps, caplog, bf16):
    model = make_model("qwen3", head_dim=16, num_hidden_layers=1).to(torch.bfloat16 if bf16 else torch.float32)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).eval()
    engine = LocalEngine(make_policy(model, "cuda", bf16=bf16), Sampling(frozenset(range(1, 4)), 20))
    as_if_trained(model)
    (prompt,) = prompts_of(20)
    for completion in engine.generate([prompt], 3, seed=0)[0]:
        expected = plain_logps(model, prompt, completion.token_ids).tolist()
        assert completion.sampling_logps == pytest.approx(expected, abs=0.2 if bf16 else 5e-4)
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("cause", ["makes the host wait", "gives other logits"])
def test_a_model_that_a_graph_cannot_hold_decodes_eagerly(make_model, make_policy, plain_logps, caplog, cause):
    policy = make_policy(make_model(), "cuda")
    if "wait" in cause:
        policy.model.model.norm.register_forward_hook(lambda _, __, output: output * float(output.max() < 1e9))
    else:
        is_capturing = torch.cuda.is_current_stream_capturing
        policy.model.model.norm.register_forward_hook(lambda _, __, output: -output if is_capturing() else output)
    ((completion,),) = LocalEngine(policy, STOPS).generate([[5, 6]], 1, seed=0)
    assert caplog.text.count(cause) == 1
    expected = plain_logps(policy.model, [5, 6], completion.token_ids, 1.5)
    assert completion.sampling_logps == pytest.approx(expected.tolist(), abs=2e-4)


def test_with_no_budget_a_cap_may_be_higher_than_the_memory_holds(make_model, make_policy, monkeypatch):
    monkeypatch.setattr(LocalEngine, "_cache_limit", lambda _: 100 * 256)  # A token takes 256 bytes.
    policy = make_policy(make_model(max_position_embeddings=10**9))
    (group,) = LocalEngine(policy, Sampling(frozenset(range(9)), None)).generate([[9, 10]], 4, seed=0)
    assert [completion.truncated for completion in group] == [False] * 4
    with pytest.raises(ValueError, match=r"grown to 64 tokens.* Lower `max_completion_length`"):
        LocalEngine(policy, Sampling(frozenset(), None)).generate([[9, 10]], 4, seed=0)


@pytest.mark.cuda
@needs_gpu
def test_graphs_do_not_depend_on_what_another_thread_does(make_model, make_policy, plain_logps, caplog, monkeypatch):
    policy = make_policy(make_model(), "cuda", bf16=True)  # All its float32 weights train.
    engine = LocalEngine(policy, Sampling(frozenset(), 40))

    def leave_autocast():
        with policy.hardware.autocast():
            pass

    def decode(request):
        with engine.session([request], 1) as session:
            while not session.step():
                (thread := threading.Thread(target=leave_autocast)).start()
                thread.join()
        return request.logps

    logps = decode(request := Request((5, 6), 40, ""))
    assert logps == pytest.approx(plain_logps(policy.model, [5, 6], request.token_ids).tolist(), abs=0.2)
    assert not caplog.text

    def invalidated(*_, **__):
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", invalidated)
    assert decode(Request((5, 6), 40, "")) == logps
    assert caplog.text.count("goes on eagerly") == 1
