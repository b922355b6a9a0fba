"""Writes `samples/trl`. Run it with TRL 0.24 installed, from `samples`. The tests only read what it wrote."""

from pathlib import Path

import torch
import transformers
import trl
from peft import LoraConfig
from safetensors.torch import save_file

assert trl.__version__.startswith("0.24")
torch.manual_seed(0)
IDS = torch.arange(2, 14).view(2, 6)
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}
transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained("trl/base")
t5 = transformers.T5Config(
    vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
)
causal, lora = trl.AutoModelForCausalLMWithValueHead, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
values = {}
for name, model, options in [
    ("whole", causal.from_pretrained("trl/base"), {}),
    ("sharded", causal.from_pretrained("trl/base"), {"max_shard_size": "2KB"}),
    ("peft", causal.from_pretrained("trl/base", peft_config=lora), {}),
    ("t5", trl.AutoModelForSeq2SeqLMWithValueHead.from_pretrained(transformers.T5ForConditionalGeneration(t5)), {}),
]:
    Path(f"trl/{name}").mkdir(exist_ok=True)
    model.save_pretrained(f"trl/{name}", **options)
    values[name] = model.eval()(IDS, labels=IDS)[2].detach()
save_file(values, "trl/values.safetensors")
