"""Training on images, against each model's own forward with its pixels."""

import copy
import os
import runpy
import shutil
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, LlavaConfig, TrainerCallback

from elbowroom.grpo_replay import InputError
from elbowroom.grpo_replay.data.image_reader import ImageReader
from elbowroom.grpo_replay.inference.capacity import PREFILL_TOKENS
from elbowroom.grpo_replay.inference.requests import StopRule
from elbowroom.grpo_replay.model.towers import tower_names
from elbowroom.grpo_replay.model.vision.encoder import ImageEncoder

NAMES = runpy.run_path(str(Path(__file__).with_name("vision_models.py")))
FAMILIES, MORE_FAMILIES = NAMES["FAMILIES"], NAMES["MORE_FAMILIES"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options)


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.found = {name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}


@pytest.mark.parametrize(
    ("family", "share_prompts"),
    [*((name, True) for name in FAMILIES + MORE_FAMILIES), *((name, False) for name in FAMILIES)],
)
def test_rollouts_and_gradients_equal_the_models_own(
    make_viewer, vision, monkeypatch, device, family, share_prompts, caplog
):
    monkeypatch.setitem(PREFILL_TOKENS, device, 7)  # Chunks then end inside images.
    rows, batches = vision.rows(3, most_images=2), []
    options = {"max_steps": 1, "per_device_train_batch_size": 12, "micro_batch_size": 6, "max_grad_norm": 0}
    options |= {"use_cpu": device == "cpu", "share_prompts": share_prompts, "callbacks": [gradients := Gradients()]}
    trainer = make_viewer(family, rows, **options)
    model, assemble = copy.deepcopy(trainer.model).eval(), trainer._collector.assemble
    monkeypatch.setattr(trainer._collector, "assemble", lambda *given: batches.append(assemble(*given)) or batches[0])
    trainer.train()
    assert "paged KV cache" not in caplog.text
    assert "no gradient" not in caplog.text

    loss, groups = 0, batches[0].groups
    for row, group in zip(rows, groups, strict=True):
        inputs = vision.plain_inputs(vision.make_processor(family), row)
        for completion in group.completions:
            assert list((completion.prompt or group.prompt).token_ids) == inputs["input_ids"][0].tolist()
            logps = vision.plain_logps(model, inputs, completion.token_ids)
            assert_close(torch.tensor(completion.sampling_logps), logps, atol=1e-4, rtol=1e-4)
            loss -= completion.advantage * logps.sum() / sum(c.length for g in groups for c in g.completions)
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert any(name.startswith(tower_names(model)[0]) and grad.any() for name, grad in expected.items())
    assert_close(gradients.found, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"freeze_vision_tower": True, "beta": 0.1, "num_iterations": 2, "max_steps": 2}, [False]),
        ({"peft_config": lora(exclude_modules=r".*(vision|connector).*"), "async_grpo": True}, [False]),
        ({}, [False, True]),
        ({"beta": 0.1}, [False, False, True]),
    ],
)
def test_an_image_is_processed_once_and_encoded_once_for_each_set_of_weights(
    make_viewer, vision, monkeypatch, options, passes
):
    read, encoded, reading, encoding = [], [], ImageReader.read, ImageEncoder._encode
    monkeypatch.setattr(ImageReader, "read", lambda *given: read.append(1) or reading(*given))
    monkeypatch.setattr(
        ImageEncoder, "_encode", lambda *given: encoded.append(torch.is_grad_enabled()) or encoding(*given)
    )
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | options
    make_viewer(rows=vision.rows(1), **options).train()
    tiles = vision.plain_inputs(vision.make_processor("idefics3"), vision.rows(1)[0])["pixel_values"].shape[1]
    assert (len(read), encoded) == (1, [has_gradient for has_gradient in passes for _ in range(tiles)])


def test_a_tower_that_trains_holds_one_tile_of_activations(make_viewer, vision):
    rows, held, peak = [vision.rows(1)[0] | {"images": [vision.picture(0).resize((32, 32))]}], [0], [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, self.size = tensor, tensor.nbytes * (tensor.shape[1:] == (16, 16))  # A tile has 16 patches.
            held[0] += self.size
            peak[0] = max(peak[0], held[0])

        def __del__(self):
            held[0] -= self.size

    trainer = make_viewer(rows=rows, max_steps=1, peft_config=lora())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: Saved(tensor.detach()), lambda saved: saved.tensor):
        trainer.train()
        ours, peak[0] = peak[0], 0
        vision.plain_logps(trainer.model, vision.plain_inputs(vision.make_processor("idefics3"), rows[0]), [20])
    assert 0 < ours < 0.3 * peak[0]


