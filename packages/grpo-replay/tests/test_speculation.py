"""Speculation against plain decoding and each model's own forward. tests_integration has it on streamed weights."""

import random
import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.requests import Request
from elbowroom.grpo_replay.inference.sampler import Sampling
from elbowroom.grpo_replay.inference.speculation.length import DraftLength, Speculation, SweepCosts
from elbowroom.grpo_replay.inference.speculation.lookup import Lookup
from elbowroom.grpo_replay.inference.speculation.low_bit import LowBitMatrix, low_bit_bytes

ENGINE = runpy.run_path(str(Path(__file__).with_name("test_engine.py")))
FAMILIES, prompts_of, ids_of = ENGINE["FAMILIES"], ENGINE["prompts_of"], ENGINE["ids_of"]
ATTENTION_ONLY = ["qwen3", "gemma2", "gemma4_text", "gpt_oss", "deepseek_v3"]


@pytest.fixture
def family(make_model, as_if_trained):
    return lambda name: as_if_trained(make_model(name, **FAMILIES[name]))


@pytest.fixture
def oracle(monkeypatch):
    """Makes the drafts those of known completions, with a share of wrong tokens."""

    def use(groups, wrong):
        rng = random.Random(0)

        def draft(_, request, length):
            group, number = map(int, request.seed.split("/")[1:])
            known = groups[group][number].token_ids[len(request.token_ids) :][:length]
            return [rng.randrange(40) if rng.random() < wrong else token for token in known]

        monkeypatch.setattr(Lookup, "draft", draft)

    return use


@pytest.mark.parametrize("seed", range(25))
def test_any_draft_gives_the_tokens_of_plain_decoding(family, make_policy, plain_logps, oracle, tokenizer, seed):
    rng, policy = random.Random(seed), make_policy(family(ATTENTION_ONLY[seed % 5]))
    options = {"min_tokens": 9, "top_k": 7, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.4, "greedy": True}
    options |= {"suppressed_ids": (5, 6), "suppressed_first_ids": tuple(range(7, 30)), "stop_strings": ("a", "bc")}
    chosen = dict(rng.sample(sorted(options.items()), rng.randint(0, 3)))
    sampling = Sampling(frozenset([1]), rng.choice([1, 2, 17, 50]), temperature=1.5, **chosen)
    prompts = prompts_of(*(rng.choice([1, 16, 17, 37]) for _ in range(3)))
    plain = LocalEngine(policy, sampling, decode=tokenizer.decode).generate(prompts, 3, seed)

    oracle(plain, rng.choice([0, 0.15, 0.6]))
    limits = {"cache_bytes": rng.choice([None, 0]), "cpu_kernels": rng.random() < 0.5}
    speculation = Speculation(rng.choice([1, 5, 40]))
    drafted = LocalEngine(policy, sampling, None, tokenizer.decode, **limits, speculation=speculation).generate(
        prompts, 3, seed
    )
    assert ids_of(drafted) == ids_of(plain)
    for prompt, group, plain_group in zip(prompts, drafted, plain, strict=True):
        for got, expected in zip(group, plain_group, strict=True):
            logps = plain_logps(policy.model, prompt, got.token_ids, 1.5).tolist()
            assert got.sampling_logps == pytest.approx(logps, abs=5e-4)
            assert got.truncated == expected.truncated
            assert got.sampling_entropy == pytest.approx(expected.sampling_entropy, abs=1e-2)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_right_drafts_take_one_sweep_for_each(family, make_policy, plain_logps, oracle, device, name):
    policy, sampling, prompts = make_policy(family(name), device), Sampling(frozenset(), 10), prompts_of(19)
    oracle(plain := LocalEngine(policy, sampling).generate(prompts, 2, seed=0), wrong=0)
    engine = LocalEngine(policy, sampling, speculation=Speculation(4), counts=(counts := Counter()))
    calls = []
    policy.model.register_forward_pre_hook(lambda *_: calls.append(1))
    (group,) = engine.generate(prompts, 2, seed=0)
    assert ids_of([group]) == ids_of(plain)
    assert (len(calls), counts) == (1 + 2, {"tokens": 20, "sweeps": 4})
    expected = plain_logps(policy.model, prompts[0], group[1].token_ids).tolist()
    assert group[1].sampling_logps == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("name", ["qwen3_5_text", "bloom"])
def test_a_model_that_cannot_be_set_back_decodes_plainly(family, make_policy, caplog, name):
    policy, sampling = make_policy(family(name)), Sampling(frozenset(), 9, greedy=True)
    drafted = LocalEngine(policy, sampling, speculation=Speculation(4)).generate(prompts_of(5), 2, seed=0)
    assert ids_of(drafted) == ids_of(LocalEngine(policy, sampling).generate(prompts_of(5), 2, seed=0))
    assert caplog.text.count("`speculative_tokens` has no effect") == 1


