"""Two real processes, over gloo or on two GPUs, against one."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

SCRIPT = Path(__file__).with_name("ranks_runs.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture
def environment():
    return (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""})
    )


@pytest.fixture
def server(model_folder, environment, monkeypatch):
    stand_in = runpy.run_path(str(SCRIPT.with_name("vllm_stand_in.py")))["StandIn"](model_folder, is_for_trl=True)
    monkeypatch.setenv("STAND_IN_URL", stand_in.url)
    environment["STAND_IN_URL"] = stand_in.url
    yield
    stand_in.stop()


@pytest.mark.usefixtures("server")
def test_two_ranks_equal_one(model_folder, tmp_path, environment, same):
    (two := tmp_path / "two").mkdir()
    done = subprocess.run(
        [*TORCHRUN, SCRIPT, model_folder, two], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-9000:]
    runs, ranks = runpy.run_path(str(SCRIPT)), [torch.load(two / f"{rank}.pt") for rank in range(2)]
    alone = {"use_cpu": torch.cuda.device_count() < 2}
    for name, options in runs["CASES"].items():
        expected = runs["outcome"](model_folder, tmp_path / name, options | alone)
        assert_close(
            ranks[0][name]["gradients"],
            expected["gradients"],
            rtol=1e-3,
            atol=2e-5,
            msg=lambda text, name=name: f"{name}: {text}",
        )
        for got, wanted in zip(json.loads(ranks[0][name]["logs"]), json.loads(expected["logs"]), strict=True):
            assert got == pytest.approx(wanted, rel=1e-3, abs=1e-4), name
        same(ranks[1][name]["gradients"], ranks[0][name]["gradients"])
        same(ranks[0][f"{name}, resumed"]["gradients"], ranks[0][name]["gradients"][2:])
        saved = [load_file(next((folder / name).glob("*model.safetensors"))) for folder in (two, tmp_path)]
        assert_close(*saved, rtol=1e-3, atol=2e-3)
        if "replayed" in name:
            assert any(entry.get("replay/replaced_groups") for entry in json.loads(expected["logs"]))
    for name in ("ddp", "fsdp"):
        same(ranks[0][f"{name}, cut short"]["gradients"], ranks[0][name]["gradients"][1:])
    whole = runs["saved_bytes"](model_folder, tmp_path / "bytes")
    assert all(rank["saved bytes"] < 0.6 * whole for rank in ranks)


def test_the_command_line_under_torchrun_saves_on_sigterm(model_folder, tmp_path, environment):
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "1="}\n' * 8)
    flags = f"--model {model_folder} --dataset {data} --reward length(target=3) --output-dir {tmp_path / 'out'}"
    flags += " --max-steps 100000 --max-completion-length 5 --sequence-parallel --lora-r 2"
    command = [*TORCHRUN, "-m", "elbowroom.grpo_replay", "train", *flags.split()]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as launcher:
        try:
            while launcher.poll() is None and not (tmp_path / "out/metrics.jsonl").exists():
                time.sleep(0.1)
        finally:
            launcher.send_signal(signal.SIGTERM)
    (checkpoint,) = (tmp_path / "out").glob("checkpoint-*")
    assert len(torch.load(checkpoint / "training_state.pt")["random"]) == 2
