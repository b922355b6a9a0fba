"""TRL 1.20's own code, on the same tensors and the same scripts."""

import collections
import copy
import dataclasses
import functools
import inspect
import itertools
import random
from pathlib import Path

import pytest
import torch

import elbowroom.grpo_replay as ours
from elbowroom.grpo_replay.algorithms.losses import importance_weights
from elbowroom.grpo_replay.cli.recipe_rewards import RECIPE_REWARDS
from elbowroom.grpo_replay.config import trl_options
from elbowroom.grpo_replay.config.grpo_config import LOSS_TYPES, OPTIONS
from elbowroom.grpo_replay.config.notices import notices
from elbowroom.grpo_replay.inference.engine import LocalEngine

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

COMMON = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
COMMON |= {"num_generations": 4, "max_completion_length": 6}
COMMON[f"{'activation' if hasattr(trl.GRPOConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"] = False


@pytest.fixture
def make_pair(model_folder, tokenizer, tmp_path):
    """One script, run with each import."""

    def make(rewards, rows=8, peft_config=None, **options):
        data = datasets.Dataset.from_dict({"prompt": [f"{'x' * (n % 3)}{n}=" for n in range(rows)]})
        return [
            library.GRPOTrainer(
                model=str(model_folder),
                reward_funcs=copy.copy(rewards),
                args=library.GRPOConfig(str(tmp_path / library.__name__), **COMMON | options),
                train_dataset=data,
                eval_dataset=data,
                processing_class=tokenizer,
                peft_config=copy.deepcopy(peft_config),
            )
            for library in (ours, trl)
        ]

    return make


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.3},
        {"delta": 1.4, "beta": 0.1, "use_bias_correction_kl": False, "sapo_temperature_neg": 2.0},
        {"off_policy_mask_threshold": 0.1, "beta": 0.1, "vespo_k_neg": 1.0, "vespo_lambda_pos": 0.5},
    ],
)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_loss_and_gradient(make_pair, digit_reward, loss_type, level, extra):
    mine, theirs = make_pair(digit_reward, loss_type=loss_type, importance_sampling_level=level, **extra)
    torch.manual_seed(len(loss_type))
    logps = (-torch.rand(8, 5) * 3).requires_grad_()
    old, ref, advantages = logps.detach() + torch.randn(8, 5), -torch.rand(8, 5), torch.randn(8)
    mask = (torch.arange(5) < torch.tensor([5, 1, 0, 3, 2, 5, 1, 4])[:, None]).long()

    theirs._get_per_token_logps_and_entropies = lambda *_, **__: (logps, torch.zeros(8, 5), None)
    theirs.current_gradient_accumulation_steps = 1
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": ref}
    expected = theirs._compute_loss(theirs.model, inputs | {"num_items_in_batch": mask.sum()})

    loss = ours.policy_loss(logps, old, advantages, mask, mine.args, ref_logps=ref).loss
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logps), torch.autograd.grad(expected, logps))


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("scaling", ["group", "batch", "none"])
def test_advantages(make_pair, scaling, aggregation):
    rng = random.Random(0)
    table = [[rng.gauss(0, 1), rng.random()] for _ in range(12)]
    table[1][0] = table[6][0] = table[6][1] = None
    options = {"reward_weights": [0.5, 2.0], "scale_rewards": scaling, "multi_objective_aggregation": aggregation}
    rewards = [lambda **_: [row[0] for row in table], lambda **_: [row[1] for row in table]]
    _, theirs = make_pair(rewards, per_device_train_batch_size=12, **options)
    theirs.model.train()
    expected = theirs._generate_and_score_completions([{"prompt": "a"}] * 12)["advantages"]
    torch.testing.assert_close(ours.compute_advantages(table, 4, **options), expected)


