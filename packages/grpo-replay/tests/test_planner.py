"""The model profile and the planner's strategies. tests_integration holds its predictions to real runs."""

import random
import re
from dataclasses import astuple, replace

import peft
import pytest
import torch
import transformers

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import LoadingSettings, MemorySettings, RewardSettings
from elbowroom.grpo_replay.memory.draft_sizes import DraftBytes
from elbowroom.grpo_replay.memory.footprint import memory_by_phase
from elbowroom.grpo_replay.memory.frozen import FrozenBytes
from elbowroom.grpo_replay.memory.plan import MemoryStrategy, Workload
from elbowroom.grpo_replay.memory.planner import make_plan
from elbowroom.grpo_replay.memory.profile import ModelProfile
from elbowroom.grpo_replay.memory.timing import step_time
from elbowroom.grpo_replay.memory.trace import CacheBytes, SavedBytes
from elbowroom.grpo_replay.memory.workload import describe_workload
from elbowroom.grpo_replay.model.hardware import Hardware
from elbowroom.grpo_replay.model.loading.spec import resolve_model
from elbowroom.grpo_replay.rewards.models import reward_callables

GIB = 2**30
UNQUANTIZED = FrozenBytes(
    13 * GIB, GIB // 4, GIB // 4, GIB // 12, 0, casts=0, lasting_casts=0, is_fp8=False, can_stream=True
)
SEVEN_B = ModelProfile(
    **{"frozen": UNQUANTIZED, "frozen_in_fp8": replace(UNQUANTIZED, total=7 * GIB, largest=GIB // 20, is_fp8=True)},
    **{
        "trainable_bytes": GIB // 8,
        "is_adapted": True,
        "can_checkpoint": True,
        "saved": SavedBytes(5 * 2**20, 0, True),
    },
    **{"itemsize": 2, "layers": 32, "width": 4096, "inner_width": 11008, "cache_width": 2048, "vocabulary": 32000},
    **{"context": None, "longest_shared": None, "head_gradient_bytes": 0, "is_tied": False},
    **{"largest_trainable": 2**20, "eager_heads": 0, "has_soft_cap": False},
    **{"longest_paged": None, "token_bytes": {None: 2**17}},
)


def settings(**options):
    return MemorySettings.of(GRPOConfig(**options))


def plan(budget, profile=SEVEN_B, shape=(256, 256, 4), is_gpu=True, **options):
    return make_plan(Workload(settings(memory_budget=budget, **options), profile, *shape, is_gpu))


@pytest.fixture
def describe():
    def workload_of(source, adapter=None, rewards=None, **options):
        config, hardware = GRPOConfig(max_completion_length=4, **options), Hardware(torch.device("cpu"), None)
        source = resolve_model(source, LoadingSettings.of(config), hardware, adapter, None)
        rewards = reward_callables(rewards, None, RewardSettings.of(config), hardware)
        return describe_workload(source, rewards, 3, MemorySettings.of(config), hardware, adapter)

    return workload_of


def smallest(*arguments, **options):
    """The budget that a refusal names."""
    with pytest.raises(ValueError, match="does not fit") as refusal:
        plan("1MiB", *arguments, **options)
    return re.search(r"would do is (\S+iB)", str(refusal.value))[1]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_a_refusal_names_a_budget_that_does(seed):
    rng = random.Random(seed)
    profile = replace(SEVEN_B, longest_shared=rng.choice([None, 0]), can_checkpoint=rng.random() < 0.8)
    arguments = profile, (rng.randint(1, 4000), rng.randint(1, 2000), rng.randint(1, 9)), seed % 2
    least = plan(smallest(*arguments), *arguments).budget
    with pytest.raises(ValueError, match="does not fit"):
        plan(least * 0.98, *arguments)
    for budget in (least, *(int(least * rng.uniform(1, 30)) for _ in range(5))):
        found = plan(budget, *arguments)
        assert found.peak <= budget
        assert profile.can_checkpoint or not found.strategy.activation_checkpointing


def test_savings_come_only_as_they_are_needed_and_fp8_is_only_suggested():
    assert plan("200GiB").strategy == MemoryStrategy(8, 32, False, False, None, 9 * 256, (36 * 256 + 16) * 2**17)
    assert plan("18GiB").strategy.weight_budget is None
    assert plan("18GiB").strategy != plan("200GiB").strategy
    assert plan("12GiB").strategy.weight_budget < 12 * GIB
    assert ("`fp8`" in plan("12GiB").advice, plan("200GiB").advice) == (True, "")


def test_a_refusal_suggests_fp8_where_that_would_fit():
    resident = replace(SEVEN_B, frozen=replace(UNQUANTIZED, can_stream=False))
    with pytest.raises(ValueError, match=r"would do is 1\d\.\d+GiB\. With `fp8`"):
        plan("12GiB", resident)


def test_what_is_set_by_hand_stays():
    options = {"micro_batch_size": 3, "rollout_batch_size": 5, "activation_checkpointing": False}
    options |= {"offload_activations": True, "weight_budget": "2GiB"}
    assert astuple(plan("200GiB", **options).strategy)[:5] == (3, 5, False, True, 2 * GIB)
    with pytest.raises(ValueError, match=r"left as it is: `weight_budget`\.$"):
        plan("8GiB", weight_budget="9GiB")
    with pytest.raises(ValueError, match="`weight_budget` must hold at least the largest module"):
        plan("8GiB", weight_budget=0)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_a_budget_is_refused_only_if_one_sequence_at_the_cap_cannot_fit(is_gpu):
    budget = smallest(shape=(256, 16384, 1), is_gpu=is_gpu, num_generations=2, per_device_train_batch_size=2)
    assert smallest(shape=(256, 16384, 64), is_gpu=is_gpu, micro_batch_size=8, rollout_batch_size=512) == budget
    strategy = plan(budget, shape=(256, 16384, 4), is_gpu=is_gpu).strategy
    assert (strategy.micro_batch_size, strategy.micro_batch_tokens, strategy.rollout_batch_size) == (8, 256 + 16384, 32)
    assert 256 + 16384 <= strategy.kv_cache_bytes / 2**17 < 8 * 16384


@pytest.mark.parametrize("is_gpu", [False, True])
def test_fewer_short_completions_are_scored_at_once_where_nothing_else_fits(is_gpu):
    # A limit on tokens lets all 8 completions of a short prompt in, and their logits are most of the peak.
    arguments = replace(SEVEN_B, vocabulary=262144, saved=SavedBytes(2**16, 0, True)), (256, 32, 1), is_gpu
    least = smallest(*arguments, micro_batch_size=1)
    assert smallest(*arguments) == smallest(*arguments, micro_batch_size=8) == least
    assert plan(least, *arguments).strategy.micro_batch_size < 8
    assert plan("8GiB", *arguments).strategy.micro_batch_size == 8
    assert plan("200GiB", *arguments).strategy.micro_batch_size == 8


def test_a_step_in_one_micro_batch_can_need_less_than_one_completion_at_a_time():
    # It holds no gradients of an earlier micro-batch beside autocast's copies of the adapter.
    profile = replace(SEVEN_B, trainable_bytes=GIB, frozen=replace(UNQUANTIZED, lasting_casts=GIB // 2))
    arguments = profile, (2048, 4, 1)
    whole, one_at_a_time = (plan(smallest(*arguments, micro_batch_size=size), *arguments) for size in (None, 1))
    assert whole.budget < one_at_a_time.budget
    assert whole.strategy.micro_batch_size == 8


def test_no_smaller_micro_batch_is_much_faster_than_the_plan():
    profile = replace(SEVEN_B, vocabulary=262144, saved=SavedBytes(2**16, 0, True))
    workload, sizes = Workload(settings(), profile, 256, 32, 1, is_gpu=True), set()
    for budget in range(14 * GIB, 17 * GIB, GIB // 4):  # The weights stop streaming in this range.
        chosen, by_hand = (plan(budget, profile, (256, 32, 1), micro_batch_size=size).strategy for size in (None, 1))
        assert step_time(workload, chosen) < 1.2 * step_time(workload, by_hand)
        sizes.add(chosen.micro_batch_size)
    assert min(sizes) < max(sizes) == 8


def test_a_window_takes_no_more_cache_at_any_length():
    def cache(window):
        workload = Workload(settings(), replace(SEVEN_B, token_bytes={window: 2**17}), 256, 16384, 4, is_gpu=True)
        return memory_by_phase(workload, MemoryStrategy(8, None, False, False, None))["rollout"]["KV cache"]

    assert cache(512) < cache(None) / 25


def test_a_budget_is_cut_to_what_the_device_has():
    found = make_plan(Workload(settings(memory_budget="200GiB"), SEVEN_B, 256, 256, 4, True, device_bytes=12 * GIB))
    assert (found.strategy, found.budget) == (plan("12GiB").strategy, 12 * GIB)
    assert "The device has only 12.00GiB" in str(found)


def test_checkpointing_spares_autocasts_copies_of_the_weights():
    profile = replace(SEVEN_B, frozen=replace(UNQUANTIZED, casts=13 * GIB))
    assert plan(None, profile).peak >= plan(None).peak + 13 * GIB
    assert plan("4GiB", profile).peak <= 4 * GIB


def test_a_gpus_rollout_holds_autocasts_copies_and_a_workspace_for_each_thread():
    def rollout(profile, **options):
        workload = Workload(settings(**options), profile, 256, 256, 4, is_gpu=True)
        return memory_by_phase(workload, MemoryStrategy(8, None, False, False, None))["rollout"]

    with_casts = replace(SEVEN_B, frozen=replace(UNQUANTIZED, lasting_casts=3 * GIB))
    assert rollout(with_casts)["rollout"] - rollout(SEVEN_B)["rollout"] == 3 * GIB
    assert [rollout(SEVEN_B, async_grpo=on)["libraries"] for on in (False, True)] == [96 * 2**20, 160 * 2**20]


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_weights_from_a_folder_are_those_of_the_loaded_model(
    describe, make_model, make_trainer, lora, tmp_path, family
):
    make_model(family).bfloat16().save_pretrained(tmp_path / family)
    profile = describe(tmp_path / family, lora).profile
    weights = list(make_trainer(tmp_path / family, peft_config=lora).model.parameters())
    sizes = [sum(weight.nbytes for weight in weights if weight.requires_grad == trains) for trains in (False, True)]
    assert [profile.frozen.total, profile.trainable_bytes] == sizes


def test_what_a_user_has_frozen_is_not_counted_as_trainable_nor_streamed(describe, make_model):
    (model := make_model()).requires_grad_(False).lm_head.requires_grad_()
    profile = describe(model).profile
    assert (profile.trainable_bytes, profile.frozen.can_stream) == (model.lm_head.weight.nbytes, False)


def test_a_checkpoint_that_cannot_be_read_in_place_is_held_while_it_loads(describe, make_model, lora, tmp_path):
    (model := make_model().bfloat16()).save_pretrained(tmp_path)
    assert describe(tmp_path, lora).profile.frozen.can_stream
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    frozen = describe(tmp_path, lora).profile.frozen
    assert not frozen.can_stream
    assert frozen.loading >= sum(weight.nbytes for weight in model.parameters())


def test_a_reward_model_counts_by_name_and_as_an_object(describe, make_model, tmp_path):
    reward_model = make_model(auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    reward_model.save_pretrained(tmp_path)
    workload = describe(make_model(), rewards=[len, str(tmp_path), reward_model])
    assert make_plan(workload).parts["reward models"] == 2 * sum(weight.nbytes for weight in reward_model.parameters())
    assert not workload.reward_loading_bytes
    reward_model.bfloat16().save_pretrained(tmp_path)
    assert describe(make_model(), rewards=str(tmp_path)).reward_loading_bytes == 2 * reward_model.num_parameters()


def test_eager_attentions_scores_and_an_unfused_optimisers_copies_count(describe, make_model):
    fused, eager = (describe(make_model(attn_implementation=name), share_prompts=False) for name in ("sdpa", "eager"))
    fused_peak, eager_peak = (make_plan(replace(workload, prompt_tokens=2000)).peak for workload in (fused, eager))
    assert eager_peak - fused_peak > eager.profile.layers * eager.profile.eager_heads * 8 * 2000**2 * 4 > 0
    model = make_model(vocab_size=2**16)
    parts = make_plan(describe(model, optim="adafactor", num_generations=2, per_device_train_batch_size=2)).parts
    assert parts["optimiser's step"] >= 2 * model.lm_head.weight.nbytes


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        *((family, {}) for family in ("llama", "gpt2", "qwen3", "gemma2", "gpt_neox", "opt", "mixtral", "bloom")),
        ("llama", None),
        ("llama", {"lora_dropout": 0.1}),
        ("llama", {"use_dora": True}),
    ],
)
def test_predicted_activations_are_those_that_a_micro_batch_saves(
    describe, make_model, make_policy, make_group, family, adapter
):
    model = make_model(
        family, hidden_size=128, intermediate_size=384, ffn_dim=384, word_embed_proj_dim=128, head_dim=32
    )
    if adapter is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **adapter))
    profile, policy, saved = describe(model).profile, make_policy(model), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    group = make_group([5] * 8, [[6] * 9] * 2)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), policy.scoring([group], training=True):
        weights = {weight.data_ptr() for weight in model.parameters()}
    real = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert (profile.longest_shared == 0) == (family == "bloom")
    tokens = 32 if family == "bloom" else 24
    assert tokens * profile.saved.per_token + profile.saved.per_micro_batch == pytest.approx(real, rel=0.15)


def with_draft(profile=SEVEN_B):
    layers = profile.frozen.total - GIB // 2
    sizes = DraftBytes({8: layers // 2, 4: layers * 5 // 16}, layers, GIB // 2, GIB // 24)
    return replace(profile, draft=sizes, multiplied_weights=layers // 2)


@pytest.mark.parametrize(("budget", "bits"), [("12GiB", 8), ("7GiB", 4), ("3GiB", None)])
def test_a_gpu_gives_a_draft_as_many_bits_as_fit(budget, bits):
    found = plan(budget, with_draft(), (128, 512, 1))
    assert (found.strategy.draft_bits, found.strategy.speculative_tokens) == (bits, None)
    assert found.peak <= found.budget
    assert re.search(
        rf"draft +an adaptive number of tokens, by {f'a copy of .* in {bits} bits' if bits else 'lookup'}", str(found)
    )


def test_there_is_no_draft_where_it_cannot_pay_or_is_not_wanted():
    cases = {"resident": plan("40GiB", with_draft()), "warm CPU": plan("12GiB", with_draft(), is_gpu=False)}
    cases |= {
        "off": plan("12GiB", with_draft(), speculative_tokens=0),
        "vLLM": plan("12GiB", with_draft(), use_vllm=True),
    }
    cases["recurrent"] = plan("12GiB", replace(with_draft(), model_cache=CacheBytes(2**17, 2**20)))
    assert {
        name for name, found in cases.items() if found.strategy.speculative_tokens != 0 or found.strategy.draft_bytes
    } == set()


def test_the_links_rate_decides_whether_a_cpu_drafts():
    workload = Workload(settings(memory_budget="12GiB"), with_draft(), 128, 512, 2, is_gpu=False)
    fast, slow = (make_plan(replace(workload, link_rate=rate)).strategy for rate in (1e11, 2e8))
    assert (fast.draft_bits, slow.draft_bits) == (None, 8)
