"""The `train` command. It validates as much as it can before it imports torch."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..checkpoint.folders import ONLY_FOR_RESUMING, folder_for
from ..checkpoint.signals import StopRequests
from ..config import GRPOConfig
from ..config.launcher import world
from ..config.settings import HardwareSettings, LoadingSettings
from ..data.loading import RowFormat, Rows, load_rows
from ..errors import InputError
from ..files.output_dir import lock_output_dir, set_folder_aside
from .job import Job
from .reward_specs import load_reward
from .specs import load_callable, load_environments

logger = logging.getLogger(__name__)


class TrainerArguments:
    """A job's data, rewards and tools, loaded as the trainer takes them. Making it does not import torch.

    `data` has the training and the evaluation rows, if they are not the job's usual ones.
    """

    def __init__(self, job: Job, config: GRPOConfig, data: tuple[Rows | None, Rows | None] | None = None) -> None:
        assert job.model_name_or_path
        self._job, self._config = job, config
        self.train_rows, self.eval_rows = data or _load_data(job, config)
        datasets = [rows for rows in (self.train_rows, self.eval_rows) if rows is not None]
        self.rewards: list[Any] = [job.reward_model_name_or_path] if job.reward_model_name_or_path else []
        self.rewards += [load_reward(spec, datasets) for spec in job.reward_funcs or []]
        self.acting: dict[str, Any] = {
            "tools": [load_callable(spec, "tool") for spec in job.tools or []],
            "rollout_func": load_callable(job.rollout_func, "rollout function") if job.rollout_func else None,
            "environment_factory": load_environments(job.environment_factory) if job.environment_factory else None,
        }
        self.source = model_source(job.model_name_or_path)
        loading = {"revision": job.model_revision, "dtype": job.dtype, "attn_implementation": job.attn_implementation}
        if job.attn_implementation == "flash_attention_2" and find_spec("flash_attn") is None:
            logger.warning("flash-attn is not installed. PyTorch's attention gives the same results, and is used.")
            del loading["attn_implementation"]
        config.model_init_kwargs = (config.model_init_kwargs or {}) | {k: v for k, v in loading.items() if v}

    def adapter(self) -> Any:
        return _lora_config(self._job) if self._job.use_peft else None

    def quantization(self, hardware: Any) -> Any:
        job = self._job
        return bitsandbytes_config(job, hardware.mixed_dtype) if job.load_in_4bit or job.load_in_8bit else None

    def tokenizer(self) -> Any:
        """Return the model's tokenizer with the job's chat template, or None if the trainer can load its own."""
        if self._job.chat_template is None:
            return None
        from ..model.loading.prepare import load_tokenizer

        tokenizer = load_tokenizer(self.source, None, LoadingSettings.of(self._config))
        tokenizer.chat_template = self._job.chat_template
        return tokenizer


def model_source(name: str) -> str:
    """Return a model's folder or its Hub name. Refuse a path at which there is nothing."""
    folder = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not folder.is_dir():
        raise InputError(f"There is no model folder {folder}.")
    return str(folder) if folder.is_dir() else name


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
    if job.dataset_name is None and not job.environment_factory:
        raise InputError("Give --dataset, or `dataset` in the YAML file.")
    given, output_dir = TrainerArguments(job, config), Path(str(config.output_dir))
    if world()[0] == 0:
        with lock_output_dir(output_dir):  # The trainer takes this lock too, but only after loading the model.
            pass

    from ..model.hardware import choose_hardware
    from ..trainer.strategy import GRPOStrategy

    with model_setup_errors():
        quantization = given.quantization(choose_hardware(HardwareSettings.of(config)))
        trainer = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)(
            given.source,
            given.rewards,
            config,
            given.train_rows,
            given.eval_rows,
            given.tokenizer(),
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
        trainer._save_model(output_dir)
    saved = "adapter" if hasattr(trainer.model, "peft_config") else "model"
    trainer.accelerator.print(
        f"The {saved} and its metrics are in {output_dir}. Open report.html there to see the run."
    )
    if config.push_to_hub:
        is_on_hub = job.dataset_name is not None and not Path(job.dataset_name).expanduser().exists()
        trainer._upload("End of training", dataset_name=job.dataset_name if is_on_hub else None)
        trainer.accelerator.print(f"It is uploaded to {trainer.hub_model_id}.")


def _link_as_interrupted(checkpoint: Path) -> None:
    """Hard-link a checkpoint's model into `interrupted`, a fixed name for scripts that takes no extra space."""
    with suppress(OSError):
        if (folder := checkpoint.with_name("interrupted")).exists():
            set_folder_aside(folder)
        for_resuming = shutil.ignore_patterns(*ONLY_FOR_RESUMING)
        shutil.copytree(checkpoint, folder, ignore=for_resuming, copy_function=os.link)


def row_format(job: Job) -> RowFormat:
    has_environment = bool(job.environment_factory)
    as_chat = job.as_chat or has_environment or bool(job.tools or job.image_column)
    return RowFormat(job.prompt_column, as_chat, job.system_prompt, not has_environment, job.image_column)


def _load_data(job: Job, config: GRPOConfig) -> tuple[Rows | None, Rows | None]:
    """Return the training rows and any evaluation rows. Evaluation data turns on a final evaluation in `config`."""
    name, shape = job.dataset_name, row_format(job)
    if name is None and job.system_prompt:
        raise InputError("--system-prompt goes into the data's prompts, so give --dataset too.")
    train_rows = load_rows(name, shape, job.dataset_train_split, job.dataset_config) if name else None
    if job.eval_dataset_name is None and config.eval_strategy == "no" and not config.eval_on_start:
        if config.do_eval:
            logger.warning("`do_eval` alone evaluates nothing. Give --eval-dataset, or set `eval_strategy`.")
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
        target_parameters=job.lora_target_parameters,
        modules_to_save=job.lora_modules_to_save,
        use_rslora=job.use_rslora,
        use_dora=job.use_dora,
    )


def bitsandbytes_config(job: Job, mixed_dtype: Any) -> Any:
    """Return the job's quantization, with the compute dtype that suits the hardware."""
    if find_spec("bitsandbytes") is None:
        raise InputError("--load-in-4bit and --load-in-8bit need bitsandbytes: pip install bitsandbytes")
    import torch
    from transformers import BitsAndBytesConfig

    if job.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=job.bnb_4bit_quant_type,
        bnb_4bit_compute_dtype=mixed_dtype or torch.float32,
        bnb_4bit_use_double_quant=job.use_bnb_nested_quant,
    )
