"""Language models that also give a value for each token."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from .backbone import bare, cache_name, last_hidden_state
from .head import HEAD_OPTIONS, ValueHead
from .hub_kernels import use_training_kernels
from .wrapper import PreTrainedModelWrapper


class _WithValueHead(PreTrainedModelWrapper):
    supported_args = HEAD_OPTIONS
    lm_head_namings: ClassVar[list[str]]
    is_encoder_decoder: bool

    def __init__(self, pretrained_model: Any, **kwargs: Any) -> None:
        self._check_backbone(pretrained_model)
        super().__init__(pretrained_model, **kwargs)
        options = {name: kwargs[name] for name in HEAD_OPTIONS if name in kwargs}
        self.v_head = ValueHead(self.config, **options).to(self._output_device())
        self._init_weights(**options)

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        *,
        values_only: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`(logits, loss, values)`, and the cache if it is asked for. With `values_only`, the first two are None."""
        if torch.is_grad_enabled():  # PPO often trains in eval mode, to have no dropout.
            use_training_kernels(self.pretrained_model)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs, "return_dict": True}
        cache = inputs.pop("cache", past_key_values)
        name = cache_name(self.pretrained_model) if cache is not None or return_past_key_values else ""
        inputs |= {} if cache is None else {name: cache, "use_cache": kwargs.get("use_cache", True)}
        if values_only:
            if return_past_key_values:
                raise ValueError("`values_only` keeps no cache, so it cannot return one.")
            return None, None, self.v_head(last_hidden_state(self.pretrained_model, inputs)).squeeze(-1)
        output = self.pretrained_model(**inputs | {"output_hidden_states": True})
        hidden = output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states
        values = self.v_head(hidden[-1]).squeeze(-1)
        found = output.logits.float().to(values.device), output.loss, values
        return (*found, getattr(output, name)) if return_past_key_values else found

    def compute_values(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """Forward's values, (rows, tokens), with no logits, no cache and no earlier layer's hidden states."""
        values: Tensor = self(input_ids, attention_mask=attention_mask, values_only=True, **kwargs)[2]
        return values

    def compute_scores(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """The value at each row's last real token, (rows,), as it would be without the padding on either side."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs}
        for side in ("", "decoder_"):
            inputs |= _padded_on_the_right(inputs, side)
        mask = inputs.get("decoder_attention_mask" if self.is_encoder_decoder else "attention_mask")
        if mask is not None and (mask.ndim != 2 or not mask.any(1).all()):
            raise ValueError("The attention mask must be (rows, tokens), with a real token in every row.")
        values = self.compute_values(**inputs)
        if mask is None:
            return values[:, -1]
        last = mask.bool().cumsum(1).argmax(1) - mask.shape[1]  # from the end, as a cache makes the mask longer
        return values[torch.arange(len(values), device=values.device), last.to(values.device)]

    def _init_weights(self, **options: Any) -> None:
        """For a subclass, as in TRL. The head has drawn its own weights by now."""

    @classmethod
    def _check_backbone(cls, model: Any) -> None:
        own = bare(model)
        is_named = any(name.rpartition(".")[2] in cls.lm_head_namings for name, _ in own.named_modules())
        if not is_named and own.get_output_embeddings() is None:
            raise ValueError(
                f"{type(own).__name__} does not have a language model head. Load it with "
                f"{cls.transformers_parent_class.__name__}, or give its name or folder."
            )
        if getattr(own.config, "is_encoder_decoder", False) != cls.is_encoder_decoder:
            wanted = "CausalLM" if cls.is_encoder_decoder else "Seq2SeqLM"
            raise ValueError(f"{type(own).__name__} needs AutoModelFor{wanted}WithValueHead.")


def _padded_on_the_right(inputs: dict[str, Any], side: str) -> dict[str, Tensor]:
    """There no causal layer sees it, and no way of counting positions does."""
    names = [side + name for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")]
    given, mask = {name: inputs[name] for name in names if inputs.get(name) is not None}, inputs.get(names[2])
    if mask is None or mask.ndim != 2 or any(each.shape[:2] != mask.shape for each in given.values()):
        return {}
    order = (mask == 0).argsort(dim=1, stable=True)
    return {name: each[torch.arange(len(order), device=order.device)[:, None], order] for name, each in given.items()}


class AutoModelForCausalLMWithValueHead(_WithValueHead):
    """A causal language model, as `pretrained_model`, with a `v_head` on its last hidden state."""

    transformers_parent_class = AutoModelForCausalLM
    lm_head_namings: ClassVar[list[str]] = ["lm_head", "embed_out"]
    is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(_WithValueHead):
    """An encoder and decoder, as `pretrained_model`, with a `v_head` on the decoder's last hidden state."""

    transformers_parent_class = AutoModelForSeq2SeqLM
    lm_head_namings: ClassVar[list[str]] = ["lm_head", "embed_out", "output_projection"]
    is_encoder_decoder = True
