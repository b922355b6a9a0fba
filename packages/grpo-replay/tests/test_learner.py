"""A step's gradient, however its groups came about and however it is cut."""

import copy
import dataclasses
import itertools
import math
import random

import pytest
import torch
from peft import LoraConfig

from elbowroom.grpo_replay.config.grpo_config import LOSS_TYPES
from elbowroom.grpo_replay.model.micro_batches import TokenLimit, micro_batches
from elbowroom.grpo_replay.types import completions_of


def gradient(trainer):
    return torch.cat([weight.grad.flatten() for weight in trainer.model.parameters() if weight.grad is not None])


@pytest.fixture
def groups(make_group):
    return [
        make_group(
            [4, 5, 6], [[7, 1], [8, 9, 10, 11], [1], [12, 13, 1]], advantage=[1, -2, 0, 0.5], truncated=[0, 1, 0, 0]
        ),
        make_group(
            [14], [[15, 16, 17, 18], [19, 1], [20] * 4, [21] * 4], advantage=[1, -1, 2, -2], truncated=[1, 0, 1, 1]
        ),
    ]


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_one_gradient_from_one_two_or_four_micro_batches(make_trainer, device, loss_type):
    gradients = []
    for pieces in (1, 2, 4, 8):
        trainer = make_trainer(
            use_cpu=device == "cpu",
            bf16=False,
            per_device_train_batch_size=16 // pieces,
            gradient_accumulation_steps=pieces,
            loss_type=loss_type,
            mask_truncated_completions=True,
            generation_kwargs={"eos_token_id": list(range(1, 8))},
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0,
            max_steps=1,
        )
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        trainer.train()
        gradients.append(before - torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach())
        assert 0 < trainer.state.log_history[0]["completions/clipped_ratio"] < 1
    assert gradients[0].norm() > 0.01
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=2e-6, rtol=1e-4)


def test_the_gradient_is_reinforce_over_unmasked_tokens(make_trainer, groups, plain_logps):
    trainer = make_trainer(mask_truncated_completions=True)
    trainer._learner.accumulate(groups, 0)
    got = gradient(trainer)
    trainer.model.zero_grad()
    kept = [(g.prompt.token_ids, c) for g in groups for c in g.completions if not c.truncated]
    loss = -sum(c.advantage * plain_logps(trainer.model, prompt, c.token_ids).sum() for prompt, c in kept) / 8
    loss.backward()
    torch.testing.assert_close(got, gradient(trainer))


