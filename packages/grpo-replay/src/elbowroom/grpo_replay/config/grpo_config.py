"""`GRPOConfig`: all options of a run, under TRL's names. Its docstring is also the command line's help."""

import dataclasses
import inspect
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from ..errors import InputError, OptionErrors
from .launcher import default_device, join_process_group, local_rank, world
from .optimizers import OPTIMIZERS
from .options import option, options_of
from .trl_options import ABSENT, AbsentOptions, describe_absent, is_meant_as_option, no_such_option, refusals
from .validation import DEFAULT_SERVER, METRIC_SCHEDULES, TRL_CORRECTION, validate

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
REWARD_SCALINGS = ("group", "batch", "none")
AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
_CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "probability_mask")
_INTERVALS = ("no", "steps", "epoch")
_LOG_LEVELS = ("passive", "detail", "debug", "info", "warning", "error", "critical")
_HUB_STRATEGIES = ("end", "every_save", "checkpoint", "all_checkpoints")
_SCHEDULES = (
    *("linear", "constant", "constant_with_warmup", "polynomial", "inverse_sqrt", "warmup_stable_decay"),
    *("cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr"),
    *METRIC_SCHEDULES,
)
_TOKEN_KEYS = ("token", "use_auth_token")
_ALIASES = {
    f"{one}_{suffix}": f"{other}_{suffix}"
    for one, other in (("gradient", "activation"), ("activation", "gradient"))
    for suffix in ("checkpointing", "checkpointing_kwargs")
}

if TYPE_CHECKING:
    _MappingOrNone = dict[str, Any] | None
    _Size = str | float | None
    _TextOrFalse = str | bool | None
else:  # A mapping may be JSON text. transformers' argument parser takes a flag's type from the second member.
    _MappingOrNone = dict[str, Any] | str | None
    _Size = str | None  # A number of bytes becomes text.
    _TextOrFalse = str | None


class _HidesTokens(dict[str, Any]):
    """A dict whose `repr` hides Hub tokens. It also works in a subclass of the config that has a new `repr`."""

    def __repr__(self) -> str:
        return repr({key: "<hidden>" if key in _TOKEN_KEYS else value for key, value in self.items()})


