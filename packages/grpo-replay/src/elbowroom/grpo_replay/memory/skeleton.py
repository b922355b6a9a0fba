"""The run's model on the meta device, and what a forward pass through it saves for backward."""

import copy
from contextlib import nullcontext
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM

from ..config import GRPOConfig
from ..model.architecture import unwrapped
from ..model.attention import CannotShare, own_attention
from ..model.hardware import Hardware
from ..model.linear import fast_linear_layers
from ..model.origin import Origin, usable_dtype

_TRIAL_TOKENS = 8


class Saved(NamedTuple):
    per_token: int  # bytes, over all layers
    per_pass: int  # of what is made from weights, as by DoRA
    can_share: bool


def build_skeleton(source: Origin | nn.Module, config: GRPOConfig, hardware: Hardware, peft_config: Any) -> Any:
    if isinstance(source, Origin):
        own, dtype, peft_config = source.config, source.options["dtype"], source.adapter_config or peft_config
    else:
        loaded: Any = source
        own, dtype = loaded.config, usable_dtype(loaded.dtype, hardware)
        peft_config = loaded.active_peft_config if isinstance(loaded, peft.PeftModel) else peft_config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(own), dtype=dtype, trust_remote_code=config.trust_remote_code
        )
        if peft_config is not None:
            peft_config = copy.deepcopy(peft_config)
            vars(peft_config).update(inference_mode=False, init_lora_weights=True)  # others would read the weights
            return peft.get_peft_model(model, peft_config)
    if isinstance(source, nn.Module):
        frozen = {name for name, weight in source.named_parameters() if not weight.requires_grad}
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in frozen)
    return model


def measure_saved(skeleton: Any, with_dropout: bool) -> Saved | None:
    """None for a model that cannot run without values, as most with experts cannot."""
    skeleton.train(with_dropout)
    skeleton.config.pad_token_id = None  # or some models look for it in their input
    for attention in ("ours", "masked", "its own"):
        try:
            short, long = (_saved_bytes(skeleton, count * _TRIAL_TOKENS, attention) for count in (1, 2))
        except Exception:  # whatever a model's own code makes of our attention, or of having no values
            continue
        return Saved((long - short) // _TRIAL_TOKENS, max(2 * short - long, 0), can_share=attention == "ours")
    return None


def _saved_bytes(skeleton: Any, tokens: int, attention: str) -> int:
    storages, calls = {}, []

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    def attend(*operands: Any) -> Any:
        calls.append(True)
        return _FusedAttention.apply(*operands)  # type: ignore[no-untyped-call]

    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    # transformers would look at values to make a mask, unless it is given one.
    mask = torch.zeros(1, 1, tokens, tokens, dtype=skeleton.dtype, device="meta")
    extra: dict[str, dict[str, Any]]
    extra = {"ours": {"position_ids": ids, "elbowroom_attention": attend}, "masked": {"attention_mask": mask}}
    with (
        torch.enable_grad(),
        saved_tensors_hooks(note, lambda tensor: tensor),
        fast_linear_layers(skeleton),
        own_attention(skeleton) if attention == "ours" else nullcontext(),
    ):
        unwrapped(skeleton).base_model(input_ids=ids, use_cache=False, **extra.get(attention, {}))
    if attention == "ours" and not calls:
        raise CannotShare("it has an attention of its own")
    weights = {each.untyped_storage()._cdata for each in skeleton.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)


class _FusedAttention(torch.autograd.Function):
    """Saves what a fused kernel does. On the meta device, PyTorch's own would save the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, _: object) -> Tensor:
        output = value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output
