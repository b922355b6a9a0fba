"""GRPO at real size on the simulated device, in shapes-only mode: the planner beside the modelled allocator.

Each run loads a model by name, with the trainer's public options alone, in a process of its own. The figures are a
model's, and not a card's. The host is taken to have room for all that is offloaded.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from checkpoints import SHAPES, write_hollow_model
from simulated_cuda.build import built_library, obstacle
from simulated_cuda.settings import Settings

GIB = 2**30
CUDA_OVERHEAD = 768 * 2**20  # The part of a prediction that PyTorch's allocator does not see.


@dataclass(frozen=True)
class Job:
    model: str
    trains: str = "lora"  # Or "all".
    budget: str = "smallest"  # Or a size.
    prompt: int = 512
    completion: int = 64
    prompts: int = 2
    options: dict = field(default_factory=dict)  # More for GRPOConfig.

    def __str__(self):
        batch = f"{self.prompts} x 8 x ({self.prompt} + {self.completion})"
        return f"{self.model}, {self.trains}, {batch}, {self.budget} {self.options or ''}".strip()


JOBS = [
    *(Job(model, trains, "79GiB", 512, 512) for model, trains in [("1.5B", "lora"), ("1.5B", "all"), ("7B", "lora")]),
    Job("32B", "lora", "79GiB", 512, 256),
    Job("1.5B", "lora", "8GiB", 512, 512),
    Job("1.5B", "all", "32GiB", 512, 512),
    Job("7B", "lora", "24GiB", 512, 512),
    Job("7B", "all", "79GiB", 512, 256, options={"optim": "sgd"}),
    Job("1.5B", "all", "16GiB", 512, 256),
    Job("8B", "all", "24GiB", 512, 32),
    Job("14B", "lora", "16GiB", 512, 32),
    Job("32B", "lora", "24GiB", 1024, 32),
    Job("32B", "lora", "48GiB", 512, 64, options={"fp8": True}),
    *(
        Job(model, trains, "smallest", 1024, 32, 1)
        for model, trains in [("1.5B", "lora"), ("1.5B", "all"), ("7B", "lora")]
    ),
    Job("7B", "all", "smallest", 1024, 32, 1, {"optim": "sgd"}),
    Job("32B", "lora", "smallest", 1024, 8, 1),
]


def imagine_a_large_host():
    """Let the stores below the device take address space and no memory. With shapes only, no value matters."""
    import torch

    from elbowroom.offload_weights.stream import placement
    from elbowroom.offload_weights.tiers import backing, buffer, place, rates, source, stores

    def allocate(_, numel, dtype, misalignment=0, is_streamed=False):
        data = backing.anonymous_memory(misalignment + numel * dtype.itemsize)
        return buffer.Buffer(source.Run(backing.Backing(data, is_streamed), misalignment, numel, dtype))

    stores.MemoryStore.allocate = allocate
    stores.MemoryStore.copy_of = lambda store, source: allocate(store, source.numel, source.dtype, 0, True).run
    buffer.Buffer.read = lambda self, first, stop: torch.zeros(stop - first, dtype=self.dtype, device="cpu")
    buffer.Buffer.write = lambda *_: None
    place.available_host_memory = stores.available_host_memory = placement.available_host_memory = lambda: 2**40
    rates.gpu_link_rate = lambda _: 25e9


def run_here(job, folder):
    import torch
    from peft import LoraConfig

    from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy

    def make(budget):
        options = {"max_completion_length": job.completion, "gradient_accumulation_steps": job.prompts, "max_steps": 2}
        options |= {"save_strategy": "no", "disable_tqdm": True, "log_completions": False} | job.options
        config = GRPOConfig(folder / "run", memory_budget=budget, **options)
        return GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)(
            folder,
            lambda prompts, **_: [float(index % 8) for index in range(len(prompts))],
            config,
            [{"prompt": "5 " * (job.prompt - index)} for index in range(2 * job.prompts)],
            peft_config=LoraConfig(r=16, target_modules="all-linear") if job.trains == "lora" else None,
        )

    write_hollow_model(folder, SHAPES[job.model])
    imagine_a_large_host()
    budget = job.budget
    if budget == "smallest":
        try:
            make("1MiB")
        except ValueError as refusal:
            budget = re.search(r"would do is ([\d.]+.iB)", str(refusal))[1]
    metrics = make(budget).train().metrics
    return {
        "budget": budget,
        "predicted": metrics["memory/predicted_bytes"] - CUDA_OVERHEAD,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }


def run(job):
    """The job's figures, with what it printed as "output". They are missing if it failed."""
    environment = Settings(str(built_library()), shapes_only=True).environment() | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--here", folder, json.dumps(asdict(job))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    figures = {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    return figures | {"output": done.stdout + done.stderr, "shrank": "ran out of memory" in done.stderr}


def summary(job, found):
    if "allocated" not in found:
        return f"{job}: failed: {found['output'].strip().splitlines()[-2:]}"
    sizes = ", ".join(f"{name} {found[name] / GIB:.2f}" for name in ("predicted", "allocated", "reserved"))
    share = found["predicted"] / found["allocated"]
    ending = ", and it ran out of memory and shrank" if found["shrank"] else ""
    return f"{job}: in {found['budget']}, GiB {sizes}. Predicted is {share:.1%} of allocated{ending}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "jobs", nargs="*", help='in place of the usual ones, such as \'{"model": "7B", "prompt": 4096}\''
    )
    parser.add_argument("--verbose", action="store_true", help="print each run's plan and log")
    parser.add_argument("--here", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jobs = [Job(**json.loads(text)) for text in options.jobs] or JOBS
    if options.here:
        print(json.dumps(run_here(jobs[0], options.here)))
        return
    if reason := obstacle():
        sys.exit(f"CUDA cannot be simulated here: {reason}.")
    with ThreadPoolExecutor(2) as pool:
        for job, found in zip(jobs, pool.map(run, jobs), strict=True):
            print(found["output"] * options.verbose + summary(job, found), flush=True)


if __name__ == "__main__":
    main()
