"""For test_resume: forks runs, kills them at random moments, and requires the end of an unbroken run."""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from tqdm import tqdm

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.report.files import RunFiles

MODEL, ROOT = sys.argv[1], Path(sys.argv[2])


def reward(completion_ids, prompts, **_):
    return [
        (len(prompt) % 2) * (ids[0] / 50 + random.random()) for ids, prompt in zip(completion_ids, prompts, strict=True)
    ]


def trainer_for(folder):
    options = {
        "max_steps": 12,
        "num_generations": 4,
        "max_completion_length": 5,
        "learning_rate": 0.01,
        "use_cpu": True,
    }
    options |= {"save_steps": 1, "save_total_limit": 1, "replay_buffer_size": 4, "max_rerolls": 1, "reroll_delay": 2}
    lora = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
    rows = [{"prompt": f"{'x' * (n % 3)}{n}="} for n in range(7)]
    return GRPOTrainer(MODEL, reward, GRPOConfig(folder, disable_tqdm=True, **options), rows, peft_config=lora)


def finish(trainer, folder):
    trainer.train(any(folder.glob("checkpoint-*")))
    trainer.save_model()


def ending(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [{name: value for name, value in line.items() if "time" not in name} for line in lines]
    return steps, {name: each.tolist() for name, each in load_file(folder / "adapter_model.safetensors").items()}


torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
tqdm.set_lock(threading.RLock())  # its own is shared with forks, and stays held by one that is killed
tqdm.monitor_interval = 0  # no thread to hold that lock during a fork
RunFiles.plot_reward = lambda _: None
for _ in range(2):  # the first loads libraries
    unbroken = trainer_for(folder := ROOT / f"unbroken-{_}")
    started = time.perf_counter()
    finish(unbroken, folder)
seconds, expected = time.perf_counter() - started, ending(folder)

rng, report = random.Random(0), {"kills": 0, "while_saving": 0, "resumes": 0}
for attempt in itertools.count():
    if report["kills"] >= 20 and report["while_saving"] >= 2 and report["resumes"] >= 10:
        break
    folder, status = ROOT / str(attempt), None
    while status != 0:
        trainer = trainer_for(folder)
        python_state = random.getstate()  # a fork seeds it anew
        report["resumes"] += any(folder.glob("checkpoint-*"))
        if not (child := os.fork()):
            try:
                random.setstate(python_state)
                finish(trainer, folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        time.sleep(rng.uniform(0, seconds * (0.4 + report["kills"] / 50)))
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        report["kills"] += status != 0
        report["while_saving"] += status != 0 and any(folder.glob(".checkpointing-*"))
    assert ending(folder) == expected
print(json.dumps(report))
