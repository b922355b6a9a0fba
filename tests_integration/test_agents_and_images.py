"""Tools and images with each way to save memory, and within a budget."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig
from transformers import TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from measures import command, mib

KITS = Path(__file__).parents[1] / "packages/grpo-replay/tests"
AGENTS, VISION = (runpy.run_path(str(KITS / f"{name}_models.py")) for name in ("agent", "vision"))
SAVERS = {
    "streamed": {"weight_budget": "40KiB"},
    "offloaded": {"offload_activations": True, "activation_checkpointing": True},
    "in pieces": {"micro_batch_size": 1, "rollout_batch_size": 3},
    "planned": {"memory_budget": "64GiB"},
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="a CPU's budget needs it")


def gradients(kind, folder, device, **options):
    """Those of each step. `kind` is a vision model's family, or "tools"."""
    found = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append({name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad})

    if kind == "tools":
        model, rows, extra = (
            AGENTS["save"](folder / "model"),
            AGENTS["rows"](),
            {"environment_factory": AGENTS["Counter"]},
        )
    else:
        model, rows = VISION["save"](kind, folder / "model"), VISION["rows"]()
        extra = {"processing_class": VISION["make_processor"](kind)}
    settings = {"max_steps": 2, "num_generations": 4, "max_completion_length": 50 if kind == "tools" else 4}
    settings |= {"optim": "sgd", "learning_rate": 0.05, "beta": 0.1, "save_strategy": "no", "disable_tqdm": True}
    config = GRPOConfig(folder / "out", use_cpu=device == "cpu", **{"bf16": False} | settings | options)
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    GRPOTrainer(
        model,
        lambda completion_ids: [ids[0] for ids in completion_ids],
        config,
        rows,
        callbacks=[Keep()],
        peft_config=lora,
        **extra,
    ).train()
    return found


@on_linux
@pytest.mark.parametrize("kind", ["tools", *VISION["FAMILIES"]])
def test_saving_memory_does_not_change_the_gradients(tmp_path, device, kind):
    # In float32, Qwen3.5's linear attention turns rounding into a difference of 0.3% at the second step.
    precision = {"model_init_kwargs": {"dtype": "float64"}} if kind == "qwen3_5" else {}
    expected = gradients(kind, tmp_path / "plain", device, **precision)
    assert all(gradient.any() for gradient in expected[0].values())
    for name, options in SAVERS.items():
        got = gradients(kind, tmp_path / name, device, **options | precision)
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("options", [{"fp8": True}, {"bf16": True}], ids=["fp8", "bf16"])
@pytest.mark.parametrize("kind", VISION["FAMILIES"])
def test_a_tower_trains_in_low_precision(tmp_path, device, kind, options):
    (first, _) = gradients(kind, tmp_path, device, **options)
    in_tower = [gradient for name, gradient in first.items() if "vis" in name]
    assert in_tower
    assert all(gradient.any() and gradient.isfinite().all() for gradient in in_tower)


@on_linux
@pytest.mark.parametrize("is_frozen", ["true", "false"])
def test_a_large_tower_stays_within_the_smallest_budget(tmp_path, device, is_frozen):
    config = VISION["make_model"]("qwen3_vl").config
    config.vision_config.update({"hidden_size": 64, "intermediate_size": 2**13})
    config.text_config.max_position_embeddings = 1024
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    (processor := VISION["make_processor"]("qwen3_vl")).image_processor.size["longest_edge"] = 2**16
    processor.save_pretrained(tmp_path / "model")
    flags = f"--model {tmp_path / 'model'} --dataset {tmp_path / 'rows.jsonl'} --image-column image --lora-r 2"
    flags += " --reward length(target=2) --max-completion-length 3 --max-steps 1 --entropy-coef 0.1 --num-generations 4"
    flags += f" --output-dir {tmp_path / 'out'} --freeze-vision-tower {is_frozen} --use-cpu {device == 'cpu'}"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "what?", "image": "picture.png"}))
    budgets = []
    for side in (8, 192):
        VISION["picture"](0).resize((side, side)).save(tmp_path / "picture.png")
        budgets.append(mib("would do is {}", command("plan", *flags.split(), "--memory-budget", "1MiB")) + 10)
    printed = command("train", *flags.split(), "--memory-budget", f"{budgets[1]}MiB", shapes_only=False)
    measured = mib("memory: {} measured", printed)
    assert measured <= budgets[1]
    # A plan that left the picture out would not have done. A GPU's also has a margin for its context.
    assert budgets[0] < (measured if device == "cpu" else budgets[1] - 50)
