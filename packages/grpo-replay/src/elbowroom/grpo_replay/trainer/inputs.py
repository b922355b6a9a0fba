"""The first half of making a trainer: checking its arguments and planning its memory, before any weight loads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..config import GRPOConfig
from ..config.settings import HardwareSettings, LoadingSettings, MemorySettings, RewardSettings
from ..data.prompts import PromptCodec
from ..data.scan import check_first_rows, scan_datasets
from ..memory.budget import free_unused_memory
from ..memory.planner import make_plan
from ..memory.workload import describe_workload
from ..model.architecture import context_length
from ..model.hardware import choose_hardware
from ..model.loading.prepare import load_tokenizer
from ..model.loading.refusals import check_can_train
from ..model.loading.spec import ModelSource, resolve_model
from ..rewards.models import reward_callables
from ..rewards.scorer import Scorer

Reward = Callable[..., Any] | nn.Module | str


class Inputs:
    """A trainer's checked arguments. `GRPOTrainer` documents them. `to_plan` asks for a plan even with no budget.

    Attributes:
        source: A loaded model, or the description of one to load.
        data: What one pass over the data sets has found.
        plan: The memory plan, or None.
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
        to_plan: bool = False,
    ) -> None:
        loading, reward_settings = LoadingSettings.of(args), RewardSettings.of(args)
        self.hardware = hardware = choose_hardware(HardwareSettings.of(args), getattr(model, "device", None))
        named = [("train_dataset", train_dataset), *named_parts(eval_dataset, "eval_dataset")]
        datasets = [(name, dataset) for name, dataset in named if dataset is not None]
        columns = check_first_rows(datasets)
        self.rewards = reward_callables(reward_funcs, reward_processing_classes, reward_settings, hardware)
        self.scorer = Scorer(self.rewards, reward_settings)
        self.scorer.check_arguments(columns)

        self.source = source = resolve_model(model, loading, hardware, peft_config, quantization_config)
        check_can_train(source, loading, peft_config)
        self.tokenizer = load_tokenizer(model, processing_class, loading, source)
        self.codec = PromptCodec(self.tokenizer, args.chat_template_kwargs, context_length(source))
        to_plan = to_plan or args.memory_budget is not None
        self.data = scan_datasets(datasets, self.codec, exact=to_plan or args.sequence_parallel)
        self.scorer.check_arguments(self.data.columns)

        self.plan = None
        if args.memory_budget is not None:
            free_unused_memory()
        if to_plan:
            settings, longest = MemorySettings.of(args), self.data.longest_prompt
            workload = describe_workload(source, self.rewards, longest, settings, hardware, peft_config)
            # The run holds this batch's rows, the last one's, those sampled ahead, and those in the replay buffer.
            batches = 2 + (args.prefetch_depth or args.max_staleness if args.async_grpo else 0)
            rows = batches * workload.prompts * hardware.ranks.count + args.replay_buffer_size
            self.plan = make_plan(replace(workload, row_bytes=self.data.row_bytes(rows)))


def named_parts(dataset: Any, name: str) -> list[tuple[str, Any]]:
    """Return a data set with its name, or each member of a mapping of data sets with `<name>_<key>`."""
    if isinstance(dataset, Mapping):
        return [(f"{name}_{key}", part) for key, part in dataset.items()]
    return [(name, dataset)]
