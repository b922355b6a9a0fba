"""YAML files with the options of TRL's, open-r1's and axolotl's recipes."""

import json
import os
import runpy
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.cli.recipe_rewards import RECIPE_REWARDS

OPEN_R1 = {
    **{"model_name_or_path": "some/model", "model_revision": "main", "torch_dtype": "bfloat16", "bf16": True},
    **{"attn_implementation": "flash_attention_2", "logging_strategy": "steps"},
    **{"dataset_name": "some/data", "dataset_prompt_column": "problem", "system_prompt": "think", "do_eval": False},
    **{"chat_template": "{% for m in messages %}{{ m.content }}?{% endfor %}", "use_vllm": True, "seed": 42},
    **{"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}, "temperature": 0.7},
    **{"hub_model_id": "mine", "hub_strategy": "every_save", "push_to_hub": True, "report_to": ["wandb"]},
    **{"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}, "warmup_ratio": 0.1},
    **{"max_prompt_length": 512, "max_steps": -1, "num_train_epochs": 1, "overwrite_output_dir": True},
    **{"log_completions": True, "logging_first_step": True, "logging_steps": 1, "use_liger_kernel": True},
    **{"reward_funcs": ["accuracy", "format", "tag_count"], "reward_weights": [1.0, 1.0, 1.0]},
    **{"save_strategy": "epoch", "save_total_limit": 1, "num_generations": 4, "per_device_train_batch_size": 4},
}
AXOLOTL = {
    **{"base_model": "some/model", "rl": "grpo", "adapter": "lora", "lora_r": 2, "lora_target_linear": True},
    **{"trl": {"beta": 0.01, "num_generations": 2, "reward_funcs": ["format"], "vllm_server_timeout": None}},
    **{"datasets": [{"path": "rows.jsonl", "split": "train"}], "vllm": {"tensor_parallel_size": 2}, "bf16": "auto"},
    **{"micro_batch_size": 4, "num_epochs": 2, "optimizer": "adamw_torch", "lr_scheduler": "cosine"},
    **{"flash_attention": True, "val_set_size": 0.0, "wandb_project": None, "chat_template": "tokenizer_default"},
}


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    rows = ({"problem": f"{n}+1=", "prompt": "a", "solution": f"${n + 1}$"} for n in range(2))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(recipe, flags=""):
        Path("recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        flags += f" --model {model_folder} --output-dir out --use-cpu --max-completion-length 3 --disable-tqdm"
        return main(["train", "--config", "recipe.yaml", *flags.split()])

    return run


def saved(name):
    return json.loads(Path("out", name).read_text())


def test_open_r1s_recipe_trains_all_weights_on_trls_server(train, model_folder):
    pytest.importorskip("math_verify")
    server = runpy.run_path(str(Path(__file__).with_name("vllm_stand_in.py")))["StandIn"](model_folder, is_for_trl=True)
    try:
        flags = f"--dataset rows.jsonl --push-to-hub false --report-to none --vllm-server-port {server.port}"
        assert train(OPEN_R1, flags) == 0
    finally:
        server.stop()
    steps = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert len(steps) == 2
    assert server.version != "default"


def test_open_r1s_recipe(train):
    pytest.importorskip("math_verify")
    assert train(OPEN_R1, "--dataset rows.jsonl --use-vllm false --push-to-hub false --report-to none") == 0
    first = json.loads(Path("out/completions.jsonl").read_text().splitlines()[0])
    assert [message["role"] for message in first["prompt"]] == ["system", "user"]
    assert {"accuracy_reward", "format_reward", "tag_count_reward"} <= first.keys()
    assert AutoTokenizer.from_pretrained("out").chat_template == OPEN_R1["chat_template"]


def test_trls_recipe_for_qlora(train):
    pytest.importorskip("bitsandbytes")
    recipe = {"use_peft": True, "lora_task_type": "CAUSAL_LM", "use_rslora": True, "lora_modules_to_save": ["norm"]}
    recipe |= {"load_in_4bit": True, "use_bnb_nested_quant": True, "bnb_4bit_quant_type": "fp4", "max_steps": 1}
    recipe |= {"datasets": [{"path": "rows.jsonl"}], "reward_funcs": ["think_format_reward"], "env": {"OF_A_TEST": 1}}
    assert train(recipe | {"lora_target_modules": ["q_proj"]}) == 0
    quantization = saved("base_quantization.json")["quantization_config"]
    assert (quantization["bnb_4bit_quant_type"], quantization["bnb_4bit_use_double_quant"]) == ("fp4", True)
    assert (saved("adapter_config.json")["use_rslora"], os.environ["OF_A_TEST"]) == (True, "1")


def test_axolotls_recipe(train, caplog):
    assert train(AXOLOTL) == 0
    expected = {"per_device_train_batch_size": 4, "micro_batch_size": None, "beta": 0.01, "num_train_epochs": 2}
    assert saved("grpo_config.json").items() >= (expected | {"lr_scheduler_type": "cosine", "bf16": None}).items()
    assert (saved("adapter_config.json")["r"], len(saved("adapter_config.json")["target_modules"]) >= 7) == (2, True)
    assert "change nothing: vllm, flash_attention." in caplog.text


def test_one_error_has_every_fault_with_its_line(train, capsys):
    faults = {"rl": "dpo", "datasets": [{"path": "a", "type": "my.transform"}], "deepspeed": "z.json", "lora_r": 0}
    assert train(AXOLOTL | faults | {"trl": {"betta": 1, "reward_funcs": ["format"]}}, "--max-stepz 3") == 2
    errors, lines = capsys.readouterr().err, Path("recipe.yaml").read_text().splitlines()
    for name in (*faults, "betta"):
        number = next(number for number, line in enumerate(lines, 1) if line.strip().startswith(f"{name}:"))
        assert any(f"line {number}: " in line and f"`{name}`" in line for line in errors.splitlines())
    assert "Did you mean `max_steps`" in errors


@pytest.mark.parametrize(
    ("text", "whole", "tags"),
    [
        ("<think>\na\n</think>\n<answer>\nb\n</answer>", 1, 1),
        ("<think>a</think><answer>b</answer>", 0, 0),
        ("<think>\na\n</think>\nb", 0, 0.5),
        ("So: <think>\na\n</think>\n<answer>\nb\n</answer>", 0, 1),
    ],
)
def test_open_r1s_format_rewards(text, whole, tags):
    chats = [[{"role": "assistant", "content": text}]]
    assert (RECIPE_REWARDS["format"](chats), RECIPE_REWARDS["tag_count"](chats)) == ([whole], [tags])
