"""The options of a run, under TRL's names."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from .absent_options import HARMLESS_VALUES, is_meant_as_option, refuse_unless_harmless
from .option_checks import option, options_of, switch
from .parallel.world import local_rank, world
from .settling import GENERATION_KEYS, settle

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo")
REWARD_SCALINGS = ("group", "batch", "none")
AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
_CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_INTERVALS = ("no", "steps", "epoch")
_OPTIMIZERS = (
    *("adamw_torch", "adamw_torch_fused", "adafactor", "sgd"),
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
)
_SCHEDULES = (
    *("linear", "constant", "constant_with_warmup", "polynomial", "inverse_sqrt", "warmup_stable_decay"),
    *("cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr"),
)
_TOKEN_KEYS = ("token", "use_auth_token")
_TWINS = {
    f"{one}_{suffix}": f"{other}_{suffix}"
    for one, other in (("gradient", "activation"), ("activation", "gradient"))
    for suffix in ("checkpointing", "checkpointing_kwargs")
}

if TYPE_CHECKING:
    _MappingOrNone = dict[str, Any] | None
    _Size = str | float | None
else:  # given as JSON text too. transformers' argument parser takes a flag's type from the second member
    _MappingOrNone = dict[str, Any] | str | None
    _Size = str | None  # a number of bytes becomes text


class _HidesTokens(dict[str, Any]):
    """Scripts log their config, and a dataclass that extends it writes its own `repr`."""

    def __repr__(self) -> str:
        return repr({key: "<hidden>" if key in _TOKEN_KEYS else value for key, value in self.items()})


class _RefusesAbsentOptions(type):
    """Sees keywords before `__init__` does, in dataclasses that extend the config too."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        known = cls.__dataclass_fields__  # type: ignore[attr-defined]
        absent = {name: options.pop(name) for name in list(options) if name not in known}
        for name, value in absent.items():
            refuse_unless_harmless(name, value, known)
        config = super().__call__(*args, **options)
        vars(config).update(absent)
        return config