@pytest.mark.parametrize("options", [{}, {"freeze_vision_tower": True}], ids=["adapted", "frozen"])
def test_the_tower_is_adapted_unless_frozen_and_the_save_loads_in_plain_peft(make_viewer, vision, tmp_path, options):
    (trainer := make_viewer("qwen3_vl", peft_config=lora(), **options)).train()
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(tmp_path / "qwen3_vl"), tmp_path / "run"
    )
    assert any("visual" in name and "lora_" in name for name, _ in loaded.named_parameters()) == (not options)
    inputs = vision.plain_inputs(vision.make_processor("qwen3_vl"), vision.rows(1)[0])
    assert_close(*(vision.plain_logps(model.eval(), inputs, [20, 21]) for model in (loaded, trainer.model)))
    assert (tmp_path / "run/processor_config.json").exists()


def test_an_adapter_on_the_tower_alone_trains_beside_rows_of_text(make_viewer, vision, column):
    options = {"peft_config": lora(target_modules=["fc1"]), "per_device_train_batch_size": 4, "max_steps": 3}
    (trainer := make_viewer(rows=vision.rows(3, most_images=2), **options)).train()
    assert [norm > 0 for norm in column(trainer, "grad_norm")] == [True, True, False]


def test_the_image_token_is_never_sampled(make_viewer, vision):
    sampled = []
    options = {"max_completion_length": 60, "temperature": 50.0, "generation_kwargs": {"suppress_tokens": [vision.END]}}
    make_viewer(reward=lambda completion_ids: sampled.extend(completion_ids) or [0] * 8, **options).train()
    assert set(range(len(vision.VOCABULARY))) - {token for ids in sampled for token in ids} == {
        vision.END,
        vision.IMAGE,
    }


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [
        {"replay_buffer_size": 4, "beta": 0.1},
        {"num_iterations": 3, "freeze_vision_tower": True},
        {"async_grpo": True, "max_staleness": 0, "activation_checkpointing": True},
    ],
    ids=["replay", "iterations", "async"],
)
def test_a_resumed_run_equals_an_unbroken_one(make_viewer, vision, weights_of, same, column, tmp_path, family, options):
    def patchy(completion_ids, trainer_state):
        return [ids[0] * (index < 4 or trainer_state.global_step < 2) for index, ids in enumerate(completion_ids)]

    options = options | {"reward": patchy, "max_steps": 4, "rows": vision.rows(6, most_images=2)}
    (whole := make_viewer(family, save_strategy="steps", save_steps=2, **options)).train()
    (resumed := make_viewer(family, output_dir=tmp_path / "again", **options)).train(tmp_path / "run/checkpoint-2")
    same(weights_of(resumed), weights_of(whole))
    assert "async_grpo" in options or list((tmp_path / "run/checkpoint-2/pictures").iterdir())
    assert "replay_buffer_size" not in options or all(column(whole, "replay/replaced_groups")[2:])


def test_an_environment_may_show_a_picture(make_viewer, vision, monkeypatch):
    seen, encoded, encoding = [], [], ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda *given: encoded.append(1) or encoding(*given))

    class Screen:
        def reset(self, **_):
            seen.append(len(seen) % 2)
            return [{"type": "image", "image": vision.picture(seen[-1])}, {"type": "text", "text": "<image>?"}]

    def reward(prompts, completion_ids):
        assert [prompt[0]["content"][1]["image"] for prompt in prompts] == [vision.picture(n % 2) for n in range(4)]
        return [ids[0] for ids in completion_ids]

    options = {"environment_factory": Screen, "max_steps": 1, "per_device_train_batch_size": 4, "reward": reward}
    make_viewer("qwen3_vl", train_dataset=None, **options).train()
    assert len(encoded) == 2


