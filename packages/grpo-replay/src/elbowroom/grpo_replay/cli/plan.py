"""The `plan` command, which needs only a model's config."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..config import GRPOConfig
from ..config.cards import Card, find_card
from ..config.sizes import byte_count, size_text
from ..errors import InputError
from .job import Job
from .train import TrainerArguments, model_setup_errors

_USUAL_PROMPT = 512


@dataclass(frozen=True)
class PlanFlags:
    """The flags that only `plan` has."""

    gpu: str | None
    host_memory: str | None
    prompt_length: int | None
    json: bool


def plan(job: Job, config: GRPOConfig, flags: PlanFlags) -> int:
    """Print how the job would fit into its budget, and return the exit status."""
    card = find_card(flags.gpu) if flags.gpu else None
    host = None if flags.host_memory is None else byte_count("--host-memory", flags.host_memory)
    if flags.prompt_length is not None and flags.prompt_length < 1:
        raise InputError("--prompt-length must be at least 1.")
    with redirect_stdout(sys.stderr):  # What a reward's module prints must not get into the JSON.
        workload = _workload(job, config, card, host, flags.prompt_length)

    from ..memory.below import checkpoint_bytes
    from ..memory.estimate import step_seconds
    from ..memory.planner import make_plan, smallest_budget

    try:
        found = make_plan(workload)
    except InputError as refusal:
        if not flags.json:
            raise
        print(json.dumps({"fits": False, "smallest_budget_bytes": smallest_budget(workload), "reason": str(refusal)}))
        return 2
    seconds = step_seconds(workload, found.strategy, card) if card else None
    report = {
        "fits": True,
        "gpu": card and card.name,
        "prompt_tokens": workload.prompt_tokens,
        "completion_tokens": workload.completion_tokens,
        "completions": workload.rows,
        "budget_bytes": found.budget,
        "strategy": asdict(found.strategy),
        **{
            name: _with_total(parts)
            for name, parts in (("device", found.parts), ("host", found.host), ("disk", found.disk))
        },
        "checkpoint_bytes": checkpoint_bytes(workload),
        "step_time": seconds and _step_time(seconds),
        "advice": found.advice or None,
    }
    print(json.dumps(report) if flags.json else _as_text(report, str(found)))
    return 0


def _workload(job: Job, config: GRPOConfig, card: Card | None, host: int | None, prompt_length: int | None) -> Any:
    """Describe the run. With no data, its prompts have `prompt_length` tokens, and only the model's config is read."""
    given = TrainerArguments(job, config)

    from ..config.settings import HardwareSettings, LoadingSettings, MemorySettings, RewardSettings
    from ..memory.link import measure_link
    from ..memory.machine import OtherMachine
    from ..memory.workload import describe_workload, run_settings
    from ..model.loading.refusals import check_can_train
    from ..model.loading.spec import ModelSpec, resolve_model
    from ..rewards.models import reward_callables
    from ..trainer.inputs import Inputs

    other, wanted = OtherMachine(card, host), HardwareSettings.of(config)
    hardware = other.hardware(wanted)
    if config.memory_budget is None and not config.fsdp and (card or (host and hardware.device.type == "cpu")):
        config.memory_budget = str(int(card.gib * 2**30) if card else host)
    machine = other if card or host else None
    with model_setup_errors():
        adapter, quantization = given.adapter(), given.quantization(hardware)
        if given.train_rows is not None or job.environment_factory:
            rewards = given.rewards or ([] if job.environment_factory else [_no_reward])
            data = given.source, rewards, config, given.train_rows, given.eval_rows, given.tokenizer(), None
            workload = Inputs(*data, quantization, adapter, **given.acting, to_plan=True, other=machine).workload
            return (
                workload
                if prompt_length is None or workload is None
                else replace(workload, prompt_tokens=prompt_length)
            )
        loading = LoadingSettings.of(config)
        source = resolve_model(given.source, loading, hardware, adapter, quantization)
        check_can_train(source, loading, adapter)
        assert isinstance(source, ModelSpec)
        callables = reward_callables(given.rewards, None, RewardSettings.of(config), hardware)
        settings = run_settings(MemorySettings.of(config), source, hardware, adapter)
        source = replace(source, assumes_safetensors=True)
        rate = None if machine else measure_link(source, settings, hardware)
        return describe_workload(
            source, callables, prompt_length or _USUAL_PROMPT, settings, hardware, adapter, machine, rate
        )


def _no_reward(**_: Any) -> list[float]:
    """Stand in for the rewards that a plan was not given. It is never called."""
    return []


def _with_total(parts: dict[str, int]) -> dict[str, Any]:
    return {"bytes": sum(parts.values()), "parts": {name: size for name, size in parts.items() if size}}


def _step_time(seconds: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Sum the seconds by phase, and name what bounds each phase and the whole step."""

    def summary(parts: list[dict[str, float]]) -> dict[str, Any]:
        by_bound = {name: sum(part.get(name, 0) for part in parts) for times in parts for name in times}
        return {"seconds": sum(by_bound.values()), "bound_by": max(by_bound, key=by_bound.__getitem__)}

    phases = {phase: summary([times]) for phase, times in seconds.items()}
    return summary(list(seconds.values())) | {"is_estimate": True, "phases": phases}


def _as_text(report: dict[str, Any], plan_text: str) -> str:
    where = f", on {report['gpu']}" if report["gpu"] else ""
    shape = "{completions} completions of {completion_tokens} tokens, after prompts of {prompt_tokens}".format(**report)
    lines = [
        f"For {shape}{where}.",
        plan_text,
        f"Each checkpoint takes {size_text(report['checkpoint_bytes'])} of disk.",
    ]
    if time := report["step_time"]:
        lines.append("A step's time, as an estimate that no card has checked:")
        for name, part in [*time["phases"].items(), ("total", time)]:
            lines.append(f"  {name:28}{part['seconds']:,.1f} s, bound by {part['bound_by']}")
    return "\n".join(lines)
