"""Merging and scoring where fp8-kernels, offload-weights and memory-utils take part."""

import json
import subprocess
import sys

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from elbowroom.fp8_kernels import load_fp8_model
from elbowroom.grpo_replay import merge_adapter

SHAPE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "initializer_range": 0.1}
MEASURE = """
import sys, psutil
from elbowroom.grpo_replay import merge_adapter
from elbowroom.memory_utils import track_memory
merge_adapter(sys.argv[1] + "/small-adapter", sys.argv[1] + "/small-merged")
before = psutil.Process().memory_info().rss
with track_memory("cpu") as report:
    merge_adapter(sys.argv[1] + "/large-adapter", sys.argv[1] + "/large-merged")
print(report.host.peak - before)
"""


@pytest.mark.parametrize("how", ["record", "options", "checkpoint"])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_an_fp8_run_merges_to_its_own_logits(tmp_path, kind, how):
    from elbowroom.grpo_replay.model.loading.base_record import write_base_record

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE)).save_pretrained(base := tmp_path / "base")
    if how == "checkpoint":
        load_fp8_model(base, block_size=(32, 32)).save_pretrained(base := tmp_path / "fp8")
    config = peft.LoraConfig(r=4, target_modules=["c_attn" if kind == "gpt2" else "q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(load_fp8_model(base), config)).save_pretrained(adapter := tmp_path / "adapter")
    if how == "record":
        write_base_record(adapter, adapted.get_base_model())
    else:
        (adapter / "grpo_config.json").write_text(json.dumps({"fp8": how == "options"}))
    merge_adapter(adapter, tmp_path / "merged")
    ids, merged = torch.arange(9)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted.eval()(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="measures RSS")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_merging_holds_less_than_one_large_tensor(tmp_path):
    for name, vocabulary in (("small", 64), ("large", 2**20)):  # The large head takes 256 MiB.
        config = AutoConfig.for_model("llama", **SHAPE | {"vocab_size": vocabulary})
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        model.to_empty(device="cpu").load_state_dict({k: torch.zeros(v.shape) for k, v in model.state_dict().items()})
        model.save_pretrained(model_folder := tmp_path / name)
        model.name_or_path = str(model_folder)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj", "lm_head"]))
        adapted.save_pretrained(tmp_path / f"{name}-adapter", save_embedding_layers=False)
    assert int(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path])) < 200 * 2**20
