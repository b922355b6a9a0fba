"""Every option of TRL 1.20's `GRPOConfig`, as implemented, needless or refused. docs/trl-options.md is made from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass
from difflib import get_close_matches
from typing import Any

from .options import close_match_hint

IMPLEMENTED = """
    activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 adam_epsilon beta bf16
    cast_lm_head_to_fp32 chat_template_kwargs data_seed ddp_timeout delta disable_dropout disable_tqdm do_eval
    entropy_coef entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target epsilon epsilon_high eval_delay
    eval_on_start eval_steps eval_strategy fp16 fsdp generation_batch_size generation_kwargs gradient_accumulation_steps
    gradient_checkpointing gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo
    hub_revision hub_strategy hub_token importance_sampling_level learning_rate load_best_model_at_end log_completions
    log_level log_level_replica log_unique_prompts logging_first_step logging_steps logging_strategy loss_type
    lr_scheduler_kwargs lr_scheduler_type mask_truncated_completions max_completion_length max_grad_norm max_steps
    max_tool_calling_iterations metric_for_best_model min_p model_init_kwargs multi_objective_aggregation
    num_completions_to_print num_generations num_generations_eval num_iterations num_train_epochs
    off_policy_mask_threshold optim optim_args optim_target_modules output_dir per_device_eval_batch_size
    per_device_train_batch_size project push_to_hub ref_model_mixup_alpha ref_model_sync_steps remove_unused_columns
    repetition_penalty report_to resume_from_checkpoint reward_weights router_aux_loss_coef run_name
    sapo_temperature_neg sapo_temperature_pos save_only_model save_steps save_strategy save_total_limit scale_rewards
    seed shuffle_dataset steps_per_generation sync_ref_model temperature tf32 top_entropy_quantile top_k top_p
    trackio_bucket_id trackio_space_id trackio_static_space_id trust_remote_code use_adaptive_entropy
    use_bias_correction_kl use_cpu use_vllm vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
    vllm_importance_sampling_cap vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_mode vllm_server_base_url vllm_server_host
    vllm_server_port vllm_server_timeout warmup_steps weight_decay vllm_enable_sleep_mode vllm_gpu_memory_utilization
    vllm_group_port vllm_max_model_length vllm_model_impl vllm_tensor_parallel_size
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Absent:
    """An option that this trainer does not have. Its `note` says why it is needless, or what to do if it is refused."""

    default: Any
    note: str

    def is_set(self, value: Any) -> bool:
        """Tell whether a value asks for anything."""
        is_off = not self.default and value in (None, False, "", "no", [], {})
        return not is_off and value != self.default


def _group(note: str, **defaults: Any) -> dict[str, Absent]:
    return {name: Absent(default, note) for name, default in defaults.items()}


_COLOCATION_DEFAULTS = {
    "vllm_enable_sleep_mode": False,
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_max_model_length": None,
    "vllm_model_impl": "vllm",
    "vllm_tensor_parallel_size": 1,
    "vllm_engine_kwargs": None,
}
NEEDLESS = {
    **_group(
        "The trainer has its own fast loss and layers.",
        use_liger_kernel=False,
        liger_kernel_config=None,
        torch_compile=False,
        torch_compile_backend=None,
        torch_compile_mode=None,
        pad_to_multiple_of="auto",
    ),
    **_group(
        "Rollouts have continuous batching and a paged KV cache already.",
        use_transformers_continuous_batching=False,
        transformers_continuous_batching_config=None,
        use_transformers_paged=False,
        cache_implementation=None,
        use_cache=False,
    ),
    **_group(
        "Prompts are read without a data loader.",
        dataloader_drop_last=False,
        dataloader_in_order=True,
        dataloader_multiprocessing_context=None,
        dataloader_num_workers=0,
        dataloader_persistent_workers=False,
        dataloader_pin_memory=True,
        dataloader_prefetch_factor=None,
    ),
    **_group(
        "The trainer manages memory itself, and shrinks a micro-batch that runs out.",
        auto_find_batch_size=False,
        torch_empty_cache_steps=None,
        skip_memory_metrics=True,
    ),
    **_group(
        "Evaluation keeps no logits, and runs in the precision of training.",
        batch_eval_metrics=False,
        bf16_full_eval=False,
        fp16_full_eval=False,
        eval_accumulation_steps=None,
        eval_do_concat_batches=True,
        eval_use_gather_object=False,
        include_for_metrics=None,
        prediction_loss_only=False,
    ),
    **_group(
        "The trainer sums gradients and tokens over the ranks itself, and takes the rank from the launcher.",
        average_tokens_across_devices=True,
        ddp_backend=None,
        ddp_broadcast_buffers=None,
        ddp_bucket_cap_mb=None,
        ddp_find_unused_parameters=None,
        ddp_static_graph=None,
        ds3_gather_for_generation=True,
        local_rank=-1,
    ),
    **_group(
        "Rank 0 logs, as text, and always counts tokens. A metric that is not finite is logged as null.",
        include_num_input_tokens_seen="no",
        log_multimodal=True,
        log_on_each_node=True,
        logging_nan_inf_filter=True,
    ),
    **_group(
        "TRL's GRPO trainer does not use it either.",
        do_train=False,
        do_predict=False,
        label_names=None,
        label_smoothing_factor=0.0,
        length_column_name="length",
        train_sampling_strategy="random",
    ),
    **_group("A signal always saves a checkpoint.", enable_jit_checkpoint=False),
}
REFUSED = {
    **_group("Set `fsdp=True` to shard over several GPUs, or `memory_budget` to fit one.", deepspeed=None),
    **_group("Remove it. `fsdp=True` shards each decoder layer with FSDP2.", fsdp_config=None),
    **_group("Use `fsdp` or `sequence_parallel`.", parallelism_config=None),
    **_group("Remove it. The trainer does not run on accelerate.", accelerator_config=None),
    **_group("Remove it. Noise on the embeddings would make every rollout off-policy.", neftune_noise_alpha=None),
    **_group("Call transformers' `enable_full_determinism` yourself.", full_determinism=False),
    **_group("To go through the data anew, pass the checkpoint as `model`.", ignore_data_skip=False),
    **_group("Remove it. Callbacks start afresh on resuming.", restore_callback_states_from_checkpoint=False),
    **_group("Rank 0 saves. Give an `output_dir` that every machine can read.", save_on_each_node=False),
    **_group("Set `log_completions`, and upload completions.jsonl yourself.", log_completions_hub_repo=None),
    **_group("Reward the format instead, as with `regex_format`.", vllm_structured_outputs_regex=None),
    **_group("Remove it. A step whose gradient is not finite is logged.", debug=""),
}

