"""The `train` command. It validates as much as it can before it imports torch."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..checkpoint.folders import folder_for
from ..checkpoint.signals import StopRequests
from ..config import GRPOConfig
from ..config.launcher import world
from ..config.settings import HardwareSettings
from ..data.loading import RowFormat, Rows, load_rows
from ..errors import InputError
from ..files.output_dir import lock_output_dir, set_folder_aside
from .options import Job
from .reward_specs import load_reward
from .specs import load_callable, load_environments


class TrainerArguments:
    """A job's data, rewards and tools, loaded as the trainer takes them. Making it does not import torch."""

    def __init__(self, job: Job, config: GRPOConfig) -> None:
        assert job.model_name_or_path
        self._job = job
        self.train_rows, self.eval_rows = _load_data(job, config)
        datasets = [rows for rows in (self.train_rows, self.eval_rows) if rows is not None]
        self.rewards = [load_reward(spec, datasets) for spec in job.reward_funcs or []]
        self.acting: dict[str, Any] = {
            "tools": [load_callable(spec, "tool") for spec in job.tools or []],
            "rollout_func": load_callable(job.rollout_func, "rollout function") if job.rollout_func else None,
            "environment_factory": load_environments(job.environment_factory) if job.environment_factory else None,
        }
        model = Path(job.model_name_or_path).expanduser()
        if job.model_name_or_path.startswith((".", "/", "~")) and not model.is_dir():
            raise InputError(f"There is no model folder {model}.")
        self.source = str(model) if model.is_dir() else job.model_name_or_path
        loading = {"revision": job.model_revision, "dtype": job.dtype, "attn_implementation": job.attn_implementation}
        config.model_init_kwargs = (config.model_init_kwargs or {}) | {k: v for k, v in loading.items() if v}

    def adapter(self) -> Any:
        return _lora_config(self._job) if self._job.use_peft else None

    def quantization(self, hardware: Any) -> Any:
        return _four_bit_config(hardware.mixed_dtype) if self._job.load_in_4bit else None


@contextmanager
def model_setup_errors() -> Iterator[None]:
    """Turn the errors with which transformers and peft refuse options into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"The model could not be set up: {error}") from error


def train(job: Job, config: GRPOConfig) -> None:
    """Train and save a model."""
    given, output_dir = TrainerArguments(job, config), Path(str(config.output_dir))
    if world()[0] == 0:
        with lock_output_dir(output_dir):  # The trainer takes this lock too, but only after loading the model.
            pass

    from ..model.hardware import choose_hardware
    from ..trainer.strategy import GRPOStrategy

    with model_setup_errors():
        quantization = given.quantization(choose_hardware(HardwareSettings.of(config))) if job.load_in_4bit else None
        trainer = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)(
            given.source,
            given.rewards,
            config,
            given.train_rows,
            given.eval_rows,
            peft_config=given.adapter(),
            quantization_config=quantization,
            **given.acting,
        )
    try:
        trainer.train()
    except Exception:
        step = trainer._checkpoints and trainer._checkpoints.last_step
        is_base = Path(trainer.model.name_or_path).resolve() == (output_dir / "interrupted").resolve()
        if step and not (is_base and hasattr(trainer.model, "peft_config")) and trainer.is_world_process_zero():
            _link_as_interrupted(folder_for(output_dir, step))
        raise
    with StopRequests() as stop_requests, stop_requests.uninterruptible():
        trainer.save_model()
    saved = "adapter" if hasattr(trainer.model, "peft_config") else "model"
    trainer.accelerator.print(f"The {saved} and its metrics are in {output_dir}.")


def _link_as_interrupted(checkpoint: Path) -> None:
    """Hard-link a checkpoint's model into `interrupted`, a fixed name for scripts that takes no extra space."""
    with suppress(OSError):
        if (folder := checkpoint.with_name("interrupted")).exists():
            set_folder_aside(folder)
        for_resuming = shutil.ignore_patterns("checkpoint.json", "progress.json", "training_state.pt")
        shutil.copytree(checkpoint, folder, ignore=for_resuming, copy_function=os.link)


def _load_data(job: Job, config: GRPOConfig) -> tuple[Rows | None, Rows | None]:
    """Return the training rows and any evaluation rows. Evaluation data turns on a final evaluation in `config`."""
    has_environment, name = bool(job.environment_factory), job.dataset_name
    as_chat = job.as_chat or has_environment or bool(job.tools or job.image_column)
    shape = RowFormat(job.prompt_column, as_chat, job.system_prompt, not has_environment, job.image_column)
    if name is None and job.system_prompt:
        raise InputError("--system-prompt goes into the data's prompts, so give --dataset too.")
    train_rows = load_rows(name, shape, job.dataset_train_split, job.dataset_config) if name else None
    if job.eval_dataset_name is None and config.eval_strategy == "no" and not config.eval_on_start:
        return train_rows, None
    if job.eval_dataset_name is None and (name is None or Path(name).expanduser().is_file()):
        raise InputError("Evaluation is asked for, so give --eval-dataset.")
    if config.eval_strategy == "no":
        config.eval_strategy, config.eval_steps = "steps", 2**62  # It is never due, so it runs only at the end.
    source = str(job.eval_dataset_name or name)
    return train_rows, load_rows(source, shape, job.dataset_test_split, job.dataset_config)


def _lora_config(job: Job) -> Any:
    """Return peft's config for the job's LoRA options."""
    from peft import LoraConfig

    targets = job.lora_target_modules or ["all-linear"]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=job.lora_r,
        lora_alpha=job.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=job.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
    )


def _four_bit_config(mixed_dtype: Any) -> Any:
    """Return the bitsandbytes config for NF4, with the compute dtype that suits the hardware."""
    if find_spec("bitsandbytes") is None:
        raise InputError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
    import torch
    from transformers import BitsAndBytesConfig

    dtype = mixed_dtype or torch.float32
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
