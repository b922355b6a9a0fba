"""A sequence-classification model as a reward function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..config import GRPOConfig
from ..model.architecture import is_quantized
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


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, str) or (isinstance(reward, nn.Module) and hasattr(reward, "config"))


class RewardModel:
    """Scores a prompt followed by its completion with the model's first logit."""

    is_model = True

    def __init__(self, source: str | nn.Module, tokenizer: Any, config: GRPOConfig, hardware: Hardware) -> None:
        trust: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
        model: Any = source
        if isinstance(source, str):
            dtype = hardware.mixed_dtype or torch.float32
            model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1, dtype=dtype, **trust)
        if not is_quantized(model) and not getattr(model, "hf_device_map", None):
            model.to(hardware.device)
        self._model = model.eval()
        self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.name_or_path, **trust)
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        # A decoder scores its last token that is not padding, so it has to know which that is.
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._config = config
        self.__name__ = model.name_or_path.rstrip("/").rpartition("/")[2] or type(model).__name__

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        texts = [self._text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        size = self._config.per_device_train_batch_size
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