class _RefusesUnknownOptions(type):
    """Reports unknown keywords together with every other fault, in dataclasses that extend the config too."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        known = cls.__dataclass_fields__  # type: ignore[attr-defined]
        faults = [no_such_option(name, known) for name in options if name not in known]
        try:
            config = super().__call__(*args, **{name: value for name, value in options.items() if name in known})
        except InputError as error:
            raise OptionErrors(*faults, *error.args) from None
        if faults:
            raise OptionErrors(*faults)
        return config


@dataclass
class GRPOConfig(AbsentOptions, metaclass=_RefusesUnknownOptions):  # type: ignore[misc]
    """The options of `GRPOTrainer`. Those that TRL 1.20 also has mean the same here.

    It also takes TRL's options that only tune TRL's own speed or memory. The trainer names them once, and ignores them.

    Args:
        output_dir: The folder for metrics, the reward plot, checkpoints and the saved model.
        model_init_kwargs: Keywords for `from_pretrained`, such as `dtype` or `revision`.
        trust_remote_code: Let a model's repository run its own code.
        disable_dropout: Train with all dropout off.
        freeze_vision_tower: Keep the vision tower and its projector as they are, even where the data has images.
        use_cpu: Train on the CPU even where there is a GPU.
        bf16: Use bf16 mixed precision. If unset, it is on for GPUs that support it.
        fp16: Use fp16 mixed precision, with loss scaling.
        tf32: Allow TF32 matrix products on a GPU. If unset, PyTorch's setting stays.
        activation_checkpointing: Recompute activations in the backward pass. If unset, it is turned on when
            `memory_budget` needs it or a step runs out of memory.
        activation_checkpointing_kwargs: Keywords for `torch.utils.checkpoint.checkpoint`.
        gradient_checkpointing: The older name of `activation_checkpointing`.
        gradient_checkpointing_kwargs: The older name of `activation_checkpointing_kwargs`.
        cast_lm_head_to_fp32: Compute the logits in float32, in rollouts and in training.
        share_prompts: Compute a prompt once for all of its completions. The result is the same either way.
        seed: The seed for new adapters, the data order, sampling and replay.
        num_train_epochs: How many times to go through the data, unless `max_steps` is set.
        max_steps: The number of optimiser steps to take. It overrides `num_train_epochs` if it is positive.
        per_device_train_batch_size: The completions in one batch on each device.
        gradient_accumulation_steps: The batches in one optimiser step.
        num_generations: The completions sampled for each prompt, which form a group.
        generation_batch_size: The completions sampled at once, over all ranks. Set this or `steps_per_generation`.
        steps_per_generation: The batches sampled at once. If unset, it is `gradient_accumulation_steps`.
        num_iterations: How many times each completion is trained on.
        shuffle_dataset: Take the prompts in a new random order in each epoch.
        data_seed: The seed for the data order. If unset, it is `seed`.
        remove_unused_columns: Give reward functions no column of the data but the prompt.
        chat_template_kwargs: Keywords for the tokenizer's `apply_chat_template`.
        max_prompt_length: Keep only the last tokens of a prompt that has more than this. If unset, none is cut.
        max_completion_length: The most tokens in a completion, with all its turns and tool results. With None, it may
            fill the model's context.
        temperature: The sampling temperature. Training uses the same one for its log-probabilities.
        top_p: Sample from the likeliest tokens that together have this probability.
        top_k: Sample from this many of the likeliest tokens. 0 means all.
        min_p: Never sample a token whose probability is below this share of the likeliest token's.
        repetition_penalty: Values above 1 make the tokens seen so far less likely.
        generation_kwargs: More sampling options: do_sample, eos_token_id, min_new_tokens, pad_token_id,
            stop_strings (or vLLM's name, stop) and suppress_tokens. It also takes temperature, top_p, top_k, min_p,
            repetition_penalty and max_new_tokens, which override the options above.
        max_tool_calling_iterations: The most turns in a rollout whose tool calls are answered. If unset, only
            `max_completion_length` limits them.
        tool_timeout: The seconds after which a tool call is answered with an error. None is no limit.
        max_tool_result_length: Cut a tool's result to this many characters.
        concurrent_tools: Give each rollout a thread for its tools and its environment. If false, plain functions run
            one at a time on the thread that samples, where `tool_timeout` cannot stop them.
        response_template: How transformers' `parse_response` finds the tool calls in a turn. If unset, it is the
            tokenizer's own, or else ours for its chat template.
        expected_reset_length: The tokens that `memory_budget` allows for what an environment's `reset` adds to a
            prompt.
        reward_weights: A weight for each reward function. If unset, all are 1.
        multi_objective_aggregation: Whether several rewards are summed and then normalized, or the reverse.
        scale_rewards: Divide advantages by the standard deviation of their group or of the batch, or by nothing.
        loss_type: The policy loss. See `policy_loss` for each one's paper.
        importance_sampling_level: Take the probability ratio for each token, or for a whole completion as in GSPO.
        epsilon: Clip probability ratios below 1 - epsilon.
        epsilon_high: Clip probability ratios above 1 + epsilon_high. If unset, it is `epsilon`. The cispo loss clips at
            epsilon_high itself, or at 5 if it is unset.
        delta: An upper limit on probability ratios that also holds for negative advantages.
        sapo_temperature_pos: The temperature of the sapo loss's gate for positive advantages.
        sapo_temperature_neg: The temperature of the sapo loss's gate for other advantages.
        vespo_k_pos: The exponent of the vespo loss's weight, for advantages of 0 or more.
        vespo_lambda_pos: The decay of that weight, for those advantages.
        vespo_k_neg: The exponent of the vespo loss's weight, for negative advantages.
        vespo_lambda_neg: The decay of that weight, for negative advantages.
        top_entropy_quantile: Train only on this share of a step's tokens, those of the highest entropy. Below 1, a
            step takes one more forward pass.
        off_policy_mask_threshold: Leave out a completion with a negative advantage if its mean log-probability has
            fallen by more than this since it was sampled.
        mask_truncated_completions: Leave completions that reach the length limit out of the loss.
        beta: The weight of the KL penalty. With 0, there is no reference model.
        use_bias_correction_kl: Weight each token's KL estimate by its probability ratio.
        sync_ref_model: Move the reference model towards the policy at intervals.
        ref_model_sync_steps: The steps between those moves.
        ref_model_mixup_alpha: The policy's share of the new reference weights in such a move.
        entropy_coef: The weight of the entropy bonus.
        use_adaptive_entropy: Give the bonus only after a step whose entropy was at most `entropy_target`, and move its
            weight after each step, from `entropy_coef` on.
        entropy_target: The mean entropy, in nats, at or below which that weight rises. Above it, the weight falls.
        entropy_coef_delta: How far that weight moves in a step.
        entropy_coef_min: The lower bound of that weight.
        entropy_coef_max: The upper bound of that weight.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss. If unset, it is the model's.
        replay_share: The share of each batch that is drawn from recent groups, so that less is generated for a step.
        replay_buffer_size: How many groups to keep, to replace groups whose rewards are all equal. 0 replaces none.
        replay_max_age: The steps after which a group leaves the replay buffer.
        skip_prompts_after: Skip a prompt once this many of its groups in a row have had no signal. 0 skips none.
        skip_prompts_for: How many times such a prompt is skipped before it is tried again.
        max_rerolls: How many times an unsolved prompt is queued again. 0 turns re-rolls off.
        reroll_delay: The steps that an unsolved prompt waits in that queue.
        solved_reward: A prompt counts as solved once a completion's reward reaches this.
        memory_budget: Fit the run in this much memory, such as "24GiB": a GPU's memory, or on a CPU the process's RSS.
            A planner then chooses the memory options that are unset.
        fp8: Quantize the frozen weights to FP8. It changes the results, so the planner never chooses it.
        micro_batch_size: The most completions in one forward and backward pass, if that is less than a batch.
        rollout_batch_size: The most completions decoded at once. If unset, all are.
        offload_activations: Move saved activations from a GPU to host memory, or from a CPU to disk.
        offload_optimizer: Keep the optimiser's state in host memory for a GPU, or on disk for a CPU. With no adapter,
            the KL reference is streamed from there too.
        weight_budget: Keep this many bytes of the base model on the device, and stream the rest. With no adapter, the
            gradients and the optimiser's state leave the device too.
        speculative_tokens: Draft this many tokens for each row, and check them in one sweep of the true weights. The
            tokens do not change. 0 turns it off. If unset, it is on where streamed weights make it pay.
        offload_dir: A folder on disk for what is offloaded. If unset, a temporary one is used.
        async_grpo: Sample and score later batches on a thread while the policy trains.
        max_staleness: Drop groups that were sampled more than this many steps before their use.
        prefetch_depth: The generation batches to start ahead. If unset, it is as many as `max_staleness` allows.
        reward_num_workers: The processes that run plain reward functions. With 0, they run in the trainer's process.
        reward_timeout: The seconds after which a reward in a worker, or an async reward, is stopped and gives None.
        vllm_importance_sampling_correction: Give importance weights to groups from vLLM or from an older policy.
        vllm_importance_sampling_mode: Whether those weights are for a token or a completion, and whether one that is
            out of bounds is truncated or masked. "probability_mask" masks tokens by `max_probability_change`, and
            truncates the rest. If unset, it is that with `async_grpo`, or with `replay_share` and a
            `max_completion_length` over 128. Otherwise it is "sequence_mask", as in TRL.
        max_probability_change: With "probability_mask", leave out a token whose probability has moved by more than
            this since it was sampled, in the direction that its advantage would move it further.
        vllm_importance_sampling_clip_max: The upper bound of the importance weights.
        vllm_importance_sampling_clip_min: The lower bound of the importance weights.
        vllm_importance_sampling_cap: The older name of `vllm_importance_sampling_clip_max`, which it overrides.
        use_vllm: Sample with vLLM, on a stock server or in this process.
        vllm_mode: Where vLLM runs. If unset, it is "server", unless no server is named and one of the next six
            options differs from its default.
        vllm_gpu_memory_utilization: The share of the device's memory that a colocated vLLM takes.
        vllm_enable_sleep_mode: Make a colocated vLLM give up that memory between rollouts.
        vllm_max_model_length: The most tokens in a colocated vLLM's sequence. If unset, it is the model's context.
        vllm_model_impl: Whether a colocated vLLM runs its own code for the model, or transformers'.
        vllm_tensor_parallel_size: The devices that share a colocated vLLM. Only a server can have more than one.
        vllm_engine_kwargs: More keywords for a colocated vLLM's `LLM`, such as `enforce_eager`.
        vllm_server_base_url: The vLLM server's URL. If unset, it is made from the host and the port.
        vllm_server_host: The vLLM server's host. If unset, it is 127.0.0.1.
        vllm_server_port: The vLLM server's port. If unset, it is 8000.
        vllm_group_port: The port on which a server's workers reach the trainer, to get whole weights over NCCL.
        vllm_api_key: The vLLM server's API key, which is never stored. If unset, VLLM_API_KEY is read.
        vllm_server_timeout: The seconds to wait for the vLLM server to start or restart.
        vllm_request_timeout: The seconds to wait for one reply from the vLLM server.
        vllm_max_retries: How many times a failed request is sent again.
        vllm_max_concurrency: The most requests under way at once. Each is for a group, or for a later turn.
        vllm_lora_dir: The folder where adapters or weights are written for vLLM. If unset, it is in `output_dir`.
        vllm_server_lora_dir: That folder's path on the vLLM server, if it differs.
        vllm_logprob_tolerance: The mean difference between vLLM's log-probabilities and the trainer's that is allowed.
        fsdp: With "full_shard" or true, shard weights, gradients and optimiser state with FSDP2.
        sequence_parallel: Split each sequence among several ranks.
        sequence_parallel_size: The ranks that split one sequence. If unset, all do.
        ddp_timeout: The seconds that a rank waits for the others.
        learning_rate: The peak learning rate.
        lr_scheduler_type: The learning-rate schedule.
        lr_scheduler_kwargs: Keywords for transformers' `get_scheduler`.
        warmup_steps: The warm-up steps. A value below 1 is a share of the run.
        warmup_ratio: The older way to give that share. `warmup_steps` overrides it.
        optim: The optimiser, by transformers' name for it.
        optim_args: More options for that optimiser, as in "momentum=0.9,nesterov=true".
        optim_target_modules: The layers whose gradients GaLore or APOLLO project.
        weight_decay: The weight decay, for all weights but biases and norms.
        adam_beta1: Adam's decay rate for the first moment.
        adam_beta2: Adam's decay rate for the second moment.
        adam_epsilon: Adam's epsilon.
        max_grad_norm: Clip the gradient to this norm. 0 turns clipping off.
        do_eval: For a script to read. It is true if `eval_strategy` is set.
        eval_strategy: When to evaluate.
        eval_steps: The steps between evaluations. If unset, it is `logging_steps`.
        eval_delay: The steps or epochs before the first evaluation.
        eval_on_start: Evaluate before the first step.
        per_device_eval_batch_size: The completions evaluated at once on each device.
        num_generations_eval: The completions for each evaluation prompt. If unset, it is `num_generations`.
        metric_for_best_model: The evaluation metric whose best value is kept in `state.best_metric`.
        greater_is_better: Whether a larger value of that metric is better. If unset, it is true except for a loss.
        load_best_model_at_end: Save a checkpoint at each new best value of that metric, and end with its weights.
        logging_strategy: When to log to `state.log_history` and the trackers.
        logging_steps: The steps between logs. A value below 1 is a share of the run.
        logging_first_step: Log the first step too.
        log_completions: Print and store the completions at each log. If unset, the best and the worst completion of one
            prompt are printed.
        num_completions_to_print: The most completions to print at a log.
        log_unique_prompts: Show one completion of each prompt in the terminal and in the trackers' tables.
        log_level: The level of elbowroom's and transformers' logs on the main process. "passive" leaves them alone.
        log_level_replica: The same on the other processes.
        disable_tqdm: Hide the progress bar.
        report_to: The trackers to log to, by transformers' names, such as tensorboard, wandb, trackio or mlflow.
            "all" is those that are installed.
        run_name: The run's name in the trackers.
        project: The project's name in Trackio.
        trackio_space_id: The Space that Trackio logs to. If unset, it logs to this machine.
        trackio_bucket_id: The bucket that holds that Space's logs.
        trackio_static_space_id: The static Space that Trackio publishes a run to. False publishes none.
        save_strategy: When to write checkpoints. "best" is at each new best value of `metric_for_best_model`.
        save_only_model: Leave the optimiser out of checkpoints, so that they cannot be resumed. One that is written
            because of an error or a signal is still complete.
        save_steps: The steps between checkpoints. A value below 1 is a share of the run.
        save_total_limit: Keep only this many of the run's checkpoints.
        resume_from_checkpoint: The checkpoint folder to resume from, or true for the last one in `output_dir`.
        push_to_hub: Upload the model to the Hugging Face Hub whenever it is saved.
        hub_model_id: The repository to upload to. If unset, it has the name of `output_dir`.
        hub_strategy: What is uploaded during training: nothing, each checkpoint's model, that and the whole checkpoint
            as last-checkpoint, or that and every checkpoint.
        hub_token: The Hub's access token, which is never stored. If unset, the one that you logged in with.
        hub_private_repo: Make a new repository private.
        hub_always_push: Upload a checkpoint even if the last upload is still under way.
        hub_revision: The branch to upload to.

    Raises:
        InputError: Options are unknown, are among TRL's that are refused, or have values that cannot be used. One
            error names them all.
    """

    output_dir: str | None = "trainer_output"
    _: KW_ONLY

    # Model and hardware
    model_init_kwargs: _MappingOrNone = None
    trust_remote_code: bool = False
    disable_dropout: bool = False
    freeze_vision_tower: bool = False
    use_cpu: bool = False
    bf16: bool | None = None
    fp16: bool = False
    tf32: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_kwargs: _MappingOrNone = None
    gradient_checkpointing: bool | None = None
    gradient_checkpointing_kwargs: _MappingOrNone = None
    cast_lm_head_to_fp32: bool = False
    share_prompts: bool = True
    seed: int = option(42, at_least=0)

    # Data and batches
    num_train_epochs: float = option(3.0, above=0)
    max_steps: int = -1
    per_device_train_batch_size: int = option(8, at_least=1)
    gradient_accumulation_steps: int = option(1, at_least=1)
    num_generations: int = option(8, at_least=2)
    generation_batch_size: int | None = option(None, at_least=1)
    steps_per_generation: int | None = option(None, at_least=1)
    num_iterations: int = option(1, at_least=1)
    shuffle_dataset: bool = True
    data_seed: int | None = option(None, at_least=0)
    remove_unused_columns: bool = False
    chat_template_kwargs: _MappingOrNone = None
    max_prompt_length: int | None = option(None, at_least=1)

    # Sampling
    max_completion_length: int | None = option(512, at_least=1)
    temperature: float = option(1.0, above=0)
    top_p: float = option(1.0, above=0, at_most=1)
    top_k: int | None = option(0, at_least=0)
    min_p: float | None = option(None, at_least=0, at_most=1)
    repetition_penalty: float = option(1.0, above=0)
    generation_kwargs: _MappingOrNone = None

    # Tools and environments
    max_tool_calling_iterations: int | None = option(None, at_least=0)
    tool_timeout: float | None = option(300.0, above=0, at_most=1e9)
    max_tool_result_length: int = option(65536, at_least=1)
    concurrent_tools: bool = True
    response_template: _MappingOrNone = None
    expected_reset_length: int = option(512, at_least=0)

    # Rewards and loss
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = option(AGGREGATIONS[0], choices=AGGREGATIONS)
    scale_rewards: str = option("group", choices=REWARD_SCALINGS)
    loss_type: str = option("dapo", choices=LOSS_TYPES)
    importance_sampling_level: str = option("token", choices=("token", "sequence"))
    epsilon: float = option(0.2, at_least=0)
    epsilon_high: float | None = option(None, at_least=0)
    delta: float | None = option(None, above=0)
    sapo_temperature_pos: float = option(1.0, above=0)
    sapo_temperature_neg: float = option(1.05, above=0)
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    top_entropy_quantile: float = option(1.0, at_least=0, at_most=1)
    off_policy_mask_threshold: float | None = None
    mask_truncated_completions: bool = False
    beta: float = option(0.0, at_least=0)
    use_bias_correction_kl: bool = True
    sync_ref_model: bool = False
    ref_model_sync_steps: int = option(512, at_least=1)
    ref_model_mixup_alpha: float = option(0.6, at_least=0, at_most=1)
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_target: float = 0.2
    entropy_coef_delta: float = option(0.005, at_least=0)
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    router_aux_loss_coef: float | None = option(None, at_least=0)

    # Replay
    replay_share: float = option(0.0, at_least=0, at_most=1)
    replay_buffer_size: int = option(0, at_least=0)
    replay_max_age: int = option(8, at_least=1)
    skip_prompts_after: int = option(0, at_least=0)
    skip_prompts_for: int = option(2, at_least=1)
    max_rerolls: int = option(0, at_least=0)
    reroll_delay: int = option(8, at_least=1)
    solved_reward: float = 1.0

    # Memory
    memory_budget: _Size = None
    fp8: bool = False
    micro_batch_size: int | None = option(None, at_least=1)
    rollout_batch_size: int | None = option(None, at_least=1)
    offload_activations: bool | None = None
    weight_budget: _Size = None
    offload_optimizer: bool | None = None
    offload_dir: str | None = None
    speculative_tokens: int | None = option(None, at_least=0, at_most=256)

    # Async
    async_grpo: bool = False
    max_staleness: int = option(2, at_least=0)
    prefetch_depth: int | None = option(None, at_least=0)
    reward_num_workers: int = option(0, at_least=0)
    reward_timeout: float | None = option(None, above=0)
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str | None = option(None, choices=_CORRECTIONS)
    max_probability_change: float = option(0.2, above=0, at_most=1)
    vllm_importance_sampling_clip_max: float | None = option(3.0, above=0)
    vllm_importance_sampling_clip_min: float | None = option(None, at_least=0)
    vllm_importance_sampling_cap: float | None = option(None, above=0)

    # vLLM
    use_vllm: bool = False
    vllm_mode: str | None = option(None, choices=("server", "colocate"))
    vllm_gpu_memory_utilization: float = option(0.3, above=0, at_most=1)
    vllm_enable_sleep_mode: bool = False
    vllm_max_model_length: int | None = option(None, at_least=1)
    vllm_model_impl: str = option("vllm", choices=("vllm", "transformers", "auto"))
    vllm_tensor_parallel_size: int = option(1, at_least=1)
    vllm_engine_kwargs: _MappingOrNone = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str | None = None
    vllm_server_port: int | None = option(None, at_least=1, at_most=65535)
    vllm_group_port: int = option(51216, at_least=1, at_most=65535)
    vllm_api_key: str | None = dataclasses.field(default=None, repr=False)
    vllm_server_timeout: float = option(240.0, at_least=0)
    vllm_request_timeout: float = option(600.0, above=0, at_most=1e9)
    vllm_max_retries: int = option(4, at_least=0)
    vllm_max_concurrency: int = option(64, at_least=1)
    vllm_lora_dir: str | None = None
    vllm_server_lora_dir: str | None = None
    vllm_logprob_tolerance: float = option(0.15, above=0)

    # Several processes
    fsdp: str | None = None
    sequence_parallel: bool = False
    sequence_parallel_size: int | None = option(None, at_least=1)
    ddp_timeout: int = option(1800, at_least=1, at_most=10**9)

    # Optimiser
    learning_rate: float = option(1e-6, at_least=0)
    lr_scheduler_type: str = option("linear", choices=_SCHEDULES)
    lr_scheduler_kwargs: _MappingOrNone = None
    warmup_steps: float = option(0, at_least=0)
    warmup_ratio: float | None = option(None, at_least=0, at_most=1)
    optim: str = option("adamw_torch_fused", choices=OPTIMIZERS)
    optim_args: str | None = None
    optim_target_modules: str | None | list[str] = None  # noqa: RUF036
    weight_decay: float = option(0.0, at_least=0)
    adam_beta1: float = option(0.9, at_least=0, at_most=1)
    adam_beta2: float = option(0.999, at_least=0, at_most=1)
    adam_epsilon: float = option(1e-8, at_least=0)
    max_grad_norm: float | None = option(1.0, at_least=0)

    # Evaluation
    do_eval: bool = False
    eval_strategy: str = option("no", choices=_INTERVALS)
    eval_steps: float | None = option(None, above=0)
    eval_delay: float = option(0, at_least=0)
    eval_on_start: bool = False
    per_device_eval_batch_size: int = option(8, at_least=1)
    num_generations_eval: int | None = option(None, at_least=1)
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    load_best_model_at_end: bool = False

    # Reports and saving
    logging_strategy: str = option("steps", choices=_INTERVALS)
    logging_steps: float = option(10, above=0)
    logging_first_step: bool = False
    log_completions: bool | None = None
    num_completions_to_print: int | None = option(None, at_least=0)
    log_unique_prompts: bool = False
    log_level: str = option("passive", choices=_LOG_LEVELS)
    log_level_replica: str = option("warning", choices=_LOG_LEVELS)
    disable_tqdm: bool | None = None
    # In this order, transformers' argument parser can read the type.
    report_to: str | None | list[str] = "none"  # noqa: RUF036
    run_name: str | None = None
    project: str = "huggingface"
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: _TextOrFalse = None
    save_strategy: str = option("steps", choices=(*_INTERVALS, "best"))
    save_only_model: bool = False
    save_steps: float = option(500, at_least=0)
    save_total_limit: int | None = option(None, at_least=0)
    resume_from_checkpoint: str | None = None

    # The Hugging Face Hub
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_strategy: str = option("every_save", choices=_HUB_STRATEGIES)
    hub_token: str | None = dataclasses.field(default=None, repr=False)
    hub_private_repo: bool | None = None
    hub_always_push: bool = False
    hub_revision: str | None = None

    def __post_init__(self) -> None:
        """Validate the options. The trainer calls this again, for options that were assigned since."""
        validate(self, OPTIONS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ and is_meant_as_option(name, OPTIONS):
            raise InputError(no_such_option(name, OPTIONS))
        if name in vars(self) and (refused := refusals({name: value})):  # `__init__` leaves them to `validate`.
            raise OptionErrors(*refused)
        if name in _ALIASES and name in vars(self):  # It is not being set by `__init__`.
            super().__setattr__(_ALIASES[name], value)
        if name == "model_init_kwargs" and isinstance(value, dict) and value.keys() & _TOKEN_KEYS:
            value = _HidesTokens(value)
        if name in ("output_dir", "offload_dir", "vllm_lora_dir") and isinstance(value, str | os.PathLike):
            value = os.path.expanduser(value)  # noqa: PTH111
        super().__setattr__(name, value)

    def get_process_log_level(self) -> int:
        """Return this process's `log_level` or `log_level_replica` as a number. "passive" is `logging.WARNING`."""
        name = self.log_level_replica if local_rank() else self.log_level
        return logging.getLevelNamesMapping()[{"passive": "warning", "detail": "debug"}.get(name, name).upper()]

    def keeps_best_checkpoint(self) -> bool:
        """Return whether each new best value of `metric_for_best_model` is saved as a checkpoint."""
        return self.load_best_model_at_end or self.save_strategy == "best"

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "") -> Iterator[None]:
        """Run a block on the main process first, and then on the others. It starts the process group if needed.

        Args:
            local: Whether each machine has a main process, or only the first one does.
            desc: Accepted for compatibility with transformers, and not used.
        """
        if world()[1] == 1:
            yield
            return
        from torch.distributed import barrier

        group, is_main = join_process_group(self.device, self.ddp_timeout), (local_rank() if local else world()[0]) == 0
        if not is_main:
            barrier(group)
        try:
            yield
        finally:
            if is_main:
                barrier(group)

    def ranks_per_sequence(self) -> int:
        """Return the number of ranks that split one sequence, which is 1 without `sequence_parallel`."""
        return (self.sequence_parallel_size or world()[1]) if self.sequence_parallel else 1

    def global_batch_size(self) -> int:
        """Return the number of completions in one batch, over all ranks."""
        return self.per_device_train_batch_size * max(world()[1] // self.ranks_per_sequence(), 1)

    def steps_per_generation_batch(self) -> Fraction:
        """Return the number of optimiser steps that train on one generation batch. It may be below 1."""
        return Fraction((self.steps_per_generation or 1) * self.num_iterations, self.gradient_accumulation_steps)

    def is_colocated(self) -> bool:
        """Return whether vLLM runs in the trainer's process."""
        return self.use_vllm and self.vllm_mode == "colocate"

    def replayed_groups(self) -> int:
        """Return how many groups of a generation batch `replay_share` stands for."""
        return round(self.replay_share * (self.generation_batch_size or 0) / self.num_generations)

    @property
    def device(self) -> Any:
        """The `torch.device` that this rank trains on."""
        return default_device(self.use_cpu)

    @property
    def n_gpu(self) -> int:
        """The number of GPUs that this process uses: 0 or 1."""
        return int(self.device.type == "cuda")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Give callbacks that were written for transformers the other attributes of its `TrainingArguments`."""
            rank, count = world()
            readable: dict[str, Any] = {"world_size": count, "process_index": rank, "local_process_index": local_rank()}
            readable |= {"should_log": rank == 0, "should_save": rank == 0}
            if name in ("train_batch_size", "eval_batch_size"):
                return getattr(self, f"per_device_{name}")
            if name not in readable:
                raise AttributeError(f"GRPOConfig has no option `{name}`.")
            return readable[name]

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON values, without any Hub token or API key."""
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ABSENT}
        options["vllm_api_key"] = options["hub_token"] = None
        if self.model_init_kwargs:
            options["model_init_kwargs"] = {k: v for k, v in self.model_init_kwargs.items() if k not in _TOKEN_KEYS}
        plain: dict[str, Any] = json.loads(json.dumps(options, default=str))
        return plain

    def to_json_string(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def to_sanitized_dict(self) -> dict[str, Any]:
        """Return `to_dict()` with only numbers, booleans and text as values, as some trackers need."""
        return {name: v if isinstance(v, int | float | str) else str(v) for name, v in self.to_dict().items()}


OPTIONS = options_of(GRPOConfig)
GRPOConfig.__doc__ = f"{inspect.getdoc(GRPOConfig)}\n\n{describe_absent()}"


def changed_options(config: GRPOConfig) -> dict[str, Any]:
    """Return the part of `config.to_dict()` that differs from the defaults."""
    defaults = {name: declared.default for name, declared in OPTIONS.items()}
    defaults["report_to"] = []
    defaults |= {"vllm_importance_sampling_mode": TRL_CORRECTION, "vllm_mode": "server", **DEFAULT_SERVER}
    return {name: value for name, value in config.to_dict().items() if value != defaults.get(name)}
