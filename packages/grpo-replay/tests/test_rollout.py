import dataclasses

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.sampler import Sampler, Sampling

PROMPTS = [[9, 10, 11, 12, 13, 14], [15, 16]]
STOP_OFTEN = Sampling(frozenset(range(1, 7)), max_tokens=12)


def ids_of(groups):
    return [completion.token_ids for group in groups for completion in group]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.5},
        {"top_p": 0.999, "temperature": 3.0},  # more tokens than the first guess holds
        {"min_p": 0.1},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.7},
    ],
    ids=str,
)
@pytest.mark.parametrize("by_quantile", [False, True])
def test_tokens_follow_transformers_distribution_and_logps_are_from_before_truncation(options, device, by_quantile):
    torch.manual_seed(0)
    sampling, draws = Sampling(frozenset(), 1, **options), 20_000
    logits, history = torch.randn(1, 400, device=device) * 2, torch.arange(0, 400, 2, device=device)[None]
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or 400),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    expected = transformers.LogitsProcessorList(processors)(history, logits.clone()).softmax(-1)[0]

    seen = torch.zeros(draws, 400, dtype=torch.bool, device=device).index_fill(1, history[0], True)
    uniforms = torch.rand(draws, dtype=torch.float64, device=device)
    sampler, seen = (
        Sampler(sampling, 400, torch.device(device), by_quantile),
        seen if "repetition_penalty" in options else None,
    )
    drawn = sampler.draw(logits.expand(draws, -1), uniforms, uniforms.long(), seen)
    shares = drawn.tokens.bincount(minlength=400) / draws
    assert ((shares - expected).abs() <= 5 * (expected / draws).sqrt() + 3 / draws).all()
    common = expected * draws > 5
    chi_squared, freedom = (draws * (shares - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_squared < freedom + 4 * (2 * freedom).sqrt()
    assert not shares[expected == 0].any()
    whole = torch.distributions.Categorical(logits=logits[0] / sampling.temperature)
    torch.testing.assert_close(drawn.logps, whole.log_prob(drawn.tokens))
    torch.testing.assert_close(drawn.entropy[0], whole.entropy())


@pytest.mark.parametrize("share_prompts", [True, False])
def test_greedy_equals_generate(make_model, make_policy, device, share_prompts):
    model = make_model(hidden_size=256, intermediate_size=256)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    sampling = Sampling(frozenset([1]), 70, 66, repetition_penalty=1.3, suppressed_ids=(0, 7), greedy=True)
    groups = LocalEngine(make_policy(model, device, share_prompts=share_prompts), sampling).generate(PROMPTS, 2, 0)
    options = {"max_new_tokens": 70, "min_new_tokens": 66, "repetition_penalty": 1.3, "suppress_tokens": [0, 7]}
    for prompt, group in zip(PROMPTS, groups, strict=True):
        expected = model.generate(input_ids=torch.tensor([prompt], device=device), do_sample=False, **options)
        assert ids_of([group]) == [tuple(expected[0, len(prompt) :].tolist())] * 2


@pytest.mark.parametrize("share_prompts", [True, False])
def test_prompts_are_read_once_and_finished_rows_leave(make_model, make_policy, share_prompts):
    policy, shapes = make_policy(make_model(), share_prompts=share_prompts), []
    (engine := LocalEngine(policy, STOP_OFTEN)).generate(PROMPTS, 1, seed=0)  # The first rollout probes the KV cache.
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    lengths = [len(ids) for ids in ids_of(engine.generate(PROMPTS, 8, seed=0))]
    # The paged cache leaves a prompt's last token to the first decode step.
    steps = range(0 if share_prompts else 1, max(lengths))
    assert shapes[0].numel() == (6 if share_prompts else 12)
    assert shapes[1:] == [(sum(length > step for length in lengths), 1) for step in steps]
    assert shapes[-1][0] < 16


def test_a_seed_gives_the_same_rows_whatever_is_beside_them(make_model, make_policy):
    engine = LocalEngine(make_policy(make_model()), STOP_OFTEN)
    many = engine.generate(PROMPTS, 6, seed=1)
    assert ids_of(engine.generate(PROMPTS[:1], 3, seed=1)) == ids_of(many)[:3]
    assert ids_of(engine.generate(PROMPTS, 6, seed=2)) != ids_of(many)
    assert len(set(ids_of(many))) > 6


def test_a_stop_token_in_the_last_place_is_not_truncation(make_model, make_policy):
    sampling = dataclasses.replace(STOP_OFTEN, max_tokens=2, min_tokens=1)
    (group,) = LocalEngine(make_policy(make_model()), sampling).generate(PROMPTS[:1], 60, seed=0)
    assert {(len(c.token_ids), c.token_ids[-1] in sampling.stop_ids, c.truncated) for c in group} == {
        (2, True, False),
        (2, False, True),
    }


@pytest.mark.parametrize("max_tokens", [None, 50])
def test_completions_end_with_the_context(make_model, make_policy, max_tokens):
    policy = make_policy(make_model("gpt2", max_position_embeddings=10))
    groups = LocalEngine(policy, Sampling(frozenset(), max_tokens)).generate(PROMPTS, 1, seed=0)
    assert [len(ids) for ids in ids_of(groups)] == [4, 8]


def test_logits_that_are_not_finite_stop_the_run(make_model, make_policy):
    policy = make_policy(make_model())
    policy.model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="not finite"):
        LocalEngine(policy, STOP_OFTEN).generate(PROMPTS, 2, seed=0)


@pytest.mark.parametrize("chat", [False, True])
def test_every_declared_stop_token_finishes_a_completion(make_trainer, make_model, chat):
    model, seen = make_model(), []
    model.generation_config.eos_token_id = [1, 9]
    prompt = [{"role": "user", "content": "hi"}] if chat else "hi"

    def note(completion_ids):
        seen.extend(completion_ids)
        return [0] * len(completion_ids)

    options = {"per_device_train_batch_size": 128, "temperature": 5.0, "max_completion_length": 12, "max_steps": 1}
    trainer = make_trainer(model, note, [{"prompt": prompt}], **options)
    trainer.train()
    stops = {1, 9, 2} if chat else {1, 9}  # the template closes a turn with 2
    assert {ids[-1] for ids in seen if len(ids) < 12} == stops
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == sum(i[-1] not in stops for i in seen) / 128


def test_a_change_of_position_embeddings_is_said_once(make_model, make_policy, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = make_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    engine = LocalEngine(make_policy(model), dataclasses.replace(STOP_OFTEN, max_tokens=2))
    for length, warnings in ((5, 0), (20, 1), (20, 1)):
        engine.generate([[9] * length], 2, seed=0)
        assert caplog.text.count("changes its position embeddings") == warnings


def test_a_banned_token_that_has_all_the_weight_leaves_the_others_in_proportion(device):
    sampler = Sampler(Sampling(frozenset(), 1, suppressed_ids=(0,)), 4, torch.device(device))
    logits = torch.tensor([[500.0, 0.0, -torch.inf, 0.0]], device=device).expand(1000, -1)
    uniforms = torch.arange(1000, dtype=torch.float64, device=device) / 1000
    drawn = sampler.draw(logits, uniforms, uniforms.long(), None)
    assert drawn.tokens.bincount().tolist() == pytest.approx([0, 500, 0, 500], rel=0.15)
    assert (drawn.logps.unique().tolist(), drawn.entropy.unique().tolist()) == ([-500], [0])


def test_the_same_noise_draws_the_same_token_from_nearly_the_same_logits(device):
    torch.manual_seed(0)
    sampler, logits = Sampler(Sampling(frozenset(), 1), 1000, torch.device(device)), torch.randn(2000, 1000) * 2
    uniforms, nearby = torch.rand(2000, dtype=torch.float64, device=device), logits + 0.05 * torch.randn_like(logits)
    one, other = (sampler.draw(x.to(device), uniforms, uniforms.long(), None).tokens for x in (logits, nearby))
    assert (one == other).float().mean() > 0.95  # The inverse CDF gives about 0.7.