@pytest.mark.parametrize("options", [{"temperature": 0.6}, {"top_p": 0.5}, {"top_k": 3, "repetition_penalty": 1.5}])
def test_with_no_update_recorded_logps_give_a_ratio_of_one(make_trainer, options):
    trainer = make_trainer(num_iterations=2, learning_rate=0.0, epsilon=1e-4, **options)
    trainer.train()
    fresh, reused = trainer.state.log_history[:2]
    assert reused["clip_ratio/region_mean"] == 0
    assert reused["grad_norm"] == pytest.approx(fresh["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(("ratio", "weight"), [(1.1, 1.1), (0.9, 0.9), (0.5, 0.0), (1.7, 1.7), (50.0, 2.0)])
def test_a_replayed_group_is_weighted_by_its_clipped_and_truncated_ratio(
    make_trainer, make_group, plain_logps, ratio, weight
):
    trainer = make_trainer()
    stored_ids, fresh_ids = [6, 7, 8, 9, 10, 11, 1], [12, 1]
    stored_logps, fresh_logps = (plain_logps(trainer.model, [4, 5], ids) for ids in (stored_ids, fresh_ids))
    ((weight * stored_logps.sum() - fresh_logps.sum()) / 9).backward()
    expected = gradient(trainer)
    trainer.model.zero_grad()

    recorded = tuple((stored_logps - math.log(ratio)).tolist())
    stored = make_group([4, 5], [stored_ids], version=1, advantage=[-1.0], sampling_logps=[recorded])
    fresh = make_group([4, 5], [fresh_ids], version=3, advantage=[1.0])
    trainer._learner.accumulate([fresh, dataclasses.replace(stored, replayed=True)], 3)
    torch.testing.assert_close(gradient(trainer), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("beta", "passes"), [(0.0, 0), (0.1, 2)])
def test_groups_with_no_signal_cost_no_pass_unless_kl_needs_it(make_trainer, beta, passes):
    trainer, with_gradients = make_trainer(reward=lambda prompts: [0.7] * len(prompts), beta=beta), []
    trainer.model.register_forward_pre_hook(lambda *_: with_gradients.append(torch.is_grad_enabled()))
    trainer.train()
    assert sum(with_gradients) == passes
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 1


def test_skipping_changes_neither_the_weights_nor_the_metrics(make_trainer):
    def sometimes_flat(completion_ids, trainer_state):
        useful = [0, 4, 8][trainer_state.global_step]
        return [float(ids[0]) * (index >= useful) for index, ids in enumerate(completion_ids)]

    options = {"max_steps": 3, "replay_buffer_size": 0, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    skipping, naive = (make_trainer(reward=sometimes_flat, **options) for _ in range(2))
    naive._learner._has_gradient = lambda completion: True
    for trainer in (skipping, naive):
        trainer.train()
    torch.testing.assert_close(skipping.model.state_dict(), naive.model.state_dict(), atol=1e-5, rtol=1e-4)
    for got, expected in zip(skipping.state.log_history[:3], naive.state.log_history, strict=False):
        times = {name: 0 for name in expected if "time" in name}
        assert got | times == pytest.approx(expected | times, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_the_model_as_it_began(make_trainer, make_model, groups, plain_logps, lora):
    original, model = make_model(), make_model()
    trainer = make_trainer(model, beta=0.1, peft_config=LoraConfig(target_modules="all-linear") if lora else None)
    trainer.train()
    assert [step["kl"] > 1e-5 for step in trainer.state.log_history[:2]] == [False, True]
    assert trainer._learner.reference.state_dict()["is_adapter_off"] == lora
    for group in trainer._learner.reference.with_logps(groups):
        for completion in group.completions:
            expected = plain_logps(original, group.prompt.token_ids, completion.token_ids)
            assert completion.ref_logps == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("checkpointing", [None, False])
def test_running_out_of_memory_turns_checkpointing_on_unless_forbidden(make_trainer, groups, checkpointing):
    options = {"per_device_train_batch_size": 4, "activation_checkpointing": checkpointing}
    unbroken, trainer, calls = make_trainer(**options), make_trainer(**options), []

    def fail_in_the_second_pass(*_):
        calls.append(True)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    trainer.model.register_forward_pre_hook(fail_in_the_second_pass)
    assert trainer._learner.accumulate(groups, 0) == pytest.approx(unbroken._learner.accumulate(groups, 0), abs=1e-6)
    torch.testing.assert_close(gradient(trainer), gradient(unbroken))
    assert (trainer._learner.oom_retry.size < unbroken._learner.oom_retry.size) == (checkpointing is False)
    assert trainer.model.model.layers[0].gradient_checkpointing == (checkpointing is None)


def test_the_experts_balancing_loss_is_the_models_own(make_trainer, make_model, make_group):
    model = make_model("mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
    expected = copy.deepcopy(model)(input_ids=torch.tensor([[4, 5, 6, 7]]), output_router_logits=True).aux_loss.item()
    metrics = make_trainer(model)._learner.accumulate([make_group([4, 5], [[6, 7, 1]], advantage=[1.0])], 0)
    assert (metrics["aux_loss"], metrics["loss"]) == pytest.approx((expected, 0.5 * expected - 1))


def test_a_mixtures_config_with_no_experts_has_no_balancing_loss(make_trainer, make_model, make_group):
    layers = {"layer_types": ["attention"] * 2, "shared_intermediate_size": 16, "mamba_n_heads": 8}
    model = make_model("granitemoehybrid", num_local_experts=0, router_aux_loss_coef=0.5, **layers)
    metrics = make_trainer(model)._learner.accumulate([make_group([4, 5], [[6, 7, 1]], advantage=[1.0])], 0)
    assert metrics["loss"] == pytest.approx(-1)


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_keep_order_respect_the_limit_and_cut_only_what_they_must(make_group, seed):
    rng = random.Random(seed)
    sizes, limit = [rng.randint(0, 6) for _ in range(5)], rng.randint(1, 9)
    groups = [make_group([n] * 9, [[n] * rng.randint(1, 5) for _ in range(size)]) for n, size in enumerate(sizes)]
    batches = list(micro_batches(groups, limit, TokenLimit(enough=rng.choice([math.inf, 30]))))
    assert [c for batch in batches for c in completions_of(batch)] == completions_of(groups)
    assert all(0 < len(completions_of(batch)) <= limit for batch in batches)
    assert sum(map(len, batches)) == sum(math.ceil(size / limit) for size in sizes)


@pytest.mark.parametrize(("prompt", "sizes"), [(128, [4, 4]), (200, [7, 1]), (2000, [8])])
def test_a_cpu_splits_a_long_group_unless_its_prompt_is_long_too(make_group, prompt, sizes):
    batches = micro_batches([make_group([1] * prompt, [[2] * 256] * 8)], 8, TokenLimit(enough=512))
    assert [len(completions_of(batch)) for batch in batches] == sizes


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_are_as_full_of_real_tokens_as_they_may_be(make_group, seed):
    rng = random.Random(seed)
    groups = [make_group([n] * 9, [[n] * rng.randint(1, 40) for _ in range(6)]) for n in range(4)]
    is_packed, most = seed % 2, rng.randint(56, 200)

    def tokens(batch):
        sequences = [9 + len(completion.token_ids) for completion in completions_of(batch)]
        return (
            sum(sequences) - 9 * (len(sequences) - len(batch))
            if is_packed
            else len(sequences) * 8 * -(-max(sequences) // 8)
        )

    batches = list(micro_batches(groups, 24, TokenLimit(most, math.inf, math.inf if is_packed else 0, 8)))
    assert [c for batch in batches for c in completions_of(batch)] == completions_of(groups)
    assert max(map(tokens, batches)) <= most < min(tokens(a + b) for a, b in itertools.pairwise(batches))
