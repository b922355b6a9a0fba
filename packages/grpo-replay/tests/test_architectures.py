"""Scoring and rollout against each model's own forward, one sequence at a time."""

import random

import pytest
import torch

from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.sampler import Sampling

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
SHARED = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 4},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "olmo2": {},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.2},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "sliding_window": 3, **EXPERTS},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 6}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8},
}
NOT_SHARED = {
    "bloom": {},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False, **EXPERTS},
    "roberta": {"is_decoder": True, "pad_token_id": 2},  # its positions start after the padding token's id
    "minimax": {"head_dim": 8, "num_local_experts": 4, "block_size": 4, **EXPERTS},  # its cache cannot be reordered
    "rwkv": {"attention_hidden_size": 32, "rescale_every": 0},
}
WITH_STATE = ("mamba", "lfm2", "jamba")
CASES = [pytest.param(kind, options, True, id=kind) for kind, options in SHARED.items()]
CASES += [pytest.param(kind, options, False, id=f"{kind}-fallback") for kind, options in NOT_SHARED.items()]


def fallback_notes(caplog):
    return [record for record in caplog.records if "cannot share a prompt" in record.getMessage()]


def tokens(rng, shortest, longest):
    return [rng.randrange(4, 40) for _ in range(rng.randint(shortest, longest))]


@pytest.mark.parametrize(("kind", "options", "shares"), CASES)
def test_logps_and_gradients(make_model, make_policy, make_group, plain_logps, caplog, device, kind, options, shares):
    model = make_model(kind, **options)
    policy = make_policy(model, device, temperature=0.8, disable_dropout=True)
    rng = random.Random(kind)
    groups = [make_group(tokens(rng, 1, 7), [tokens(rng, 1, 6) for _ in range(size)]) for size in (3, 1, 4)]
    groups += [make_group([9], [[4], [5]]), make_group([4, 5, 6, 7], [[8, 9, 10], [11, 12, 13]])]
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    expected = torch.cat(
        [plain_logps(model, g.prompt.token_ids, c.token_ids, 0.8) for g in groups for c in g.completions]
    )
    upstream = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad(expected, weights, upstream, materialize_grads=True)
    for _ in range(2):
        with policy.scoring(groups, training=True) as scores:
            got = scores.logps[scores.mask]
            model.zero_grad()
            got.backward(upstream)
    gradients = tuple(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights)

    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    largest = max(gradient.abs().max().item() for gradient in expected_gradients)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4 * largest, rtol=1e-3)
    assert len(fallback_notes(caplog)) == (0 if shares else 1)


@pytest.mark.parametrize(("kind", "options", "shares"), CASES)
def test_rollout_records_the_models_logps(make_model, make_policy, plain_logps, caplog, device, kind, options, shares):
    model = make_model(kind, **options)
    sampling = Sampling(frozenset(range(1, 9)), max_tokens=9, temperature=1.5)
    prompts = [[9, 10, 11, 12, 13, 14], [15], [16, 17, 18], [19, 20, 21]]
    groups = LocalEngine(make_policy(model, device), sampling).generate(prompts, 3, seed=0)

    assert len({len(completion.token_ids) for group in groups for completion in group}) > 1
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            expected = plain_logps(model, prompt, completion.token_ids, 1.5)
            assert completion.sampling_logps == pytest.approx(expected.tolist(), abs=2e-4)
    assert ("cannot use the paged KV cache" not in caplog.text) == (shares or kind in WITH_STATE)


def test_a_layer_that_mixes_tokens_outside_attention_is_noticed(make_model, make_policy, make_group, caplog):
    model = make_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
    with make_policy(model).scoring([make_group([4, 5], [[6, 7], [8, 9]])], training=False):
        assert "outputs change" in fallback_notes(caplog)[0].getMessage()


def test_logits_that_are_changed_in_an_unknown_way_are_refused(make_model, make_policy):
    model = make_model()
    model.register_forward_hook(lambda module, args, output: setattr(output, "logits", output.logits.relu()))
    with pytest.raises(ValueError, match="changes its logits after the output head"):
        make_policy(model)
