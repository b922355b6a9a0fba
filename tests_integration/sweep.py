"""Train a tiny model of every causal and image-text-to-text architecture, and check it against plain transformers.

For each: load it by name, take a step with all weights, and one with LoRA under a budget that streams the base.
Compare the rollout and the gradient with a plain forward's, save, and load that with plain transformers or peft.
An architecture passes, or is refused at the start with the cause. Anything else is a failure.
"""

import argparse
import io
import logging
import re
import sys
import tempfile
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import peft
import torch
import transformers
from safetensors.torch import load_file

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.errors import InputError
from elbowroom.grpo_replay.report.files import RunFiles
from elbowroom.offload_weights import streaming_handle
from tiny_architectures import architectures, store_tiny

TABLE = Path(__file__).resolve().parents[1] / "docs" / "supported-models.md"
POPULAR = (
    *("llama", "llama4", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "gemma3"),
    *("gemma4", "gpt_oss", "deepseek_v3", "mistral3", "phi3", "lfm2", "idefics3", "glm4_moe"),
)
ROWS = [{"prompt": "ab"}, {"prompt": "cde"}]
PROBE = torch.tensor([[11, 250, 37, 199, 8, 77, 45, 90, 130, 21, 64]])
OPTIONS = {
    **{"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "bf16": False},
    **{"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "disable_dropout": True, "disable_tqdm": True},
    **{"log_completions": False, "logging_strategy": "no", "router_aux_loss_coef": 0.0},
}
# It does not start at zero, so that both of its factors have a gradient.
ADAPTER = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)


class Result(NamedTuple):
    model_type: str
    trains: str  # "yes", "refused" or "not built"
    fast_path: str = ""
    budget: str = ""
    cause: str = ""


class Step(transformers.TrainerCallback):
    """Keeps a step's completions, and its weights and gradients from before the update."""

    def __init__(self, trainer):
        self._trainer = trainer
        trainer.add_callback(self)
        trainer.train()

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights = {name: weight.detach().cpu().clone() for name, weight in trained.items()}
        self.gradients = {
            name: weight.grad.cpu().clone() for name, weight in trained.items() if weight.grad is not None
        }
        self.groups = self._trainer._reporter._latest.groups

    def on_step_end(self, *_, **__):
        self.metrics = self._trainer._reporter._last_line


def reward(completion_ids, **_):
    return [float(index % 2) for index in range(len(completion_ids))]


@patch.object(RunFiles, "plot_reward", lambda _: None)  # Drawing takes longer than a tiny run.
def check(model_type, folder, device="cpu"):
    """Raises where a result differs, or where anything but a refusal at the start goes wrong."""
    base = folder / "base"
    try:
        model_class = store_tiny(model_type, base)
    except Exception as error:
        return Result(model_type, "not built", cause=_first_sentence(error, base))

    def trainer_for(name, adapter=None, **options):
        config = GRPOConfig(str(folder / name), use_cpu=device == "cpu", **OPTIONS | options)
        return GRPOTrainer(str(base), reward, config, ROWS, peft_config=adapter)

    def published(place=base):
        config = transformers.AutoConfig.from_pretrained(place)
        return model_class.from_pretrained(place, config=config, dtype=torch.float32, use_kernels=False).eval()

    # The first step stays within a sliding window, and the second does not.
    try:
        trainer = trainer_for("whole", max_completion_length=4)
    except InputError as error:
        if model_class.__name__ not in str(error) and model_type not in str(error):
            raise AssertionError("the refusal does not name the model") from error
        return Result(model_type, "refused", cause=_first_sentence(error, base))
    assert type(trainer.model) is model_class
    check_step(Step(trainer), published())
    trainer.save_model()
    assert _shapes(folder / "whole") == _shapes(base), "the saved tensors are not the checkpoint's"
    _check_same_logits(trainer.model, published(folder / "whole"))
    sharing, is_paged = trainer._learner.policy.sharing, trainer._collector.runner.engine._layout is not None
    if sharing.obstacle(1):
        fast_path = "rollout" if is_paged else "no"
    else:
        fast_path = "training" if not is_paged else "window" if sharing.longest else "yes"
    if hasattr(trainer.model.config.get_text_config(), "output_router_logits"):
        trainer_for("balanced", max_completion_length=2, router_aux_loss_coef=None).train()

    options = {"memory_budget": "1TiB", "weight_budget": _least_weight_budget(trainer.model), "beta": 0.1}
    try:
        trainer = trainer_for("adapter", ADAPTER, max_completion_length=8, **options)
    except InputError as error:
        return Result(model_type, "yes", fast_path, "refused", _first_sentence(error, base))
    trainer.save_model(folder / "start")
    step = Step(trainer)
    assert streaming_handle(trainer.model).stats.loads, "nothing was streamed"
    assert step.metrics["kl"] < 1e-6, f"the first KL is {step.metrics['kl']}"
    check_step(step, peft.PeftModel.from_pretrained(published(), folder / "start", is_trainable=True).eval())
    trainer.save_model()
    _check_same_logits(trainer.model, peft.PeftModel.from_pretrained(published(), folder / "adapter"))
    return Result(model_type, "yes", fast_path, "yes")


def _least_weight_budget(model):
    """Room for the largest module of the language model, and for the buffers."""
    modules = [m for m in model.modules() if not isinstance(m, torch.nn.Embedding)]
    largest = max(sum(w.nbytes for w in m.parameters(recurse=False) if w.requires_grad) for m in modules)
    return largest + sum(buffer.nbytes for buffer in model.buffers()) + 2**13


def check_step(step, plain):
    """The reference is one sequence at a time through the model's own forward, at a ratio of 1."""
    pairs = [(group.prompt.token_ids, completion) for group in step.groups for completion in group.completions]
    loss = 0
    for prompt, completion in pairs:
        ids = torch.tensor([[*prompt, *completion.token_ids]])
        logits = plain(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        logps = logits.float().log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        gap = (logps - torch.tensor(completion.sampling_logps)).abs().max()
        assert gap < 1e-3, f"the rollout's log-probabilities are off by {gap:.2g}"
        loss = loss - completion.advantage * logps.sum() / sum(len(each.token_ids) for _, each in pairs)
    loss.backward()
    expected = {name: w.grad for name, w in plain.named_parameters() if w.grad is not None and w.grad.any()}
    assert expected, "the reference has no gradient"
    largest = max(gradient.abs().max() for gradient in expected.values())
    for name in expected.keys() | step.gradients.keys():
        gap = (step.gradients.get(name, 0) - expected.get(name, 0)).abs().max() / largest
        assert gap < 1e-3, f"the gradient of {name} is off by {gap:.2g} of the largest"


@torch.no_grad()
def _check_same_logits(trained, reloaded):
    ours, theirs = (m.eval()(input_ids=PROBE.to(m.device), use_cache=False).logits.cpu() for m in (trained, reloaded))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4, msg=lambda text: f"the save differs: {text}")


def _shapes(folder):
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


def _first_sentence(error, folder):
    """The start of the message, with a neutral word for the model's scratch folder."""
    return re.split(r"(?<=\.) ", " ".join(str(error).replace(str(folder), "MODEL").split()))[0][:160]


def table_rows(results):
    def cell(text):
        return f"`{text.replace('`', '').replace('|', '/')}`" if text else ""

    return [f"| `{r.model_type}` | {r.trains} | {r.fast_path} | {r.budget} | {cell(r.cause)} |" for r in results]


def write_table(results):
    """Replace what follows the page's introduction."""
    introduction = TABLE.read_text().partition("\n## The table")[0]
    built = [each for each in results if each.trains != "not built"]
    others = ", ".join(f"`{each.model_type}`" for each in results if each.trains == "not built")
    counts = [sum(getattr(each, column) == "yes" for each in built) for column in ("trains", "budget")]
    lines = [
        f"With transformers {transformers.__version__} and peft {peft.__version__}, on a CPU, {counts[0]} of "
        f"{len(built)} architectures train, and {counts[1]} of those under a budget.\n",
        "| `model_type` | Trains | Fast path | Budget | Cause of a refusal |\n|---|---|---|---|---|",
        *table_rows(built),
        f"\nThe sweep has no tiny config for these, or lacks a library that they need: {others}.",
    ]
    TABLE.write_text("\n".join([introduction, "## The table\n", *lines, ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model_types", nargs="*", metavar="MODEL_TYPE", help="by default all, and then the docs' table is written"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results, failures = [], []
    for model_type in options.model_types or architectures():
        try:
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
                results.append(check(model_type, Path(folder)))
            print(*table_rows(results[-1:]), flush=True)
        except Exception:
            failures.append(model_type)
            print(f"FAILED {model_type}\n{traceback.format_exc(-6)}", flush=True)
    if failures:
        return f"{len(failures)} architectures failed: {' '.join(failures)}"
    if not options.model_types:
        write_table(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
