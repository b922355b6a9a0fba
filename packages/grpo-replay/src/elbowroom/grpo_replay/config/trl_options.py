"""Options of TRL 1.20's `GRPOConfig` that we lack. Each is refused by name, unless it asks for nothing."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from ..errors import InputError
from .options import close_match_hint

_OFF_SWITCHES = """
    auto_find_batch_size batch_eval_metrics bf16_full_eval cast_lm_head_to_fp32 dataloader_persistent_workers
    ddp_find_unused_parameters ddp_static_graph do_predict enable_jit_checkpoint eval_use_gather_object
    fp16_full_eval full_determinism hub_always_push hub_private_repo ignore_data_skip load_best_model_at_end
    log_unique_prompts prediction_loss_only push_to_hub restore_callback_states_from_checkpoint
    save_on_each_node torch_compile use_adaptive_entropy use_cache use_liger_kernel
    use_transformers_continuous_batching use_transformers_paged vllm_enable_sleep_mode
"""
_UNSET = """
    accelerator_config cache_implementation dataloader_multiprocessing_context dataloader_prefetch_factor
    ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb deepspeed eval_accumulation_steps fsdp_config
    hub_model_id hub_revision hub_token label_names liger_kernel_config log_completions_hub_repo
    neftune_noise_alpha off_policy_mask_threshold optim_args optim_target_modules
    parallelism_config torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id transformers_continuous_batching_config
    vllm_importance_sampling_cap vllm_max_model_length vllm_structured_outputs_regex
"""
_ON_OR_OFF = """
    average_tokens_across_devices dataloader_drop_last dataloader_pin_memory do_eval do_train
    ds3_gather_for_generation eval_do_concat_batches log_multimodal log_on_each_node save_only_model
"""

# The values at which each option describes what this trainer does anyway.
HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_SWITCHES.split(), (False, None)),
    **dict.fromkeys(_UNSET.split(), (None,)),
    **dict.fromkeys(_ON_OR_OFF.split(), (False, True)),
    "dataloader_in_order": (True,),
    "dataloader_num_workers": (0,),
    "ddp_timeout": (1800,),
    "debug": ("",),
    "entropy_coef_delta": (0.005,),
    "entropy_coef_max": (1.0,),
    "entropy_coef_min": (0.0,),
    "entropy_target": (0.2,),
    "hub_strategy": ("every_save",),
    "include_for_metrics": ([],),
    "include_num_input_tokens_seen": ("no", False),
    "label_smoothing_factor": (0.0,),
    "length_column_name": ("length",),
    "local_rank": (-1,),
    "log_level": ("passive", "warning"),
    "log_level_replica": ("warning",),
    "logging_nan_inf_filter": (True,),
    "pad_to_multiple_of": ("auto", None),
    "project": ("huggingface",),
    "skip_memory_metrics": (True,),
    "top_entropy_quantile": (1.0,),
    "train_sampling_strategy": ("random",),
    "vespo_k_neg": (3.0,),
    "vespo_k_pos": (2.0,),
    "vespo_lambda_neg": (2.0,),
    "vespo_lambda_pos": (3.0,),
    "vllm_gpu_memory_utilization": (0.3,),
    "vllm_group_port": (51216,),
    "vllm_model_impl": ("vllm",),
    "vllm_tensor_parallel_size": (1,),
}

# Names from older scripts, which TRL 1.20 does not take either.
_RETIRED = {
    "evaluation_strategy": "Use `eval_strategy`.",
    "logging_dir": "TensorBoard logs go to `output_dir`/runs.",
    "max_prompt_length": "Prompts are never cut: filter the long ones out of the data set.",
    "no_cuda": "Use `use_cpu`.",
    "warmup_ratio": "Give the ratio as `warmup_steps`.",
}


def is_meant_as_option(name: str, known: Iterable[str]) -> bool:
    """Tell a TRL option or a misspelt one from an attribute that a script keeps on its config for itself."""
    return name in HARMLESS_VALUES or name in _RETIRED or bool(get_close_matches(name, list(known), cutoff=0.9))


def refuse_unless_harmless(name: str, value: Any, known: Iterable[str]) -> None:
    if name not in HARMLESS_VALUES:
        hint = f" {_RETIRED[name]}" if name in _RETIRED else close_match_hint(name, known)
        raise InputError(f"There is no option `{name}`.{hint}")
    if value not in HARMLESS_VALUES[name]:  # The value stays out of the message, as it may be a token.
        raise InputError(
            f"TRL's option `{name}` is not supported. Remove it, or set it to {HARMLESS_VALUES[name][0]!r}."
        )