def test_rollout_func_gets_the_pictures_and_they_are_trained_on(make_viewer, vision, weights_of):
    def sample(prompts, trainer):
        encode = trainer.processing_class.apply_chat_template
        prompt_ids = [encode(prompt, add_generation_prompt=True, tokenize=True)[0] for prompt in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": [[20 + n, 1] for n in range(8)], "logprobs": None}

    start = weights_of(trainer := make_viewer(rollout_func=sample, processing_class=vision.make_processor("idefics3")))
    trainer.train()
    assert any("vision" in name and not torch.equal(start[name], w) for name, w in weights_of(trainer).items())


def test_what_cannot_take_images_is_refused_by_name(make_viewer, make_trainer, vision, tmp_path):
    with pytest.raises(InputError, match=r"Row 0 .* It has an image, but `use_vllm` is for text alone"):
        make_viewer(use_vllm=True)
    LlavaConfig().save_pretrained(tmp_path / "llava")
    with pytest.raises(InputError, match="images are not supported for llava models"):
        make_trainer(str(tmp_path / "llava"), rows=vision.rows())
    with pytest.raises(InputError, match="No image processor loads"):
        make_trainer(vision.make_model("gemma3"), rows=vision.rows())


def test_the_stored_sample_with_pictures_and_a_loss_mask(
    make_trainer, vision, weights_of, column, tmp_path, monkeypatch
):
    def sample(prompts, trainer):
        encode = trainer.processing_class.apply_chat_template
        prompt_ids = [encode(prompt, add_generation_prompt=True, tokenize=True)[0] for prompt in prompts]
        turns = {"completion_ids": [[20 + n, 30, 31, 1] for n in range(4)], "env_mask": [[1, 0, 0, 1]] * 4}
        return {"prompt_ids": prompt_ids, "logprobs": None} | turns

    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parent / "samples/pictures/checkpoint-1"
    options = {"rollout_func": sample, "per_device_train_batch_size": 4, "num_iterations": 2, "output_dir": "run"}
    options |= {"processing_class": vision.make_processor("qwen3_vl"), "save_strategy": "steps", "save_steps": 1}

    def make():
        model = vision.make_model("qwen3_vl")
        return make_trainer(
            model, rows=vision.rows(), peft_config=lora(target_modules=["q_proj", "qkv"]), optim="sgd", **options
        )

    (whole := make()).train()
    if not stored.exists() and os.environ.get("WRITE_SAMPLES"):
        shutil.copytree("run/checkpoint-1", stored)
    (resumed := make()).train(stored)
    assert_close(weights_of(resumed), weights_of(whole))
    assert column(resumed, "loss") == pytest.approx(column(whole, "loss"), abs=1e-6)


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_may_return_pictures(make_trainer, vision, monkeypatch, tmp_path, device, family, share_prompts):
    def look():
        """Look."""
        return [{"type": "image", "image": vision.picture(5)}, {"type": "text", "text": "ok"}]

    # Half of this vocabulary is a whole call, with its own number of spaces.
    calls = [f'<tool_call>{" " * n}{{"name": "look"}}</tool_call>' for n in range(40)]
    vocabulary = [*vision.VOCABULARY, *'<>/_{}",', *calls]
    processor, model = vision.make_processor(family, vocabulary), vision.make_model(family, vocabulary)
    monkeypatch.setitem(PREFILL_TOKENS, device, 7)
    monkeypatch.setattr(StopRule, "_completes_a_string", lambda _, request: request.turn_length == 1)
    options = {"max_steps": 1, "max_grad_norm": 0, "max_completion_length": 110, "max_tool_calling_iterations": 2}
    options |= {"use_cpu": device == "cpu", "bf16": False, "share_prompts": share_prompts, "log_completions": True}
    options |= {"callbacks": [gradients := Gradients()], "processing_class": processor, "shuffle_dataset": False}
    rows, batches = vision.rows(3, most_images=2)[::2], []
    trainer = make_trainer(
        model, lambda completion_ids: [ids[0] for ids in completion_ids], rows, tools=[look], **options
    )
    model, assemble = copy.deepcopy(trainer.model).eval(), trainer._collector.assemble
    monkeypatch.setattr(trainer._collector, "assemble", lambda *given: batches.append(assemble(*given)) or batches[0])
    trainer.train()

    loss, groups = 0, batches[0].groups
    assert {len(completion.images) for group in groups for completion in group.completions} >= {0, 1}
    for row, group in zip(rows, groups, strict=True):
        for completion in group.completions:
            token_ids = torch.tensor([(completion.prompt or group.prompt).token_ids + completion.token_ids])
            inputs, pictures = {"input_ids": token_ids}, row["images"] + [vision.picture(5)] * len(completion.images)
            if pictures:
                inputs |= processor.image_processor([pictures], return_tensors="pt")
                name = {"gemma3": "token_type_ids", "idefics3": None}.get(family, "mm_token_type_ids")
                inputs |= {name: (token_ids == vision.IMAGE).long()} if name else {}
            inputs = {name: value.to(device) for name, value in inputs.items() if name != "num_crops"}
            count = len(completion.token_ids)
            logits = model(**inputs, use_cache=False).logits[0, -count - 1 : -1].cpu()
            logps = logits.log_softmax(-1).gather(1, token_ids.T[-count:])[:, 0] * torch.tensor(
                completion.loss_mask or 1
            )
            assert_close(torch.tensor(completion.sampling_logps), logps, atol=1e-4, rtol=1e-4)
            loss -= completion.advantage * logps.sum() / sum(c.length for g in groups for c in g.completions)
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert_close(gradients.found, expected, atol=5e-5, rtol=1e-3)
    assert '[{"type": "image"}, {"type": "text", "text": "ok"}]' in (tmp_path / "run/completions.jsonl").read_text()
