"""Language models that also estimate a value for every token."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from .backbone import cache_argument, last_hidden_state, unwrap_peft
from .head import HEAD_OPTIONS, ValueHead
from .private_api import use_training_kernels
from .wrapper import PreTrainedModelWrapper

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")


class _WithValueHead(PreTrainedModelWrapper):
    """The implementation that the causal and the encoder-decoder model share."""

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
        """Run the backbone and the value head.

        Args:
            input_ids: Token ids, of shape (batch, tokens).
            past_key_values: The KV cache from an earlier call. The keyword `cache` is accepted too.
            attention_mask: Shape (batch, cached tokens + tokens), with 1 for real tokens and 0 for padding.
            return_past_key_values: Whether to append the KV cache to the result.
            values_only: Whether to skip the logits and the loss, which saves their memory. Both are then None.
            **kwargs: Passed to the backbone, such as `labels` or `decoder_input_ids`.

        Returns:
            `(logits, loss, values)`, followed by the KV cache if it was requested. The logits are float32, of shape
            (batch, tokens, vocabulary). The loss is the backbone's, or None without `labels`. The values have shape
            (batch, tokens). For an encoder-decoder model, the tokens are the decoder's.

        Raises:
            ValueError: If both `values_only` and `return_past_key_values` are set.
        """
        if torch.is_grad_enabled():  # The mode is not checked, because PPO often trains in eval mode to avoid dropout.
            use_training_kernels(unwrap_peft(self.pretrained_model))
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs, "return_dict": True}
        if (cache := inputs.pop("cache", past_key_values)) is not None:
            inputs |= {cache_argument(self.pretrained_model): cache, "use_cache": kwargs.get("use_cache", True)}
        if values_only:
            if return_past_key_values:
                raise ValueError("`values_only` keeps no KV cache, so it cannot return one.")
            return None, None, self.v_head(last_hidden_state(self.pretrained_model, inputs)).squeeze(-1)
        output = self.pretrained_model(**inputs | {"output_hidden_states": True})
        hidden = output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states
        values = self.v_head(hidden[-1]).squeeze(-1)
        result = output.logits.float().to(values.device), output.loss, values
        return (*result, getattr(output, cache_argument(self.pretrained_model))) if return_past_key_values else result

    def compute_values(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """Compute the same values as `forward`, without logits, a KV cache or the hidden states of earlier layers.

        Args:
            input_ids: Token ids, of shape (batch, tokens).
            attention_mask: Shape (batch, tokens), with 1 for real tokens and 0 for padding.
            **kwargs: Passed to the backbone, such as `decoder_input_ids`.

        Returns:
            The values, of shape (batch, tokens).
        """
        values: Tensor = self(input_ids, attention_mask=attention_mask, values_only=True, **kwargs)[2]
        return values

    def compute_scores(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """Compute one score per sequence: the value at its last real token. Padding on either side has no effect.

        Args:
            input_ids: Token ids, of shape (batch, tokens).
            attention_mask: Shape (batch, tokens), with 1 for real tokens and 0 for padding.
            **kwargs: Passed to the backbone. For an encoder-decoder model, `decoder_attention_mask` marks the last
                real token.

        Returns:
            The scores, of shape (batch,).

        Raises:
            ValueError: If the mask is not two-dimensional, or a row has no real token.
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs}
        for prefix in ("", "decoder_"):
            inputs |= _move_padding_right(inputs, prefix)
        mask = inputs.get("decoder_attention_mask" if self.is_encoder_decoder else "attention_mask")
        if mask is not None and (mask.ndim != 2 or not mask.any(1).all()):
            raise ValueError("The attention mask must be (batch, tokens), with a real token in every row.")
        values = self.compute_values(**inputs)
        if mask is None:
            return values[:, -1]
        # The index counts from the end, because the mask also covers the tokens in a KV cache.
        last = mask.bool().cumsum(1).argmax(1) - mask.shape[1]
        return values[torch.arange(len(values), device=values.device), last.to(values.device)]

    def _init_weights(self, **options: Any) -> None:
        """A hook for subclasses, as in TRL. It runs after the value head has initialized its weights."""

    @classmethod
    def _check_backbone(cls, model: Any) -> None:
        model = unwrap_peft(model)
        has_named_head = any(name.rpartition(".")[2] in cls.lm_head_namings for name, _ in model.named_modules())
        if not has_named_head and model.get_output_embeddings() is None:
            raise ValueError(
                f"{type(model).__name__} does not have a language model head. Load it with "
                f"{cls.transformers_parent_class.__name__}, or pass its name or folder."
            )
        if getattr(model.config, "is_encoder_decoder", False) != cls.is_encoder_decoder:
            wanted = "CausalLM" if cls.is_encoder_decoder else "Seq2SeqLM"
            raise ValueError(f"{type(model).__name__} needs AutoModelFor{wanted}WithValueHead.")


def _move_padding_right(inputs: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Return the per-token inputs whose names start with `prefix`, with every row's padding moved to its end.

    Padding at the end affects neither a causal layer nor the positions. Inputs that do not line up are left alone.
    """
    tensors = {prefix + name: inputs[prefix + name] for name in _PER_TOKEN if inputs.get(prefix + name) is not None}
    mask = tensors.get(f"{prefix}attention_mask")
    if mask is None or mask.ndim != 2 or any(tensor.shape[:2] != mask.shape for tensor in tensors.values()):
        return {}
    order = (mask == 0).argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    return {name: tensor[rows, order] for name, tensor in tensors.items()}


class AutoModelForCausalLMWithValueHead(_WithValueHead):
    """A causal language model with a value head on its last hidden state. Create one with `from_pretrained`.

    Args:
        pretrained_model: The backbone: a transformers causal language model, or a peft model around one.
        **kwargs: The options of `ValueHead`.

    Attributes:
        pretrained_model: The backbone.
        v_head: The `ValueHead`.

    Raises:
        ValueError: If the backbone has no language model head, or is an encoder-decoder model.
        TypeError: If an option is unknown.
    """

    transformers_parent_class = AutoModelForCausalLM
    lm_head_namings: ClassVar[list[str]] = ["lm_head", "embed_out"]
    is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(_WithValueHead):
    """An encoder-decoder model with a value head on the decoder's last hidden state. Create one with `from_pretrained`.

    Args:
        pretrained_model: The backbone: a transformers encoder-decoder language model, or a peft model around one.
        **kwargs: The options of `ValueHead`.

    Attributes:
        pretrained_model: The backbone.
        v_head: The `ValueHead`.

    Raises:
        ValueError: If the backbone has no language model head, or is not an encoder-decoder model.
        TypeError: If an option is unknown.
    """

    transformers_parent_class = AutoModelForSeq2SeqLM
    lm_head_namings: ClassVar[list[str]] = ["lm_head", "embed_out", "output_projection"]
    is_encoder_decoder = True