@dataclass
class GRPOConfig(metaclass=_RefusesAbsentOptions):
    """Options for `GRPOTrainer`. They mean what TRL 1.20's do. Asking for one that is lacking is a ValueError."""

    output_dir: str | None = option("trainer_output", "Folder for metrics, the plot and saved models.")
    _: KW_ONLY

    # Model and hardware
    model_init_kwargs: _MappingOrNone = option(None, "Keywords for `from_pretrained`.")
    trust_remote_code: bool = option(False, "Let a model's repository run its own code.")
    disable_dropout: bool = option(False, "Train with all dropout off.")
    use_cpu: bool = option(False, "Train on the CPU even where there is a GPU.")
    bf16: bool | None = switch("bf16 mixed precision. Unset: on for GPUs that have it.")
    fp16: bool = option(False, "fp16 mixed precision, with loss scaling.")
    tf32: bool | None = switch("Allow TF32 matrix products on a GPU.")
    activation_checkpointing: bool | None = switch(
        "Recompute activations in backward. Unset: when a budget needs it, or a step runs out of memory."
    )
    activation_checkpointing_kwargs: _MappingOrNone = option(None, "Keywords for torch's checkpoint.")
    gradient_checkpointing: bool | None = switch("Older name of activation_checkpointing.")
    gradient_checkpointing_kwargs: _MappingOrNone = option(None, "Older name of activation_checkpointing_kwargs.")
    share_prompts: bool = option(True, "Compute a group's prompt once, not once for each completion.")
    seed: int = option(42, "Seed for adapters, data order, sampling and replay.", at_least=0)

    # Data and batches
    num_train_epochs: float = option(3.0, "Passes over the data, unless max_steps is set.", above=0)
    max_steps: int = option(-1, "Optimiser steps to take, if positive.")
    per_device_train_batch_size: int = option(8, "Most completions in one forward pass.", at_least=1)
    gradient_accumulation_steps: int = option(1, "Batches in one optimiser step.", at_least=1)
    num_generations: int = option(8, "Completions for each prompt.", at_least=2)
    generation_batch_size: int | None = option(None, "Completions sampled at once.", at_least=1)
    steps_per_generation: int | None = option(
        None, "Batches sampled at once. Unset: gradient_accumulation_steps.", at_least=1
    )
    num_iterations: int = option(1, "Times that each completion is trained on.", at_least=1)
    shuffle_dataset: bool = option(True, "Take prompts in a new random order each epoch.")
    data_seed: int | None = option(None, "Seed for the data order. Unset: seed.", at_least=0)
    remove_unused_columns: bool = option(False, "Give rewards no column but the prompt.")
    chat_template_kwargs: _MappingOrNone = option(None, "Keywords for `apply_chat_template`.")

    # Sampling
    max_completion_length: int | None = option(
        512, "Most tokens in a completion. None: to the end of the model's context.", at_least=1
    )
    temperature: float = option(1.0, "Divides the logits, in sampling and in training.", above=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens with this much mass.", above=0, at_most=1)
    top_k: int | None = option(0, "Sample from this many likeliest tokens. 0: all.", at_least=0)
    min_p: float | None = option(None, "Least probability, relative to the top token.", at_least=0, at_most=1)
    repetition_penalty: float = option(1.0, "Above 1, makes tokens seen so far less likely.", above=0)
    generation_kwargs: _MappingOrNone = option(None, f"Any of {', '.join(GENERATION_KEYS)}.")

    # Rewards and loss
    reward_weights: list[float] | None = option(None, "A weight for each reward function.")
    multi_objective_aggregation: str = option(AGGREGATIONS[0], "How rewards combine.", choices=AGGREGATIONS)
    scale_rewards: str = option("group", "Whose deviation divides the advantages.", choices=REWARD_SCALINGS)
    loss_type: str = option("dapo", "The policy loss.", choices=LOSS_TYPES)
    importance_sampling_level: str = option("token", "What a ratio covers.", choices=("token", "sequence"))
    epsilon: float = option(0.2, "Clip ratios below 1 - epsilon.", at_least=0)
    epsilon_high: float | None = option(
        None, "Clip ratios above 1 + this (unset: epsilon); in cispo, above this (unset: 5).", at_least=0
    )
    delta: float | None = option(None, "Upper limit on ratios, for negative advantages too.", above=0)
    sapo_temperature_pos: float = option(1.0, "sapo's gate for positive advantages.", above=0)
    sapo_temperature_neg: float = option(1.05, "sapo's gate for other advantages.", above=0)
    mask_truncated_completions: bool = option(False, "Leave unfinished completions out of the loss.")
    beta: float = option(0.0, "Weight of the KL term. 0: no reference model.", at_least=0)
    use_bias_correction_kl: bool = option(True, "Weight each token's KL by its ratio.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_sync_steps: int = option(512, "Steps between such moves.", at_least=1)
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in such a move.", at_least=0, at_most=1)
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    router_aux_loss_coef: float | None = option(
        None, "Weight of the experts' balancing loss. Unset: the model's own.", at_least=0
    )

    # Replay
    replay_buffer_size: int = option(0, "Groups kept to replace groups with no signal. 0: off.", at_least=0)
    replay_max_age: int = option(8, "Steps after which a stored group is dropped.", at_least=1)
    max_rerolls: int = option(0, "Times that an unsolved prompt is queued again. 0: off.", at_least=0)
    reroll_delay: int = option(8, "Steps that an unsolved prompt waits in the queue.", at_least=1)
    solved_reward: float = option(1.0, "A prompt is solved once a completion's reward reaches this.")

    # Memory. A budget chooses the sizes and savings that are unset
    memory_budget: _Size = option(
        None,
        "Fit the run in this much, such as 24GiB: a GPU's memory, or a CPU's RSS. It picks the unset savings.",
    )
    fp8: bool = option(False, "Hold the frozen weights in FP8. It changes the numbers, so no budget chooses it.")
    micro_batch_size: int | None = option(None, "Most completions in a pass, if fewer than a batch.", at_least=1)
    rollout_batch_size: int | None = option(None, "Most completions decoded at once. Unset: all.", at_least=1)
    offload_activations: bool | None = switch("Move saved activations to the host, or from a CPU to disk.")
    weight_budget: _Size = option(None, "Keep this much of the frozen weights on the device, and stream the rest.")
    offload_dir: str | None = option(None, "A folder on disk for what is offloaded. Unset: a temporary one.")

    # Async
    async_grpo: bool = option(False, "Sample and score later batches on a thread, during updates.")
    max_staleness: int = option(
        2, "Drop groups that were sampled more than this many steps before their use.", at_least=0
    )
    prefetch_depth: int | None = option(
        None, "Generation batches ordered ahead. Unset: as many as max_staleness lets through.", at_least=0
    )
    reward_num_workers: int = option(0, "Processes that run plain reward functions. 0: the trainer's own.", at_least=0)
    reward_timeout: float | None = option(None, "Seconds after which a worker's or an async reward is None.", above=0)
    vllm_importance_sampling_correction: bool = option(True, "Weight groups from vLLM or from an older policy.")
    vllm_importance_sampling_mode: str = option("sequence_mask", "How weights are bounded.", choices=_CORRECTIONS)
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Their upper bound.", above=0)
    vllm_importance_sampling_clip_min: float | None = option(None, "Their lower bound.", at_least=0)

    # vLLM
    use_vllm: bool = option(False, "Sample on a stock vLLM server. It needs LoRA.")
    vllm_mode: str = option("server", "Only a server is supported.", choices=("server", "colocate"))
    vllm_server_base_url: str | None = option(None, "The server's address. Unset: from its host and port.")
    vllm_server_host: str = option("127.0.0.1", "Its host.")
    vllm_server_port: int = option(8000, "Its port.", at_least=1, at_most=65535)
    vllm_api_key: str | None = option(None, "Its key, which is never stored. Unset: VLLM_API_KEY.", secret=True)
    vllm_server_timeout: float = option(240.0, "Seconds to wait for it to start, or to start again.", at_least=0)
    vllm_request_timeout: float = option(600.0, "Seconds to wait for one answer.", above=0, at_most=1e9)
    vllm_max_retries: int = option(4, "Times that a failed request is sent again.", at_least=0)
    vllm_max_concurrency: int = option(64, "Requests under way at once, each for one group.", at_least=1)
    vllm_lora_dir: str | None = option(None, "Where adapters are written for it. Unset: in output_dir.")
    vllm_server_lora_dir: str | None = option(None, "That folder as the server sees it, if that differs.")
    vllm_logprob_tolerance: float = option(0.15, "Mean gap to our log-probabilities that the start allows.", above=0)

    # Several processes
    fsdp: str | None = option(None, "full_shard: shard weights, gradients and optimiser state with FSDP2.")
    sequence_parallel: bool = option(False, "Split each sequence among ranks.")
    sequence_parallel_size: int | None = option(None, "Ranks that split one. Unset: all.", at_least=1)

    # Optimiser
    learning_rate: float = option(1e-6, "Peak learning rate.", at_least=0)
    lr_scheduler_type: str = option("linear", "Learning-rate schedule.", choices=_SCHEDULES)
    lr_scheduler_kwargs: _MappingOrNone = option(None, "Keywords for transformers' schedule.")
    warmup_steps: float = option(0, "Warm-up steps; below 1, a share of the run.", at_least=0)
    optim: str = option("adamw_torch_fused", "The optimiser.", choices=_OPTIMIZERS)
    weight_decay: float = option(0.0, "Weight decay, for all but biases and norms.", at_least=0)
    adam_beta1: float = option(0.9, "Adam's first decay rate.", at_least=0, at_most=1)
    adam_beta2: float = option(0.999, "Adam's second decay rate.", at_least=0, at_most=1)
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", at_least=0)
    max_grad_norm: float | None = option(1.0, "Clip the gradient to this norm. 0: never.", at_least=0)

    # Evaluation
    eval_strategy: str = option("no", "When to evaluate.", choices=_INTERVALS)
    eval_steps: float | None = option(None, "Steps between evaluations. Unset: logging_steps.", above=0)
    eval_delay: float = option(0, "Steps or epochs before the first evaluation.", at_least=0)
    eval_on_start: bool = option(False, "Evaluate before the first step.")
    per_device_eval_batch_size: int = option(8, "Completions evaluated at once.", at_least=1)
    num_generations_eval: int | None = option(None, "Completions for each evaluation prompt.", at_least=1)
    metric_for_best_model: str | None = option(None, "Evaluation metric kept in state.best_metric.")
    greater_is_better: bool | None = switch("Its direction. Unset: true unless it is a loss.")

    # Reports and saving
    logging_strategy: str = option("steps", "When to add to state.log_history.", choices=_INTERVALS)
    logging_steps: float = option(10, "Steps between logs; below 1, a share of the run.", above=0)
    logging_first_step: bool = option(False, "Log the first step too.")
    log_completions: bool | None = switch(
        "Print and store the completions at each log. Unset: print the best and worst of one prompt."
    )
    num_completions_to_print: int | None = option(None, "Most completions to print at a log.", at_least=0)
    disable_tqdm: bool | None = switch("Hide the progress bar.")
    # In this order, transformers' argument parser can read the type.
    report_to: str | None | list[str] = option("none", "Any of tensorboard and wandb, or none.")  # noqa: RUF036
    run_name: str | None = option(None, "The run's name in trackers.")
    save_strategy: str = option("steps", "When to write checkpoint-N folders.", choices=_INTERVALS)
    save_steps: float = option(500, "Steps between them; below 1, a share of the run.", at_least=0)
    save_total_limit: int | None = option(None, "Keep only this many of the run's checkpoints.", at_least=0)
    resume_from_checkpoint: str | None = option(None, "A checkpoint to go on from. true: the last in output_dir.")

    def __post_init__(self) -> None:
        """The trainer runs this again, for options that were assigned since."""
        settle(self, OPTIONS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ and is_meant_as_option(name, OPTIONS):
            refuse_unless_harmless(name, value, OPTIONS)
        if name in _TWINS and name in vars(self):  # and so not in `__init__`
            vars(self)[_TWINS[name]] = value
        if name == "model_init_kwargs" and isinstance(value, dict) and value.keys() & _TOKEN_KEYS:
            value = _HidesTokens(value)
        super().__setattr__(name, value)

    def get_process_log_level(self) -> int:
        return logging.WARNING

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "") -> Iterator[None]:
        if world()[1] == 1:
            yield
            return
        from .model.hardware import choose_hardware

        ranks = choose_hardware(self).ranks
        is_first = (local_rank() if local else ranks.index) == 0
        if not is_first:
            ranks.gather(None)
        try:
            yield
        finally:
            if is_first:
                ranks.gather(None)

    def ranks_per_sequence(self) -> int:
        return (self.sequence_parallel_size or world()[1]) if self.sequence_parallel else 1

    def global_batch_size(self) -> int:
        """Completions in one batch of all ranks."""
        return self.per_device_train_batch_size * max(world()[1] // self.ranks_per_sequence(), 1)

    def steps_per_generation_batch(self) -> Fraction:
        return Fraction((self.steps_per_generation or 1) * self.num_iterations, self.gradient_accumulation_steps)

    @property
    def device(self) -> Any:
        from .model.hardware import choose_hardware

        return choose_hardware(self).device

    @property
    def n_gpu(self) -> int:
        return int(self.device.type == "cuda")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Callbacks that were written for transformers read options that we lack, and these."""
            rank, count = world()
            readable = {"world_size": (count,), "process_index": (rank,), "local_process_index": (local_rank(),)}
            readable |= {"should_log": (rank == 0,), "should_save": (rank == 0,), **HARMLESS_VALUES}
            if name not in readable:
                raise AttributeError(f"GRPOConfig has no option `{name}`.")
            return readable[name][0]

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON values, without any hub token or key."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        options["vllm_api_key"] = None
        if self.model_init_kwargs:
            options["model_init_kwargs"] = {k: v for k, v in self.model_init_kwargs.items() if k not in _TOKEN_KEYS}
        plain: dict[str, Any] = json.loads(json.dumps(options, default=str))
        return plain


OPTIONS = options_of(GRPOConfig)
