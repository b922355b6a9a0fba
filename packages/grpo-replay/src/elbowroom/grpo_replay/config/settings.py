"""Small frozen views of a `GRPOConfig`, one for each part of the trainer. `GRPOConfig` documents the fields."""

from dataclasses import MISSING, dataclass, field, fields
from fractions import Fraction
from typing import Any, ClassVar, Self, dataclass_transform

from .grpo_config import GRPOConfig
from .optimizers import ELEMENTWISE


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Settings:
    """Subclasses are frozen dataclasses. A field is named after an option or method of the config, or is nested.

    A field that has a default is not an option. The trainer sets it once it has seen the data.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @classmethod
    def of(cls, config: GRPOConfig) -> Self:
        """Copy this class's fields from a validated config."""

        def read(name: str, annotation: Any) -> Any:
            value = annotation.of(config) if hasattr(annotation, "of") else getattr(config, name)
            return value() if callable(value) else value

        return cls(
            **{option.name: read(option.name, option.type) for option in fields(cls) if option.default is MISSING}
        )


class HardwareSettings(Settings):
    """The device, the precision and the layout of the ranks."""

    use_cpu: bool
    bf16: bool | None
    fp16: bool
    fsdp: str | None
    ranks_per_sequence: int
    ddp_timeout: int


class LoadingSettings(Settings):
    """How a model is loaded, and the options that limit which models can train."""

    model_init_kwargs: dict[str, Any] | None
    trust_remote_code: bool
    disable_dropout: bool
    fp8: bool
    fsdp: str | None
    memory_budget: str | None
    weight_budget: str | None
    freeze_vision_tower: bool
    has_images: bool = False


class PolicySettings(Settings):
    """How the policy runs a forward pass."""

    share_prompts: bool
    disable_dropout: bool
    cast_lm_head_to_fp32: bool
    temperature: float
    router_aux_loss_coef: float | None
    activation_checkpointing_kwargs: dict[str, Any] | None


class ReferenceSettings(Settings):
    """How the KL reference follows the policy."""

    sync_ref_model: bool
    ref_model_sync_steps: int
    ref_model_mixup_alpha: float


class BatchSettings(Settings):
    """How completions are cut into generation batches, batches and steps."""

    per_device_train_batch_size: int
    global_batch_size: int
    gradient_accumulation_steps: int
    num_generations: int
    generation_batch_size: int
    steps_per_generation: int
    num_iterations: int
    steps_per_generation_batch: Fraction


class SamplingSettings(Settings):
    """How tokens are drawn."""

    max_completion_length: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float | None
    repetition_penalty: float
    generation_kwargs: dict[str, Any] | None


class ToolSettings(Settings):
    """How tools are called, and how their calls are read."""

    max_tool_calling_iterations: int | None
    tool_timeout: float | None
    max_tool_result_length: int
    concurrent_tools: bool
    response_template: dict[str, Any] | None
    chat_template_kwargs: dict[str, Any] | None


class VllmSettings(Settings):
    """How to reach a vLLM server, and how weights get to any vLLM."""

    output_dir: str
    vllm_server_base_url: str | None
    vllm_server_host: str
    vllm_server_port: int
    vllm_api_key: str | None = field(repr=False)
    vllm_server_timeout: float
    vllm_request_timeout: float
    vllm_max_retries: int
    vllm_max_concurrency: int
    vllm_lora_dir: str | None
    vllm_server_lora_dir: str | None
    vllm_logprob_tolerance: float
    vllm_group_port: int


class ColocationSettings(Settings):
    """How vLLM is started in the trainer's process."""

    seed: int
    vllm_gpu_memory_utilization: float
    vllm_enable_sleep_mode: bool
    vllm_max_model_length: int | None
    vllm_model_impl: str
    vllm_engine_kwargs: dict[str, Any] | None
    vllm: VllmSettings
    loading: LoadingSettings


class RewardSettings(Settings):
    """How reward functions and reward models are called."""

    reward_weights: list[float] | None
    remove_unused_columns: bool
    reward_num_workers: int
    reward_timeout: float | None
    chat_template_kwargs: dict[str, Any] | None
    per_device_train_batch_size: int
    loading: LoadingSettings