def lora():
    from peft import LoraConfig

    return LoraConfig(r=4, target_modules="all-linear")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "loss_type": "grpo", "beta": 0.2},
        {"num_iterations": 2, "temperature": 0.7, "epsilon": 0.02, "peft_config": True, "beta": 0.1},
        {
            "mask_truncated_completions": True,
            "loss_type": "dr_grpo",
            "scale_rewards": "batch",
            "max_completion_length": 40,
        },
        {"loss_type": "cispo", "num_iterations": 2, "lr_scheduler_type": "cosine", "warmup_steps": 0.3},
        {"loss_type": "sapo", "entropy_coef": 0.05, "max_grad_norm": 0.1},
        {"optim": "adamw_torch", "weight_decay": 0.5, "adam_epsilon": 1e-3, "learning_rate": 1e-2},
        {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1},
        {"top_entropy_quantile": 0.37, "entropy_coef": 0.05, "num_iterations": 2, "beta": 0.1},
        {"use_adaptive_entropy": True, "entropy_target": 5.0, "entropy_coef": 0.1, "entropy_coef_delta": 0.2},
        {"use_adaptive_entropy": True, "entropy_coef": 0.01, "top_entropy_quantile": 0.6},
        {"loss_type": "vespo", "num_iterations": 2, "off_policy_mask_threshold": -0.05},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "num_iterations": 2, "learning_rate": 0.02},
        {"optim_args": "momentum=0.9,nesterov=true", "weight_decay": 0.1},
        {"optim": "adagrad", "optim_args": "eps=1e-2", "learning_rate": 0.01},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_same_completions_give_the_same_weights_and_logs(make_pair, digit_reward, monkeypatch, options):
    options = {"max_steps": 4, "shuffle_dataset": False, "optim": "sgd", "learning_rate": 0.1} | options
    options["generation_kwargs"] = {"suppress_tokens": [0]}  # TRL takes a last token of padding for a stop
    options["peft_config"] = lora() if options.get("peft_config") else None
    mine, theirs = make_pair(digit_reward, **options)
    sampled, run = [], LocalEngine.run

    def noting(self, episodes, seed, first):
        groups = run(self, episodes, seed, first)
        sampled.append([list(completion.token_ids) for group in groups for completion in group])
        return groups

    monkeypatch.setattr(LocalEngine, "run", noting)
    start = copy.deepcopy(mine.model.state_dict())
    mine.train()
    theirs._generate_single_turn = lambda *_, **__: (sampled.pop(0), None, None)
    theirs.train()

    assert not sampled
    assert any(not torch.equal(weight, start[name]) for name, weight in mine.model.state_dict().items())
    torch.testing.assert_close(mine.model.state_dict(), theirs.model.state_dict(), atol=2e-5, rtol=1e-3)
    for got, expected in zip(mine.state.log_history[:4], theirs.state.log_history[:4], strict=True):
        del expected["step_time"]
        if "gradient_accumulation_steps" in options:  # TRL averages these over its micro-batches, unweighted
            del expected["entropy"], expected["kl"]
        assert {name: got.get(name) for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)


def test_evaluation_has_the_same_metric_names(make_pair, digit_reward):
    mine, theirs = make_pair(digit_reward, beta=0.1)
    theirs.evaluate()
    mine.evaluate()
    assert set(mine.state.log_history[0]) >= set(theirs.state.log_history[0]) - {"eval_model_preparation_time"}


@pytest.mark.parametrize(
    ("rows", "accumulation", "per_generation", "iterations", "epochs"),
    [(7, 1, None, 1, 2), (9, 2, None, 2, 1), (6, 2, 3, 1, 2), (5, 3, 1, 1, 1.5)],
)
def test_epochs_last_as_many_steps(make_pair, digit_reward, rows, accumulation, per_generation, iterations, epochs):
    options = {"gradient_accumulation_steps": accumulation, "steps_per_generation": per_generation}
    options |= {"num_iterations": iterations, "num_train_epochs": epochs, "max_completion_length": 2}
    mine, theirs = (trainer.train() for trainer in make_pair(digit_reward, rows, **options))
    assert mine.global_step == theirs.global_step


def test_every_trl_option_is_of_one_kind_and_has_trls_default():
    fields = [field for field in dataclasses.fields(trl.GRPOConfig) if field.init]
    defaults = {f.name: f.default_factory() if f.default is dataclasses.MISSING else f.default for f in fields}
    listed = [*trl_options.IMPLEMENTED, *trl_options.NEEDLESS, *trl_options.REFUSED]
    assert len(listed) == len(set(listed))
    assert defaults.keys() <= set(listed)
    assert set(trl_options.IMPLEMENTED) <= OPTIONS.keys()
    config = ours.GRPOConfig(**defaults | {"log_completions": None})
    assert config.to_dict() == ours.GRPOConfig(vllm_mode="colocate", vllm_server_host="0.0.0.0").to_dict()
    assert notices(config) == []


