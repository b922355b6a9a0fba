"""The `eval` command, which scores one model or compares two."""

import copy
import gc
import json
import sys
from collections.abc import Collection
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

from ..config import GRPOConfig
from ..config.grpo_config import OPTIONS
from ..config.launcher import world
from ..config.settings import EvalSettings, HardwareSettings, LoadingSettings
from ..data.loading import load_rows
from ..errors import InputError
from .job import Job
from .train import TrainerArguments, model_setup_errors, model_source, row_format

EVAL_DEFAULTS = {"per_device_eval_batch_size": 64}
_QUANTIZING = {"load_in_4bit", "load_in_8bit", "fp8"}
_HEADER = """{prompts} prompts of {data}, with {completions} completions each. Intervals are of 95%, over the prompts.
A completion passes if `{pass_reward}` gives it {solved_reward:g} or more.
"""
_MATRICES = ("Linear", "Conv1D", "FalconLinear")
# A run's YAML file may set these, and they would only cost an evaluation memory or side effects.
_FOR_TRAINING = (
    *("beta", "sync_ref_model", "entropy_coef", "use_adaptive_entropy", "replay_buffer_size", "async_grpo", "fsdp"),
    *("sequence_parallel", "push_to_hub", "report_to", "eval_strategy", "eval_on_start", "load_best_model_at_end"),
    *("optim", "optim_args", "optim_target_modules", "offload_optimizer", "lr_scheduler_type", "warmup_ratio"),
    *("loss_type", "importance_sampling_level", "generation_batch_size", "steps_per_generation", "replay_share"),
)


@dataclass(frozen=True)
class EvalFlags:
    """The flags that only `eval` has."""

    baseline: str | None
    pass_reward: str | None
    json: bool


def evaluate(job: Job, config: GRPOConfig, flags: EvalFlags, flagged: Collection[str]) -> None:
    """Score the job's model, and any baseline, on the same prompts with the same random numbers. Print the result.

    `flagged` has the options that flags set. A run's YAML file alone starts no vLLM, and quantizes no whole model.
    """
    if not (source := job.eval_dataset_name or job.dataset_name):
        raise InputError("Give --dataset, or `dataset` in the YAML file.")
    with redirect_stdout(sys.stderr):  # What a reward prints must not get into the JSON.
        rows = load_rows(source, row_format(job), job.dataset_test_split, job.dataset_config)
        config.use_vllm &= "use_vllm" in flagged
        if config.use_vllm and flags.baseline:
            raise InputError("A vLLM server has one base model, so --baseline cannot go with --use-vllm.")
        given = TrainerArguments(job, config := _for_evaluation(config), (None, rows))
        names = [given.source, *([model_source(flags.baseline)] if flags.baseline else [])]
        scores, titles = [], []
        for given.source in names:
            found, held_as = _score(given, copy.copy(config), flags.pass_reward, bool(_QUANTIZING & {*flagged}))
            scores.append(found)
            titles.append(f"{given.source} ({held_as})" if held_as else given.source)
            gc.collect()  # The next model needs this one's memory.
    columns = {"model": scores[0].estimates()}
    if flags.baseline:
        columns |= {"baseline": scores[1].estimates(), "difference": scores[0].estimates(scores[1])}
    report = {
        "data": source,
        "prompts": len(rows),
        "completions": config.num_generations_eval or config.num_generations,
        "solved_reward": config.solved_reward,
        "pass_reward": scores[0].pass_reward,
        "names": dict(zip(columns, titles, strict=False)),
        **{title: {name: found._asdict() for name, found in column.items()} for title, column in columns.items()},
    }
    if world()[0] == 0:
        print(json.dumps(report) if flags.json else _as_text(report, list(columns)))