class AdvantageSettings(Settings):
    """How rewards become advantages. The fields are the keywords of `compute_advantages`."""

    reward_weights: list[float] | None
    scale_rewards: str
    multi_objective_aggregation: str


class ReplaySettings(Settings):
    """The replay buffer, re-rolls and skipped prompts."""

    replayed_groups: int
    skip_prompts_after: int
    skip_prompts_for: int
    replay_buffer_size: int
    replay_max_age: int
    max_rerolls: int
    reroll_delay: int
    solved_reward: float
    mask_truncated_completions: bool


class SourceSettings(Settings):
    """Which prompts a run takes, and how far the policy that samples may differ from the one that trains."""

    seed: int
    data_seed: int | None
    shuffle_dataset: bool
    max_staleness: int
    prefetch_depth: int | None
    use_vllm: bool
    vllm_importance_sampling_correction: bool
    batches: BatchSettings
    replay: ReplaySettings


class LossSettings(Settings):
    """The terms of the loss."""

    loss_type: str
    importance_sampling_level: str
    epsilon: float
    epsilon_high: float | None
    delta: float | None
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float
    top_entropy_quantile: float
    off_policy_mask_threshold: float | None
    mask_truncated_completions: bool
    max_completion_length: int | None
    beta: float
    use_bias_correction_kl: bool
    entropy_coef: float
    use_adaptive_entropy: bool
    entropy_target: float
    entropy_coef_delta: float
    entropy_coef_min: float
    entropy_coef_max: float
    vllm_importance_sampling_mode: str
    max_probability_change: float
    vllm_importance_sampling_clip_max: float | None
    vllm_importance_sampling_clip_min: float | None


class OptimizerSettings(Settings):
    """The optimiser, its schedule and gradient clipping."""

    optim: str
    optim_args: str | None
    optim_target_modules: str | list[str] | None
    learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: dict[str, Any] | None
    warmup_steps: float
    warmup_ratio: float | None
    greater_is_better: bool | None
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float | None


class MemorySettings(Settings):
    """The memory budget, the ways to save memory that were set by hand, and the options that change the need.

    Attributes:
        trains_base: Whether the model has no adapter, so that its own weights train.
        has_own_optimizer: Whether the user has given the optimiser.
        ranks: The number of processes.
    """

    memory_budget: str | None
    fp8: bool
    micro_batch_size: int | None
    rollout_batch_size: int | None
    activation_checkpointing: bool | None
    offload_activations: bool | None
    weight_budget: str | None
    speculative_tokens: int | None
    offload_optimizer: bool | None
    offload_dir: str | None
    output_dir: str
    save_strategy: str
    batches: BatchSettings
    max_completion_length: int | None
    optim: str
    optim_args: str | None
    beta: float
    sync_ref_model: bool
    entropy_coef: float
    use_adaptive_entropy: bool
    async_grpo: bool
    use_vllm: bool
    is_colocated: bool
    vllm_gpu_memory_utilization: float
    vllm_enable_sleep_mode: bool
    top_p: float
    share_prompts: bool
    ranks_per_sequence: int
    loading: LoadingSettings
    trains_base: bool = False
    has_own_optimizer: bool = False
    ranks: int = 1

    @property
    def optimizer_obstacle(self) -> str | None:
        """What keeps the optimiser's state on the device, if anything does."""
        if self.has_own_optimizer:
            return "your own `optimizers`"
        if self.optim not in ELEMENTWISE:
            return f"`optim={self.optim!r}`"
        return "`offload_optimizer=False`" if self.offload_optimizer is False else None

    @property
    def streaming_obstacle(self) -> str | None:
        """What keeps trainable weights from being streamed, if anything does."""
        if self.async_grpo:
            return "`async_grpo`"
        return "several ranks" if self.ranks > 1 else self.optimizer_obstacle


class LoopSettings(Settings):
    """The length of a run, and the batches of its steps."""

    max_steps: int
    num_train_epochs: float
    save_only_model: bool
    batches: BatchSettings


class EvalSettings(Settings):
    """How held-out prompts are sampled."""

    seed: int
    num_generations: int
    num_generations_eval: int | None
    per_device_eval_batch_size: int


class ReportSettings(Settings):
    """What a run prints and writes."""

    output_dir: str
    disable_tqdm: bool | None
    log_completions: bool | None
    num_completions_to_print: int | None
    log_unique_prompts: bool