def test_every_method_of_trls_trainer_is_ours_too_or_cannot_be_overridden():
    harmless = "_send_telemetry", "predict", "hyperparameter_search"
    methods = (name for name in dir(trl.GRPOTrainer) if inspect.isfunction(getattr(trl.GRPOTrainer, name)))
    for name in (name for name in methods if not hasattr(ours.GRPOTrainer, name) and name not in harmless):
        with pytest.raises(ValueError, match=f"never calls:\n- `{name}`"):
            type("Mine", (ours.GRPOTrainer,), {name: lambda self: None})("absent")


@pytest.mark.parametrize(
    ("template", "acting", "options"),
    [
        ("qwen2_5", "tools", {"loss_type": "grpo", "beta": 0.2, "entropy_coef": 0.05}),
        ("qwen3", "tools", {"num_iterations": 2, "importance_sampling_level": "sequence", "epsilon": 0.01}),
        ("qwen3", "environment_factory", {"max_tool_calling_iterations": 2, "reward_weights": [0.3]}),
        ("qwen2_5", "environment_factory", {"mask_truncated_completions": True, "max_completion_length": 50}),
        ("qwen2_5", "rollout_func", {"num_iterations": 2, "beta": 0.1, "epsilon": 0.01}),
    ],
)
def test_same_trajectories_give_the_same_weights_and_logs(agents, tmp_path, monkeypatch, template, acting, options):
    chat_template = (Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja").read_text()
    folder, scored = agents.save(tmp_path / "model", chat_template, context=2048), ([], [])

    def rollout_func(prompts, trainer):
        rng = random.Random(trainer.state.global_step)
        ids = [[rng.randrange(9, 99) for _ in range(rng.randint(2, 9))] + [agents.END] for _ in prompts]
        prompt_ids = [[9] * rng.randint(1, 2) for _ in prompts]
        masks = [[1] + [rng.randrange(2) for _ in row[1:]] for row in ids]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None, "env_mask": masks}

    def reward(seen, prompts, completions, completion_ids, **_):
        results = [[m for m in messages if m["role"] == "tool" or m.get("tool_calls")] for messages in completions]
        seen.append((prompts, completion_ids, [[m.get("tool_calls") or m for m in row] for row in results]))
        return [sum(ids) % 7 for ids in completion_ids]

    options = {"max_steps": 2, "shuffle_dataset": False, "optim": "sgd", "learning_rate": 0.1} | options
    argument = {"tools": [agents.add], "environment_factory": agents.Counter, "rollout_func": rollout_func}[acting]
    mine, theirs = (
        library.GRPOTrainer(
            folder,
            [functools.partial(reward, seen)],
            library.GRPOConfig(str(tmp_path / library.__name__), **COMMON | {"max_completion_length": 200} | options),
            datasets.Dataset.from_list(agents.rows()),
            **{acting: argument},
        )
        for library, seen in zip((ours, trl), scored, strict=True)
    )
    # TRL asks for each turn by its whole history, so it gets ours only if it has added the same tokens.
    turns, run = collections.defaultdict(list), LocalEngine.run

    def noting(self, episodes, seed, first):
        groups = run(self, episodes, seed, first)
        for episode, completion in zip(itertools.chain(*episodes), itertools.chain(*groups), strict=True):
            history, mask = episode.prompt.token_ids, completion.loss_mask or [True] * len(completion.token_ids)
            for is_own, pairs in itertools.groupby(zip(mask, completion.token_ids, strict=True), lambda pair: pair[0]):
                tokens = [token for _, token in pairs]
                turns[history] += [tokens] * is_own
                history += tuple(tokens)
        return groups

    monkeypatch.setattr(LocalEngine, "run", noting)
    start = copy.deepcopy(mine.model.state_dict())
    mine.train()
    theirs._generate_single_turn = lambda rows, *_, **__: ([turns[tuple(ids)].pop(0) for ids in rows], None, None)
    theirs.train()

    assert scored[0] == scored[1]
    assert any(not torch.equal(weight, start[name]) for name, weight in mine.model.state_dict().items())
    torch.testing.assert_close(mine.model.state_dict(), theirs.model.state_dict(), atol=2e-5, rtol=1e-3)
    for got, expected in zip(mine.state.log_history[:2], theirs.state.log_history[:2], strict=True):
        del expected["step_time"]
        assert {name: got.get(name) for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"peft_config": True, "beta": 0.1}),
        ("qwen2_5_vl", {"num_iterations": 2}),
        ("qwen3_vl", {"beta": 0.1}),
        ("qwen3_5", {"peft_config": True}),
        ("gemma3", {"loss_type": "grpo"}),
    ],
)
def test_same_images_give_the_same_weights_and_logs(vision, digit_reward, tmp_path, monkeypatch, family, options):
    options = {"max_steps": 2, "shuffle_dataset": False, "optim": "sgd", "learning_rate": 0.1} | options
    folder, peft_config = vision.save(family, tmp_path / "model"), lora() if options.pop("peft_config", None) else None
    options["generation_kwargs"] = {"suppress_tokens": [0, vision.VIDEO]}
    mine, theirs = (
        library.GRPOTrainer(
            folder,
            digit_reward,
            library.GRPOConfig(str(tmp_path / library.__name__), **COMMON | options),
            datasets.Dataset.from_list(vision.rows()),
            processing_class=vision.make_processor(family),
            peft_config=copy.deepcopy(peft_config),
        )
        for library in (ours, trl)
    )
    sampled, run = [], LocalEngine.run

    def noting(self, episodes, seed, first):
        groups = run(self, episodes, seed, first)
        prompts = [list(episode.prompt.token_ids) for episode in itertools.chain(*episodes)]
        sampled.append((prompts, [list(completion.token_ids) for completion in itertools.chain(*groups)]))
        return groups

    def replaying(prompt_ids, *_, **__):
        prompts, completions = sampled.pop(0)
        assert prompt_ids == prompts
        return completions, None, None

    monkeypatch.setattr(LocalEngine, "run", noting)
    start, theirs._generate_single_turn = copy.deepcopy(mine.model.state_dict()), replaying
    mine.train()
    theirs.train()

    changed = [name for name, weight in mine.model.state_dict().items() if not torch.equal(weight, start[name])]
    assert {"vis" in name for name in changed} == {True, False}
    torch.testing.assert_close(mine.model.state_dict(), theirs.model.state_dict(), atol=2e-5, rtol=1e-3)
    for got, expected in zip(mine.state.log_history[:2], theirs.state.log_history[:2], strict=True):
        del expected["step_time"]
        assert {name: got.get(name) for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask"])
def test_vespo_and_the_off_policy_mask_with_importance_weights(make_pair, digit_reward, mode):
    options = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.2}
    mine, theirs = make_pair(digit_reward, loss_type="vespo", off_policy_mask_threshold=0.05, **options)
    torch.manual_seed(0)
    logps = (-torch.rand(8, 5) * 3).requires_grad_()
    old, sampled, advantages = *(logps.detach() + torch.randn(2, 8, 5) / 4), torch.randn(8)
    mask = torch.arange(5) < torch.tensor([5, 1, 2, 3, 2, 5, 1, 4])[:, None]
    theirs._get_per_token_logps_and_entropies = lambda *_, **__: (logps, torch.zeros(8, 5), None)
    theirs.current_gradient_accumulation_steps, theirs.use_vllm = 1, True
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "sampling_per_token_logps": sampled}
    expected = theirs._compute_loss(theirs.model, inputs | {"num_items_in_batch": mask.sum()})
    weights = importance_weights(old, sampled, torch.ones(len(mask)), mask, mine.args)
    loss = ours.policy_loss(logps, old, advantages, mask, mine.args, weights=weights, sampling_logps=sampled).loss
    torch.testing.assert_close(torch.autograd.grad(loss, logps), torch.autograd.grad(expected, logps))


def test_the_rewards_that_trls_recipes_name_give_trls_values():
    from trl import rewards

    rng, parts = random.Random(0), ["<think>", "</think>", "a", "\n"]
    chats = [[{"role": "assistant", "content": "".join(rng.choices(parts, k=4))}] for _ in range(200)]
    assert RECIPE_REWARDS["think_format_reward"](chats) == rewards.think_format_reward(chats)
    ids = [[0] * length for length in (1, 1024, 1025, 1200, 1280, 1281)]
    assert RECIPE_REWARDS["get_soft_overlong_punishment"](ids) == rewards.get_soft_overlong_punishment(1280, 256)(ids)