def _for_evaluation(config: GRPOConfig) -> GRPOConfig:
    """Return a config whose generation batch, which a budget is planned for, is one batch of the evaluation."""
    count = config.num_generations_eval or config.num_generations
    size = max(count, 2)
    changes: dict[str, Any] = {name: OPTIONS[name].default for name in _FOR_TRAINING} | {
        "save_strategy": "no",
        "num_generations": size,
    }
    changes["gradient_accumulation_steps"] = -(-max(config.per_device_eval_batch_size // count, 1) * count // size)
    return replace(config, **changes, per_device_train_batch_size=size)


def _score(given: TrainerArguments, config: GRPOConfig, pass_reward: str | None, quantizes: bool) -> tuple[Any, Any]:
    """Return one model's scores, and how its weights were quantized."""
    from tqdm.auto import tqdm

    from ..model.loading.quantization import quantized_format, stored_quantization
    from ..report.scores import Scores
    from ..trainer.evaluation import scored_batches
    from ..trainer.inputs import rows_of
    from ..trainer.trainer import GRPOTrainer

    with model_setup_errors():
        loading = _loading_arguments(given, config, quantizes)
        trainer = GRPOTrainer(given.source, given.rewards, config, None, given.eval_rows, given.tokenizer(), **loading)
    assert given.eval_rows is not None
    if (pass_reward := pass_reward or trainer.reward_func_names[0]) not in trainer.reward_func_names:
        raise InputError(f"--pass-reward must be one of {', '.join(trainer.reward_func_names)}.")
    scores, rows = Scores(pass_reward, config.solved_reward), rows_of(given.eval_rows, trainer.environments is not None)
    with (
        tqdm(desc=given.source, total=len(given.eval_rows), disable=bool(config.disable_tqdm or world()[0])) as bar,
        closing(trainer._collector) as collector,
        trainer._memory.budget.enforced(trainer.model),
    ):
        for batch in scored_batches(rows, collector, EvalSettings.of(config), trainer.state):
            scores.add(batch)
            bar.update(len(batch.groups))
    return scores, quantized_format(stored_quantization(trainer.model.config))


def _loading_arguments(given: TrainerArguments, config: GRPOConfig, quantizes: bool) -> dict[str, Any]:
    """Return the trainer's other arguments. An adapter's base is quantized as in its run, unless the job says how.

    A whole model is quantized only with `quantizes`.
    """
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

    from ..model.hardware import choose_hardware
    from ..model.loading.base_record import read_base_record
    from ..model.loading.spec import ModelSpec, hub_options, resolve_model
    from ..model.towers import language_model

    hardware, settings = choose_hardware(HardwareSettings.of(config)), LoadingSettings.of(config)
    spec, quantization = resolve_model(given.source, settings, hardware, None, None), given.quantization(hardware)
    assert isinstance(spec, ModelSpec)
    if spec.adapter_name is None:
        # The trainer plans for what trains. An adapter of zeros on one layer freezes the rest, and changes no logit.
        layers = set(language_model(model := spec.meta_model()).modules())
        linear = (name for name, part in model.named_modules() if part in layers and type(part).__name__ in _MATRICES)
        adapter = LoraConfig(r=1, target_modules=[next(linear)])
        config.fp8 &= quantizes
        return {"peft_config": adapter, "quantization_config": quantization if quantizes else None, **given.acting}
    if not (quantization or config.fp8 or spec.stored_quantization):
        trained_on = read_base_record(given.source, hub_options(settings)).quantization
        config.fp8 = trained_on.get("quant_method") == "fp8"
        if trained_on.get("quant_method") == "bitsandbytes":
            quantization = BitsAndBytesConfig.from_dict(trained_on)
            quantization.bnb_4bit_compute_dtype = hardware.mixed_dtype or spec.options["dtype"]
    return {"quantization_config": quantization, **given.acting}


def _as_text(report: dict[str, Any], titles: list[str]) -> str:
    def cell(found: dict[str, Any] | None) -> str:
        if found is None:
            return "none"
        bounds = "every prompt alike" if found["low"] is None else "{low:.4g} to {high:.4g}".format(**found)
        return f"{found['mean']:.4g} ({bounds})"

    table = [["", *titles], *([name, *(cell(report[t].get(name)) for t in titles)] for name in report["model"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"{title}: {name}" for title, name in report["names"].items()]
    lines.append(_HEADER.format(**report))
    return "\n".join([*lines, *("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)])
