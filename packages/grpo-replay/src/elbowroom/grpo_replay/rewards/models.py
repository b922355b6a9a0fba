"""A sequence-classification model as a reward function."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ..config import GRPOConfig
from ..memory.shrinking import ShrinkingSize
from ..model.architecture import is_quantized
from ..model.attention_kernels import gpu_attention_for_any_length
from ..model.hardware import Hardware
from ..types import InputError


def reward_callables(rewards: Any, tokenizers: Any, config: GRPOConfig, hardware: Hardware) -> list[Callable[..., Any]]:
    """The trainer's `reward_funcs` as a list, with models and their names made into functions."""
    rewards = _as_list(rewards)
    tokenizers = _as_list(tokenizers) or [None] * len(rewards)
    if len(tokenizers) != len(rewards):
        raise InputError(f"{len(tokenizers)} `reward_processing_classes` were given for {len(rewards)} rewards.")
    return [
        RewardModel(reward, tokenizer, config, hardware) if _is_model(reward) else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def reward_models_among(rewards: Sequence[Any]) -> "list[RewardModel]":
    return [each for each in rewards if isinstance(each, RewardModel)]


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, str) or (isinstance(reward, nn.Module) and hasattr(reward, "config"))


class Outline(NamedTuple):
    model: Any  # on the meta device, unless it is loaded already
    loading_bytes: int  # held beside it while it loads


class RewardModel:
    """Scores a prompt followed by its completion with the model's first logit, once it is loaded."""

    is_model = True

    def __init__(self, source: str | nn.Module, tokenizer: Any, config: GRPOConfig, hardware: Hardware) -> None:
        self._model: Any = source
        self._tokenizer, self._config, self._device = tokenizer, config, hardware.device
        self._dtype = hardware.mixed_dtype or torch.float32
        self._trust: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
        self._path = source if isinstance(source, str) else str(source.name_or_path)
        self.__name__ = self._path.rstrip("/").rpartition("/")[2] or type(source).__name__

    def outline(self) -> Outline:
        if not isinstance(self._model, str):
            return Outline(self._model, 0)
        own = AutoConfig.from_pretrained(self._path, num_labels=1, **self._trust)
        stored = own.dtype or torch.float32
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(own, dtype=self._dtype, **self._trust)
        is_cast_in_memory = self._device.type == "cpu" and stored != self._dtype  # beside the whole mapped file
        return Outline(model, model.num_parameters() * stored.itemsize * is_cast_in_memory)

    def load(self, pass_size: ShrinkingSize) -> None:
        self._pass_size = pass_size
        if isinstance(model := self._model, str):
            kind = AutoModelForSequenceClassification
            model = kind.from_pretrained(self._path, num_labels=1, dtype=self._dtype, use_kernels=False, **self._trust)
        if not is_quantized(model) and not getattr(model, "hf_device_map", None):
            model.to(self._device)
        self._model = model.eval()
        self._tokenizer = self._tokenizer or AutoTokenizer.from_pretrained(self._path, **self._trust)
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        # A decoder scores its last token that is not padding, so it has to know which that is.
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        model.config.get_text_config().use_cache = False

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = [self._text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        with gpu_attention_for_any_length() if self._device.type == "cuda" else nullcontext():
            return self._pass_size.attempt(partial(self._scores, texts), self._config.per_device_train_batch_size)

    def _scores(self, texts: Sequence[str], size: int) -> list[float]:
        scores: list[float] = []
        for start in range(0, len(texts), size):
            inputs = self._tokenizer(
                texts[start : start + size],
                padding=True,
                padding_side="right",
                add_special_tokens=False,
                return_tensors="pt",
            )
            scores += self._model(**inputs.to(self._model.device)).logits[:, 0].tolist()
        return scores

    def _text(self, exchange: Any) -> str:
        if isinstance(exchange, str):
            return exchange
        options = self._config.chat_template_kwargs or {}
        return str(self._tokenizer.apply_chat_template(exchange, tokenize=False, **options))
