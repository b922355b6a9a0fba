"""The peak RSS and the time of `elbowroom-grpo merge` on a model of 7B shape with random weights. Linux only.

Its adapter has rank 16 on every linear layer. It is merged as after a bf16, an FP8 and a QLoRA run.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_models import SEVEN_B, write_random_model

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
RUNS = {"bf16": {}, "fp8": {"quant_method": "fp8", "weight_block_size": [1, 32]}, "qlora": FOUR_BITS}
MERGE = """
import sys
from elbowroom.grpo_replay.cli.main import main
assert main(["merge", *sys.argv[1:]]) == 0
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def write_random_adapter(base, folder):
    import peft
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    model.active_peft_config.save_pretrained(folder)
    shapes = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file(
        {name: torch.randn(meta.shape) / 100 for name, meta in shapes.items()}, folder / "adapter_model.safetensors"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--layers", type=int, default=SEVEN_B["num_hidden_layers"])
    parser.add_argument("--width", type=int, help="less than a 7B model's")
    options = parser.parse_args()
    shape = SEVEN_B | {"num_hidden_layers": options.layers}
    shape |= {"hidden_size": options.width, "intermediate_size": options.width} if options.width else {}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        base, adapter, merged = (Path(folder, name) for name in ("base", "adapter", "merged"))
        write_random_model(base, "llama", shape)
        write_random_adapter(base, adapter)
        for name in options.runs:
            record = {"dtype": "bfloat16", "quantization_config": RUNS[name]}
            (adapter / "base_quantization.json").write_text(json.dumps(record))
            started = time.perf_counter()
            peak = int(subprocess.check_output([sys.executable, "-c", MERGE, adapter, merged]).split()[-1]) / 2**20
            size = sum(path.stat().st_size for path in merged.iterdir()) / 2**30
            print(f"{name}: {size:.1f} GiB in {time.perf_counter() - started:.0f} s, peak {peak:.2f} GiB", flush=True)
            shutil.rmtree(merged)


if __name__ == "__main__":
    main()