def test_no_draft_crosses_a_change_of_position_embeddings(make_model, make_policy, oracle):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    policy = make_policy(make_model("phi3", original_max_position_embeddings=16, rope_parameters=rope))
    sampling = Sampling(frozenset(), 20)
    oracle(plain := LocalEngine(policy, sampling).generate(prompts_of(5), 2, seed=0), wrong=0)
    drafted = LocalEngine(policy, sampling, speculation=Speculation(19)).generate(prompts_of(5), 2, seed=0)
    assert ids_of(drafted) == ids_of(plain)


def test_a_lookup_takes_the_longest_match_in_any_text_of_the_group():
    lookup, prompt = Lookup(), (1, 2, 3, 4, 5, 200_000, 0xD800)
    row, sibling, stranger = Request(prompt, 99, ""), Request(prompt, 99, ""), Request((7,), 99, "")
    for request in (row, sibling, stranger):
        lookup.add(request)
    stranger.token_ids += [9, 3, 4, 30]
    assert lookup.draft(row, 4) == []
    row.token_ids += [9, 3, 4]
    assert lookup.draft(row, 4) == [5, 200_000, 0xD800, 9]  # This is from the prompt.
    sibling.token_ids += [8, 9, 3, 4, 20, 21, 22]
    assert lookup.draft(row, 2) == [20, 21]
    row.token_ids += [40, 41, 9, 3, 4]
    assert lookup.draft(row, 9) == [40, 41, 9, 3, 4]  # Of equal matches, the one with most after it counts.


def test_the_drafts_length_follows_what_is_accepted():
    speculation = Speculation(None, 1, SweepCosts(16, 700, False, 12, 1), acceptance=0.8)
    length = DraftLength(speculation)
    first = length.choose(16)
    for _ in range(20):
        length.record(accepted=0, rejected=16)
    assert length.choose(16) <= 1
    for _ in range(40):  # Nothing is drafted meanwhile.
        length.record(0, 0)
    assert length.choose(16) > first // 2
    length.record(accepted=1000, rejected=1)
    assert 0 < first < length.choose(16)
    assert DraftLength(replace(speculation, costs=SweepCosts(16, 12, False, 12, 1))).choose(16) == 0
    assert DraftLength(replace(speculation, tokens=3)).choose(16) == 3


@pytest.mark.parametrize("seed", range(12))
def test_a_low_bit_product_is_as_near_as_its_bits_allow(device, seed):
    rng, bits, _ = random.Random(seed), [4, 8][seed % 2], torch.manual_seed(seed)
    outputs, inputs = rng.choice([16, 48, 80, 23]), rng.choice([32, 96, 128, 192, 20])
    weight = torch.randn(inputs, outputs, device=device).t() * torch.rand(outputs, 1, device=device)
    weight[0] = 0
    rows = torch.randn(rng.randint(1, 9), inputs + 1, device=device)[:, 1:]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    matrix = LowBitMatrix(weight.to(dtype), bits)
    got, expected = matrix(rows.to(dtype)), rows @ weight.t()
    is_int4 = matrix.nbytes < weight.numel()
    assert (got.dtype, matrix.nbytes) == (dtype, low_bit_bytes(outputs, inputs, bits))
    assert is_int4 == (bits == 4 and outputs != 23 and inputs != 20)
    assert (got - expected).norm() < (0.13 if is_int4 else 0.02) * expected.norm()


def test_tools_and_training_give_the_same_with_drafts(make_agent, weights_of, column):
    (plain := make_agent(optim="sgd")).train()
    (drafted := make_agent(optim="sgd", speculative_tokens=6)).train()
    torch.testing.assert_close(weights_of(drafted), weights_of(plain))
    assert column(drafted, "tools/call_frequency") == column(plain, "tools/call_frequency") != [0, 0]
    assert max(column(drafted, "rollout/tokens_per_sweep")) > 1
    assert column(plain, "rollout/tokens_per_sweep") == column(drafted, "link/rollout_bytes") == []


@pytest.mark.parametrize("options", [{"speculative_tokens": -1}, {"speculative_tokens": 4, "use_vllm": True}])
def test_a_draft_length_that_cannot_be_used_is_refused(options):
    with pytest.raises(ValueError, match="speculative_tokens"):
        GRPOConfig(**options)


def test_a_poor_draft_is_given_up_where_its_tokens_would_choose_more_experts():
    dense = Speculation(None, costs=SweepCosts(200, 12_000, overlaps=True), acceptance=0.1)
    sparse = replace(dense, costs=replace(dense.costs, expert_share=0.95, chosen_share=2 / 64))
    assert (0 < dense.expected_length(4) <= 2, sparse.expected_length(4)) == (True, 0)
    assert sparse.expected_length(256) > 0  # These rows choose every expert anyway.