# TRL 1.20 has dropped these, but recipes still have them.
OLDER_NEEDLESS = {
    **_group("What an earlier run left is moved aside.", overwrite_output_dir=False),
    **_group("A colocated vLLM is on the trainer's device, and a server on its own.", vllm_device=None),
    "use_liger_loss": NEEDLESS["use_liger_kernel"],
}
_ALL_REFUSED = {
    **REFUSED,
    **_group("Use `eval_strategy`.", evaluation_strategy=None),
    **_group("Use `use_cpu`.", no_cuda=False),
    **_group("Give its values as `min_p`, `top_p`, `top_k` and `generation_kwargs`.", vllm_sampling_params=None),
}
_RETIRED = {"logging_dir": "TensorBoard logs go to `output_dir`/runs."}  # Scripts often have a flag of this name.
ABSENT = NEEDLESS | OLDER_NEEDLESS | _ALL_REFUSED


def _as_field(name: str, option: Absent) -> tuple[str, Any, Any]:
    flag_type = str | None if option.default is None else type(option.default)
    return name, flag_type, field(default=option.default, repr=False, metadata={"help": option.note})


# They are fields, because `TrlParser` drops an option in a YAML file that is no field.
AbsentOptions: Any = make_dataclass("AbsentOptions", [_as_field(*entry) for entry in ABSENT.items()], kw_only=True)


def describe_absent() -> str:
    """Return the sections of the config's docstring for the options that it only accepts."""
    sections = {"Accepted and ignored": NEEDLESS | OLDER_NEEDLESS, "Refused unless at their defaults": _ALL_REFUSED}
    return "\n\n".join(
        "\n".join([f"{title}:", *(f"    {name}: {option.note}" for name, option in options.items())])
        for title, options in sections.items()
    )


def is_meant_as_option(name: str, known: Iterable[str]) -> bool:
    """Tell a retired or misspelt option from an attribute that a script keeps on its config for itself."""
    return name in _RETIRED or bool(get_close_matches(name, list(known), cutoff=0.9))


def no_such_option(name: str, known: Iterable[str]) -> str:
    hint = f" {_RETIRED[name]}" if name in _RETIRED else close_match_hint(name, known)
    return f"There is no option `{name}`.{hint}"


def refusals(values: Mapping[str, Any]) -> list[str]:
    """Return a message for each refused option that is set. It leaves the value out, which may hold a token."""
    return [f"`{name}` is not supported. {ABSENT[name].note}" for name in names_set(_ALL_REFUSED, values)]


def names_set(options: Mapping[str, Absent], values: Mapping[str, Any]) -> list[str]:
    return [name for name, option in options.items() if name in values and option.is_set(values[name])]


def colocation_options(config: Any) -> list[str]:
    """Return the names of the options for a colocated vLLM that differ from their defaults."""
    return [name for name, default in _COLOCATION_DEFAULTS.items() if getattr(config, name) != default]
