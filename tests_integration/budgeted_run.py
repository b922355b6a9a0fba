"""Train, save and resume with 280 MiB beyond what the imports take, and print the share of the budget that was used."""

import sys
from pathlib import Path

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

from elbowroom.memory_utils import budgeted, track_memory
from elbowroom.offload_weights import load_streamed

folder, device, trains = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
held = psutil.Process().memory_info().rss if device == "cpu" else 768 * 2**20
budget, model = held + 280 * 2**20, str(folder / "large")
rows = [{"input_ids": torch.arange(3, 35), "labels": torch.arange(3, 35)}] * 16
with track_memory(device) as report:
    if trains == "lora":
        model = load_streamed(model, budget=None, device=device, model_class=LlamaForCausalLM)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    args = TrainingArguments(folder / "out", max_steps=3, save_steps=2, use_cpu=device == "cpu", disable_tqdm=True)
    trainer = budgeted(Trainer, budget)(model, args, train_dataset=rows)
    trainer.train()
    trainer.train(str(folder / "out" / "checkpoint-2"))
print((report.host.peak if device == "cpu" else held + report.device.peak) / budget)
