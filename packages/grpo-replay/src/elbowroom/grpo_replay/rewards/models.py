"""A sequence-classification model as a reward function."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from ..config.settings import RewardSettings
from ..data.rows import excerpt
from ..data.tokenizing import ChatTemplate, content_text, encode_text, ends_in_answer
from ..errors import InputError
from ..model.architecture import context_length, is_quantized
from ..model.forward.attention_kernels import gpu_attention_for_any_length
from ..model.hardware import Hardware
from ..model.loading.spec import hub_options
from ..model.loading.strict import load_strictly
from ..model.overrides import overridden
from ..model.private_api import optional_file
from ..oom_retry import OomRetry
from ..types import Messages

_SHARED_OPTIONS = ("cache_dir", "local_files_only", "token")  # A revision or a subfolder applies only to the policy.


def reward_callables(
    reward_funcs: Any, tokenizers: Any, settings: RewardSettings, hardware: Hardware
) -> list[Callable[..., Any]]:
    """Return the trainer's `reward_funcs` as a list, with each model or model name wrapped in a `RewardModel`."""
    rewards = _as_list(reward_funcs)
    tokenizers = _as_list(tokenizers) or [None] * len(rewards)
    if len(tokenizers) != len(rewards):
        raise InputError(f"{len(tokenizers)} `reward_processing_classes` were given for {len(rewards)} rewards.")
    for index, reward in enumerate(rewards):
        if isinstance(reward, str) or (isinstance(reward, nn.Module) and hasattr(reward, "config")):
            rewards[index] = RewardModel(reward, tokenizers[index], settings, hardware)
    return rewards


def reward_models_among(rewards: Sequence[Any]) -> "list[RewardModel]":
    return [reward for reward in rewards if isinstance(reward, RewardModel)]


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class RewardModelProfile(NamedTuple):
    """A reward model as the memory planner sees it.

    Attributes:
        model: The model, on the meta device unless it is already loaded.
        loading_bytes: The extra memory that loading it takes.
    """

    model: Any
    loading_bytes: int


class RewardModel:
    """A reward function that scores a prompt and its completion with a model's first logit. Call `load` first."""

    is_model = True

    def __init__(self, source: str | nn.Module, tokenizer: Any, settings: RewardSettings, hardware: Hardware) -> None:
        self._model: Any = source
        self._tokenizer, self._settings, self._device = tokenizer, settings, hardware.device
        self._dtype = hardware.mixed_dtype or torch.float32
        self._hub = {name: value for name, value in hub_options(settings.loading).items() if name in _SHARED_OPTIONS}
        self._options = self._hub | {"trust_remote_code": settings.loading.trust_remote_code}
        self._path = source if isinstance(source, str) else str(source.name_or_path)
        self.__name__ = self._path.rstrip("/").rpartition("/")[2] or type(source).__name__

    def profile(self) -> RewardModelProfile:
        """Describe the model for the memory planner, without loading its weights."""
        if not isinstance(self._model, str):
            return RewardModelProfile(self._model, 0)
        config = AutoConfig.from_pretrained(self._base_path(), num_labels=1, **self._options)
        stored = config.dtype or torch.float32
        options = {"dtype": self._dtype, "trust_remote_code": self._settings.loading.trust_remote_code}
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(config, **options)
        is_cast_on_cpu = self._device.type == "cpu" and stored != self._dtype  # The mapped file is then held too.
        return RewardModelProfile(model, model.num_parameters() * stored.itemsize if is_cast_on_cpu else 0)

    def load(self, oom_retry: OomRetry) -> None:
        """Load the model and its tokenizer. `oom_retry` shrinks scoring batches that run out of memory."""
        self._oom_retry = oom_retry
        if isinstance(model := self._model, str):
            options = self._options | {"num_labels": 1, "dtype": self._dtype, "use_kernels": False}
            model = load_strictly(AutoModelForSequenceClassification, self._path, **options)
        if not is_quantized(model) and not getattr(model, "hf_device_map", None):
            model.to(self._device)
        self._model = model.eval()
        if self._tokenizer is None:  # An adapter is often saved without a tokenizer.
            has_tokenizer = optional_file(self._path, "tokenizer_config.json", self._hub) is not None
            path = self._path if has_tokenizer else self._base_path()
            self._tokenizer = AutoTokenizer.from_pretrained(path, **self._options)
        self._tokenizer = getattr(self._tokenizer, "tokenizer", self._tokenizer)  # A processor holds a tokenizer.
        options = dict(self._settings.chat_template_kwargs or {})
        if self._tokenizer.chat_template:  # The policy's template has different special tokens.
            options.pop("chat_template", None)
        self._template = ChatTemplate(self._tokenizer, options)
        model.config.get_text_config().use_cache = False

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        rows = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        with gpu_attention_for_any_length() if self._device.type == "cuda" else nullcontext():
            return self._oom_retry.run(partial(self._scores, rows), self._settings.per_device_train_batch_size)

    def _base_path(self) -> str:
        """Return the base model's path if the reward is an adapter, and otherwise the reward's path."""
        if find_adapter_config_file(self._path, **self._hub) is None:
            return self._path
        return str(peft.PeftConfig.from_pretrained(self._path, **self._hub).base_model_name_or_path)

    def _encode(self, prompt: Any, completion: Any) -> list[int]:
        """Tokenize a prompt and its completion. Refuse them if they overflow a table of position embeddings."""
        if isinstance(prompt, str):
            ids = encode_text(self._tokenizer, prompt + completion)
        else:
            text = self._template.render(_joined(prompt, completion))
            ids = self._tokenizer(text, add_special_tokens=False).input_ids
        has_rotary = hasattr(self._model.config.get_text_config(), "rope_parameters")  # RoPE has no table to overflow.
        if not has_rotary and len(ids) > (most := context_length(self._model) or len(ids)):
            raise InputError(
                f"{excerpt(prompt)} and its completion have {len(ids)} tokens, and the model reads {most}."
            )
        return ids

    def _scores(self, rows: Sequence[list[int]], size: int) -> list[float]:
        """Score tokenized rows in batches of `size`."""
        scores: list[float] = []
        configs, device = (self._model.config, self._model.config.get_text_config()), self._model.device
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            width, padding = max(map(len, batch)), self._padding_for(batch)
            ids = torch.tensor([row + [padding] * (width - len(row)) for row in batch], device=device)
            mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in batch], device=device)
            with overridden("pad_token_id", [(config, padding) for config in configs]):
                scores += self._model(input_ids=ids, attention_mask=mask).logits[:, 0].tolist()
        return scores

    def _padding_for(self, batch: Sequence[list[int]]) -> int:
        """Return a pad token with which reward row scores as it would alone.

        A decoder scores its last token that is not the config's pad token, or the very last token if the config has
        none. So this is the config's pad token, or else a token that ends no row.
        """
        pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        if isinstance(pad_id, int) and 0 <= pad_id < len(self._model.get_input_embeddings().weight):
            return pad_id
        return min(set(range(len(batch) + 1)) - {row[-1] for row in batch})


def _joined(prompt: Messages, completion: Messages) -> Messages:
    """Append a completion to its chat. An answer that the prompt started becomes one turn with the completion."""
    if not ends_in_answer(prompt):
        return prompt + completion
    content = content_text(prompt[-1].get("content")) + content_text(completion[0].get("content"))
    return [*prompt[:-1], prompt[-1] | completion[0] | {"content": content}, *completion[1:]]
