"""The first half of making a trainer: checking its arguments and describing its workload, before any weight loads."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image
from torch import nn

from ..background_loop import BackgroundLoop
from ..config import GRPOConfig
from ..config.settings import HardwareSettings, LoadingSettings, MemorySettings, RewardSettings, ToolSettings
from ..data.image_reader import ImageSize
from ..data.prompts import PromptCodec
from ..data.rows import EMPTY_CHAT
from ..data.scan import check_first_rows, scan_datasets
from ..environments.agent import Agent
from ..environments.pool import Factory
from ..environments.rows import with_empty_prompts
from ..environments.tool_chat import ToolChat
from ..environments.tools import Tool
from ..errors import InputError
from ..memory.budget import free_unused_memory
from ..memory.link import measure_link
from ..memory.machine import OtherMachine
from ..memory.plan import Workload
from ..memory.workload import describe_workload, run_settings
from ..model.architecture import context_length
from ..model.hardware import choose_hardware
from ..model.loading.prepare import load_tokenizer
from ..model.loading.processor import image_reader_for
from ..model.loading.refusals import check_can_train
from ..model.loading.spec import ModelSource, resolve_model
from ..rewards.models import reward_callables
from ..rewards.scorer import Scorer
from ..rollout.custom import RolloutFunc
from ..types import Row

Reward = Callable[..., Any] | nn.Module | str
_USUAL_PICTURE = 1024, 1024  # The planner allows for one of this size from a tool or an environment.


class Inputs:
    """A trainer's checked arguments. `GRPOTrainer` documents them. `to_plan` asks for a plan even with no budget,
    and `other` for one that is for another machine.

    Attributes:
        source: A loaded model, or the description of one to load.
        agent: The tools and environments, or None if there are none.
        data: What one pass over the data sets has found.
        loading: How the model is loaded, which depends on whether the data has images. `memory` has it too.
        workload: What the plan or the choice of a draft is for. It is None if the run needs neither.
    """

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: Reward | Sequence[Reward] | None,
        args: GRPOConfig,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        reward_processing_classes: Any,
        quantization_config: Any,
        peft_config: Any,
        tools: Sequence[Tool] | None = None,
        rollout_func: RolloutFunc | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        has_own_optimizer: bool = False,
        to_plan: bool = False,
        other: OtherMachine | None = None,
    ) -> None:
        loading, reward_settings = LoadingSettings.of(args), RewardSettings.of(args)
        wanted, self._other = HardwareSettings.of(args), other
        hardware = other.hardware(wanted) if other else choose_hardware(wanted, getattr(model, "device", None))
        self.hardware = hardware
        self._has_environments, self.rollout_func = environment_factory is not None, rollout_func
        if train_dataset is None and self._has_environments:
            train_dataset = _rows_for_no_data(args, environment_factory)
        self.train_dataset = train_dataset
        named = [("train_dataset", train_dataset), *named_parts(eval_dataset, "eval_dataset")]
        datasets = [(name, rows_of(dataset, self._has_environments)) for name, dataset in named if dataset is not None]
        columns = check_first_rows(datasets)

        loop, self.agent = BackgroundLoop(args.reward_timeout), None
        if tools or self._has_environments:
            self.agent = Agent(tools, environment_factory, ToolSettings.of(args), loop)
        agent = self.agent
        _check_rollout_func(rollout_func, agent, args)
        self.rewards = reward_callables(reward_funcs, reward_processing_classes, reward_settings, hardware)
        own_rewards = agent.rewards if agent and self._has_environments else None
        self.scorer = Scorer(self.rewards, reward_settings, loop, own_rewards)
        self._check_columns(columns)

        self.source = source = resolve_model(model, loading, hardware, peft_config, quantization_config)
        check_can_train(source, loading, peft_config)
        self.tokenizer = load_tokenizer(model, processing_class, loading, source)
        images = _image_obstacle(args) or image_reader_for(source, self.tokenizer, processing_class, loading)
        schemas = agent.schemas if agent else None
        self.codec = PromptCodec(
            self.tokenizer, args.chat_template_kwargs, context_length(source), schemas, images, args.max_prompt_length
        )
        if agent and agent.has_tools:
            agent.chat = ToolChat(self.tokenizer, self.codec, args.response_template)
        to_plan = to_plan or args.memory_budget is not None
        self.data = scan_datasets(datasets, self.codec, exact=to_plan or args.sequence_parallel)
        self._check_columns(self.data.columns)
        size = self._largest_images(processing_class)
        if agent and agent.chat:
            agent.chat.expects_images = size.tokens > 0
        self.loading = replace(loading, has_images=size.tokens > 0)
        memory = replace(MemorySettings.of(args), loading=self.loading, has_own_optimizer=has_own_optimizer)
        self.memory = run_settings(memory, source, hardware, peft_config)

        if args.memory_budget is not None:
            free_unused_memory()
        rate = None if other else measure_link(source, self.memory, hardware)
        has_slow_link = rate is not None and not args.use_vllm
        may_draft = has_slow_link if args.speculative_tokens is None else args.speculative_tokens > 0
        is_described = to_plan or (args.weight_budget is not None and may_draft)
        self.workload = self._workload(args, peft_config, size, rate) if is_described else None

    def _largest_images(self, processing_class: Any) -> ImageSize:
        """Return the size of the data's largest images. With none, a processor says that tools or `reset` give some."""
        reader = self.codec.image_reader
        if self.data.images or not (reader and self.agent and hasattr(processing_class, "image_processor")):
            return ImageSize(*self.data.images)
        return reader.size_of([Image.new("RGB", _USUAL_PICTURE)])

    def _workload(self, args: GRPOConfig, peft_config: Any, images: ImageSize, link_rate: float | None) -> Workload:
        """Describe the run at its largest, with what environments and tools may add to the data."""
        longest = self.data.longest_prompt
        if self._has_environments:
            added = args.expected_reset_length + (0 if self.data.images else images.tokens)
            room = (self.codec.context or math.inf) - (args.max_completion_length or 1)
            longest = int(max(min(longest + added, room), longest))
        workload = describe_workload(
            self.source, self.rewards, longest, self.memory, self.hardware, peft_config, self._other, link_rate
        )
        # The run holds this batch's rows, the last one's, those sampled ahead, and those in the replay buffer.
        batches = 2 + (args.prefetch_depth or args.max_staleness if args.async_grpo else 0)
        rows = batches * workload.prompts * self.hardware.ranks.count + args.replay_buffer_size
        if args.replay_share and not args.replay_buffer_size:
            fresh = workload.prompts * self.hardware.ranks.count - args.replayed_groups()
            rows += (
                math.ceil((args.replay_max_age + 1) / args.steps_per_generation_batch()) * fresh
                + args.replayed_groups()
            )
        has_tool_images = bool(self.agent and self.agent.has_tools and images.tokens)
        per_row = args.num_generations if self._has_environments else 1
        if has_tool_images:
            per_row += args.num_generations * (workload.completion_tokens // images.tokens)
        return replace(
            workload,
            row_bytes=self.data.row_bytes(rows),
            has_own_prompts=self._has_environments or self.rollout_func is not None,
            has_tool_images=has_tool_images,
            images=images,
            held_images=rows * per_row,
        )

    def _check_columns(self, columns: Collection[str]) -> None:
        if self.rollout_func is None:  # Its results may have any keyword that a reward needs.
            self.scorer.check_arguments(columns)


def rows_of(dataset: Any, has_environments: bool) -> Any:
    """Return a data set as the run reads it. With environments, its rows need no prompt."""
    return with_empty_prompts(dataset) if has_environments else dataset


def _rows_for_no_data(args: GRPOConfig, environment_factory: Any) -> list[Row]:
    """Return one generation batch of empty prompts, for an environment whose `reset` makes up each task."""
    if isinstance(environment_factory, Mapping):
        raise InputError("Several environments need a `train_dataset`, whose `environment` column chooses among them.")
    if args.max_steps <= 0:
        raise InputError("With no `train_dataset`, `max_steps` must be set.")
    count = (args.generation_batch_size or 0) // args.num_generations
    return [{"prompt": EMPTY_CHAT} for _ in range(count)]


def _image_obstacle(args: GRPOConfig) -> str | None:
    """Return why this run's options rule images out, if they do."""
    name = next((name for name in ("use_vllm", "sequence_parallel") if getattr(args, name)), None)
    return name and f"`{name}` is for text alone"


def _check_rollout_func(rollout_func: Any, agent: Agent | None, args: GRPOConfig) -> None:
    if rollout_func is not None and not callable(rollout_func):
        raise InputError(f"`rollout_func` must be a function, not a {type(rollout_func).__name__}.")
    if rollout_func is not None and agent is not None and agent.has_tools:
        raise InputError("`rollout_func` makes whole rollouts, so it cannot go with tools. Call them inside it.")
    if rollout_func is not None and args.fsdp and args.use_vllm:
        raise InputError("`rollout_func` can go with `fsdp` or with `use_vllm`, but not with both.")


def named_parts(dataset: Any, name: str) -> list[tuple[str, Any]]:
    """Return a data set with its name, or each member of a mapping of data sets with `<name>_<key>`."""
    if isinstance(dataset, Mapping):
        return [(f"{name}_{key}", part) for key, part in dataset.items()]
    return [(name, dataset)]
