"""Rollouts on streamed weights: the draft's copy, chosen experts, and the bytes that cross the link."""

import os

import pytest
import torch
import transformers
from peft import LoraConfig

from checkpoints import write_tokenizer
from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy
from elbowroom.offload_weights import streaming_handle
from elbowroom.offload_weights.tiers import place, rates

pytestmark = pytest.mark.skipif(os.name != "posix", reason="streaming from disk needs it")
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "vocab_size": 512, "eos_token_id": 2, "bos_token_id": 2, "pad_token_id": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt2": {"n_positions": 64},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8},
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}


@pytest.fixture
def link(monkeypatch):
    """Sets the rate that the planner is told."""
    return lambda rate: monkeypatch.setattr("elbowroom.grpo_replay.trainer.inputs.measure_link", lambda *_: rate)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains from a bf16 checkpoint in float32. `share` is the weight budget, as a share of the weights."""
    monkeypatch.setattr("elbowroom.grpo_replay.report.files.RunFiles.plot_reward", lambda _: None)

    def run(family="llama", share=None, device="cpu", lora=(), **options):
        torch.manual_seed(0)
        shape = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family], initializer_range=0.05)
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
        if not (folder := tmp_path / family).exists():
            model.save_pretrained(folder)
            write_tokenizer(folder, 512)
        size, sampled = 4 * model.num_parameters(), []

        def reward(completion_ids):
            sampled.append(completion_ids)
            return [ids[0] for ids in completion_ids]

        settings = {"max_steps": 2, "num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 12}
        settings |= {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
        settings |= {"logging_steps": 1, "model_init_kwargs": {"dtype": torch.float32}, "use_cpu": device == "cpu"}
        config = GRPOConfig(tmp_path / "run", weight_budget=share and int(share * size), **settings | options)
        adapter = {"r": 2, "target_modules": "all-linear", "init_lora_weights": "gaussian"} | dict(lora or ())
        trainer = GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)(
            folder,
            reward,
            config,
            [{"prompt": "7 8 9 " * count} for count in range(1, 5)],
            peft_config=None if lora is None else LoraConfig(**adapter),
        )
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:  # The adapter matters, so a draft without it would be rejected.
                weight.data.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)) * 0.02)
        trainer.train()
        trainer.sampled, trainer.budget = sampled, share and int(share * size)
        return trainer

    return run


def column(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def draft_of(trainer):
    return trainer._collector.runner.engine.draft_model


def assert_same_run(got, expected):
    assert got.sampled == expected.sampled
    weights = (
        {n: w.detach().clone() for n, w in t.model.named_parameters() if w.requires_grad} for t in (got, expected)
    )
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora"), [*((name, ()) for name in FAMILIES), ("qwen3_moe", EXPERTS), ("gpt_oss", EXPERTS)], ids=str
)
def test_a_copy_changes_no_result_and_saves_most_bytes(train, link, device, family, lora):
    link(1e6)
    resident, plain = train(family, None, device, lora), train(family, 0.55, device, lora, speculative_tokens=0)
    drafted = train(family, 0.55, device, lora)
    assert_same_run(plain, resident)
    assert_same_run(drafted, resident)
    assert column(plain, "rollout/tokens_per_sweep") == [1, 1]
    assert min(column(drafted, "rollout/tokens_per_sweep")) > 3
    assert column(drafted, "link/rollout_bytes")[1] < 0.75 * column(plain, "link/rollout_bytes")[1]
    stats, head = streaming_handle(drafted.model).stats, drafted._collector.policy.head_copy
    assert head.dtype == torch.bfloat16
    assert stats.peak_bytes + draft_of(drafted).nbytes + head.nbytes <= drafted.budget


@pytest.mark.parametrize(("share", "bits"), [(0.4, 8), (0.27, 4), (0.17, None)])
def test_a_smaller_budget_drafts_in_fewer_bits_and_then_by_lookup(train, link, device, share, bits):
    link(1e6)
    trainer = train(share=share, device=device, temperature=0.3, repetition_penalty=0.7)
    assert_same_run(trainer, train(device=device, temperature=0.3, repetition_penalty=0.7))
    assert (trainer._memory.strategy.draft_bits, draft_of(trainer) is None) == (bits, bits is None)
    assert max(column(trainer, "rollout/tokens_per_sweep")) > (2 if bits else 1)


@pytest.mark.parametrize("options", [{"fp8": True}, {"async_grpo": True, "max_staleness": 0}, {"beta": 0.1}], ids=str)
def test_a_copy_goes_with_other_options(train, link, device, options):
    link(1e6)
    drafted = train(share=0.28 if "fp8" in options else 0.5, device=device, speculative_tokens=8, **options)
    assert_same_run(drafted, train(device=device, **options))
    assert min(column(drafted, "rollout/tokens_per_sweep")) > 2
    assert min(column(drafted, "link/update_bytes")) > 0


def test_the_copy_follows_all_weights_as_they_train(train, link, device):
    link(1e6)
    options = {"lora": None, "device": device, "learning_rate": 3.0, "max_steps": 3, "temperature": 0.3}
    drafted, plain = train(share=0.6, **options), train(share=0.6, speculative_tokens=0, **options)
    assert_same_run(drafted, plain)
    assert min(column(drafted, "rollout/tokens_per_sweep")) > 5
    with pytest.MonkeyPatch.context() as patch:
        refresh = type(draft_of(drafted)).refresh
        patch.setattr(type(draft_of(drafted)), "refresh", lambda draft: draft.nbytes or refresh(draft))
        stale = train(share=0.6, **options)
    assert_same_run(stale, plain)
    assert column(stale, "rollout/tokens_per_sweep")[-1] < 0.7 * column(drafted, "rollout/tokens_per_sweep")[-1]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("lora", "share"), [((), 0.235), ((), 0.35), (None, 0.35)], ids=["4 bits", "8 bits", "all weights"]
)
def test_a_gpu_drafts_with_its_default_options(train, lora, share):
    trainer = train(share=share, device="cuda", lora=lora, bf16=None, model_init_kwargs=None, speculative_tokens=8)
    assert draft_of(trainer).nbytes > 0
    assert min(column(trainer, "rollout/tokens_per_sweep")) > 2


def test_a_cpu_drafts_only_from_a_slow_disk_or_by_hand(train, monkeypatch):
    warm, by_hand = train(share=0.5), train(share=0.5, speculative_tokens=3)
    assert (warm._memory.speculation, column(warm, "rollout/tokens_per_sweep")) == (None, [1, 1])
    assert 3 < min(column(by_hand, "rollout/tokens_per_sweep")) <= max(column(by_hand, "rollout/tokens_per_sweep")) <= 4
    timed = []
    monkeypatch.setattr(place, "available_host_memory", lambda: 2**19)
    monkeypatch.setattr(rates, "disk_rate", lambda path: timed.append(path.name) or 1e8)
    assert (draft_of(train(share=0.5)).nbytes > 0, timed) == (True, ["model.safetensors"])


def test_the_bytes_of_a_step_are_those_of_its_sweeps(train):
    trainer = train(share=0.2, generation_kwargs={"min_new_tokens": 12})
    stored = streaming_handle(trainer.model).stats.streamed_bytes / 2  # The checkpoint is in bf16.
    assert column(trainer, "link/rollout_bytes") == pytest.approx([(1 + 12) * stored] * 2, rel=0.1)
    assert column(trainer, "link/update_bytes") == pytest.approx([2 * stored] * 2, rel=0.15)


@pytest.mark.parametrize("lora", [(), EXPERTS], ids=["base", "adapted"])
def test_only_the_chosen_experts_are_read(train, device, lora):
    options = {"per_device_train_batch_size": 2, "rollout_batch_size": 1, "generation_kwargs": {"min_new_tokens": 12}}
    trainer = train("qwen3_moe", 0.15, device, lora, speculative_tokens=0, **options)
    all_experts = 2 * 12 * streaming_handle(trainer.model).stats.streamed_bytes / 2
    assert max(column(trainer, "link/rollout_bytes")) < 0.4 * all_experts


@pytest.mark.parametrize("share", [0.4, 0.46])
def test_the_plan_has_room_for_a_copy_of_a_head_that_is_streamed(train, monkeypatch, caplog, share):
    for module in ("memory.draft_sizes", "inference.speculation.draft_model"):
        monkeypatch.setattr(f"elbowroom.grpo_replay.{module}.has_int4_kernel", lambda _: False)
    monkeypatch.setattr("elbowroom.grpo_replay.model.loading.spec.is_native", lambda *_: True)  # Any CPU keeps bf16.
    options = {"model_init_kwargs": {"dtype": torch.bfloat16}, "max_steps": 1, "max_completion_length": 3}
    trainer = train("qwen3_moe", share, speculative_tokens=2, **options)
    assert draft_of(trainer).nbytes + streaming_handle(trainer.model).stats.peak_bytes <= trainer.budget
    assert "larger than was planned" not in caplog.text
