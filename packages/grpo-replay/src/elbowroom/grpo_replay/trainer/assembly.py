"""The second half of making a trainer: loading the models and building the parts. Each gets its own settings."""

from typing import Any

from transformers import set_seed

from ..config import GRPOConfig, settings
from ..distributed.replicas import broadcast_weights
from ..errors import InputError
from ..inference.engine import LocalEngine
from ..inference.sampler import Sampling
from ..inference.vllm.backend import Backend
from ..inference.vllm.colocated import ColocatedBackend
from ..inference.vllm.engine import VllmEngine
from ..inference.vllm.server import ServerBackend
from ..memory.runtime import MemoryRuntime
from ..model.architecture import adapter_names, unwrapped
from ..model.loading.prepare import prepare_model
from ..model.policy import Policy
from ..model.reference import Reference
from ..model.rescoring import Rescorer
from ..model.saving import stop_at
from ..model.vision.encoder import ImageEncoder
from ..model.weights import trainable
from ..rewards.models import reward_models_among
from ..rollout.collector import Collector
from ..rollout.custom import CustomRollouts
from ..rollout.rollout_policy import RolloutPolicy
from ..rollout.rollouts import RolloutRunner
from ..types import RolloutEngine
from .inputs import Inputs
from .learner import Learner
from .optimizer import OptimizerRunner


def load_policy(inputs: Inputs, args: GRPOConfig, memory: MemoryRuntime, peft_config: Any) -> Policy:
    """Load the reward models and the model to train. All ranks start with rank 0's trainable weights."""
    for reward_model in reward_models_among(inputs.rewards):
        reward_model.load(memory.oom_retry("A reward model"))
    set_seed(args.seed)
    model = prepare_model(inputs.source, inputs.loading, inputs.hardware, peft_config, memory.weights)
    if (ranks := inputs.hardware.ranks).count > 1:
        broadcast_weights(list(trainable(model).values()))
        set_seed(args.seed + ranks.index)  # Dropout must differ among ranks.
    reader = inputs.codec.image_reader
    vision = ImageEncoder(model, inputs.hardware, reader) if reader else None
    if vision and vision.trains and inputs.loading.has_images and ranks.is_sharded:
        raise InputError("`fsdp` cannot train a vision tower. Set `freeze_vision_tower`.")
    memory.meter.follow(model)
    head_copy = memory.weights.head_copy(model)
    return Policy(model, settings.PolicySettings.of(args), inputs.hardware, vision=vision, head_copy=head_copy)


def build_learner(policy: Policy, args: GRPOConfig, memory: MemoryRuntime, optimizers: tuple[Any, Any]) -> Learner:
    """Make the KL reference, shard the policy under FSDP, and make the optimiser, in that order."""
    oom_retry = memory.oom_retry("A pass without gradients", memory.strategy.micro_batch_size, is_collective=True)
    rescorer = Rescorer(args.per_device_train_batch_size, memory.token_limit(policy), oom_retry)
    reference = None
    if args.beta:
        reference = Reference(policy, settings.ReferenceSettings.of(args), rescorer, memory.clone_for_reference)
    if policy.hardware.ranks.is_sharded:
        policy.shard()
    offload = memory.offloaded if memory.strategy.offload_optimizer else None
    optimizer = OptimizerRunner(policy, settings.OptimizerSettings.of(args), *optimizers, offload)
    return Learner(policy, reference, optimizer, rescorer, memory, settings.LossSettings.of(args))


def choose_sampling(policy: Policy, inputs: Inputs, args: GRPOConfig) -> Sampling:
    """Work out how tokens are drawn, and make the model's own `generate` stop at the same tokens."""
    generation_config = getattr(unwrapped(policy.model), "generation_config", None)
    chat = inputs.agent.chat if inputs.agent else None
    stop_ids = inputs.codec.stop_ids(policy.model, inputs.data.has_chat) | (chat.stop_ids if chat else set())
    image_token = policy.model.config.image_token_id if inputs.loading.has_images else None
    sampling = Sampling.from_settings(
        settings.SamplingSettings.of(args), stop_ids, policy.head.out_features, generation_config, image_token
    )
    if chat is not None:
        chat.stop_ids = set(sampling.stop_ids)
    if generation_config is not None:
        stop_at(generation_config, stop_ids, is_adapted=bool(adapter_names(policy.model)))
    return sampling


def build_collector(
    policy: Policy, sampling: Sampling, inputs: Inputs, args: GRPOConfig, memory: MemoryRuntime, trainer: Any
) -> Collector:
    """Make the rollout engine and its collector. Async rollouts sample from a clone of the policy."""
    if policy.hardware.ranks.sequence_parallel_size > 1:
        policy.check_can_split(inputs.data.longest_prompt + (args.max_completion_length or inputs.codec.context or 0))
    model, policy = policy.model, RolloutPolicy(policy) if args.async_grpo else policy
    engine: RolloutEngine
    strategy = memory.strategy
    limits = strategy.micro_batch_size, memory.token_limit(policy)
    if args.use_vllm:
        vllm, samples_apart = settings.VllmSettings.of(args), args.async_grpo or inputs.rollout_func is not None
        backend: Backend
        if args.is_colocated():
            backend = ColocatedBackend(policy, settings.ColocationSettings.of(args))
        else:
            backend = ServerBackend(policy, vllm, samples_apart)
        engine = VllmEngine(policy, backend, sampling, vllm, limits)
    else:
        oom_retry = memory.oom_retry("A rollout", strategy.rollout_batch_size)
        tuning = strategy.kv_cache_bytes, strategy.cpu_kernels, memory.speculation, memory.meter.decoding
        engine = LocalEngine(policy, sampling, oom_retry, inputs.tokenizer.decode, *tuning)
        if engine.draft_model is None:
            memory.weights.take_back_draft_bytes(model)
    custom = None
    if inputs.rollout_func is not None:
        custom = CustomRollouts(inputs.rollout_func, trainer, policy, engine, sampling.stop_ids, limits, args.use_vllm)
    runner = RolloutRunner(policy, engine, inputs.codec, inputs.agent, custom)
    return Collector(runner, inputs.scorer, settings.AdvantageSettings.of(args), memory.meter.rollout)
