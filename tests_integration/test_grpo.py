"""The savers inside the GRPO trainer, and the budget that chooses among them."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.cli.main import main

SCRIPT = Path(__file__).with_name("grpo_runs.py")
check = runpy.run_path(str(SCRIPT))["check"]


@pytest.mark.parametrize(
    "names",
    [
        "stream lora",
        "stream offload checkpoint lora reference async",
        "stream offload lora fp8 async",
        "stream offload checkpoint pieces lora fp8 async reference",
        "offload checkpoint reference",
        "offload pieces async",
    ],
)
def test_savers_change_no_result(folder, device, names):
    check(folder, names.split(), device)


def test_on_two_ranks(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, SCRIPT, folder], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_budget": "1MiB"}, "`weight_budget` streams frozen weights"),
        ({"fp8": True}, "Quantized weights cannot be trained"),
        ({"fsdp": True, "weight_budget": 1}, "`fsdp` cannot be used with `weight_budget`"),
        ({"memory_budget": "much"}, "`memory_budget` must be"),
        ({"memory_budget": "10MiB"}, r"The smallest that would do is [\d.]+.iB\. With LoRA"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(folder, options, message):
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(str(folder), lambda **_: [], GRPOConfig(**options), [{"prompt": "a"}])


def test_a_package_that_is_missing_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "elbowroom.fp8_kernels", None)
    with pytest.raises(ValueError, match=r"`fp8` needs elbowroom-fp8-kernels.*pip install ./packages/fp8-kernels"):
        GRPOTrainer(str(folder), lambda **_: [], GRPOConfig(fp8=True), peft_config=LoraConfig())


def test_a_rollout_that_runs_out_shrinks_and_samples_the_same(folder, tmp_path):
    def tokens(most_rows):
        def limit(_, inputs):
            if len(inputs[0]) > most_rows:
                raise torch.OutOfMemoryError

        found, config = [], GRPOConfig(tmp_path, max_completion_length=4, per_device_eval_batch_size=16, bf16=False)
        trainer = GRPOTrainer(str(folder), lambda completion_ids, **_: found.extend(completion_ids) or [0] * 16, config)
        trainer.model.get_input_embeddings().register_forward_pre_hook(limit)
        trainer.evaluate([{"prompt": "a"}, {"prompt": "bc"}])
        return found

    assert tokens(3) == tokens(99)


@pytest.fixture
def flags(folder, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "a" * 800}) + "\n") * 4)
    text = f"--model {folder} --dataset {rows} --reward length(target=2) --lora-r 4 --max-completion-length 8"
    text += " --share-prompts false"  # so that a whole batch takes much more than one completion
    return [
        *text.split(),
        "--max-steps",
        "1",
        "--entropy-coef",
        "0.1",
        "--use-cpu",
        "--output-dir",
        str(tmp_path / "out"),
    ]


def test_plan_prints_and_loads_no_weights(flags, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("it loaded"))
    assert main(["plan", *flags, "--memory-budget", "64GiB", "--micro-batch-size", "2"]) == 0
    assert re.search(
        r"micro_batch_size +2\n.*activations .* of a budget of 64\.00GiB", capsys.readouterr().out, re.DOTALL
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a budget")
def test_a_run_stays_within_a_budget_that_it_would_pass(flags):
    def command(name, budget):
        arguments = [sys.executable, "-m", "elbowroom.grpo_replay", name, *flags, "--memory-budget", budget]
        done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return done.stdout + done.stderr

    def mib(pattern, text):
        found = re.search(pattern.format(r"([\d.]+)([MG])iB"), text)
        assert found, text
        return float(found[1]) * (1024 if found[2] == "G" else 1)

    budget = mib("would do is {}", command("plan", "1MiB")) + 10
    tight, loose = (mib("memory: {} measured", command("train", size)) for size in (f"{budget}MiB", "64GiB"))
    assert tight <= budget < loose
