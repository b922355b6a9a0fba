"""Making peft's wrappers work around an FP8 module. Only those wrapper instances are changed, never peft's classes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layout import is_fp8
from ..private_api import expert_lora_factors, is_lora_layer


def prepare_wrapper(wrapper: Any) -> None:
    """Validate a peft wrapper and override its methods for FP8. Do nothing if it is prepared or not a wrapper."""
    if "merge" in vars(wrapper) or not hasattr(wrapper, "merge") or not hasattr(wrapper, "get_base_layer"):
        return
    wrapper.merge = partial(_merge_unquantized, wrapper)
    base = wrapper.get_base_layer()
    check_adapter(wrapper)
    if getattr(wrapper, "parameter_name", None) not in base.block_sizes:
        return
    # This wrapper adapts a parameter. peft has cast its factors to FP8, and would add its update to the raw codes.
    if wrapper.parameter_name == "weight":
        raise ValueError("Name an FP8 linear layer in `target_modules`, not its weight in `target_parameters`.")
    wrapper.get_param = partial(_weight_placeholder, wrapper)
    wrapper.forward = partial(_forward_experts, wrapper)
    for factor in [*wrapper.lora_A.values(), *wrapper.lora_B.values()]:
        if is_fp8(factor.weight):
            factor.to(base.compute_dtype)


def check_adapter(wrapper: Any) -> None:
    """Raise for adapter types and LoRA initializations that would mistake the raw FP8 codes for the weight."""
    if not is_lora_layer(wrapper):
        raise ValueError(f"{type(wrapper).__name__} is not supported on FP8 weights. Use LoRA, or `skip` the layer.")
    if hasattr(wrapper, "parameter_name"):
        return
    for name, up in getattr(wrapper, "lora_B", {}).items():
        if not up.weight.is_meta and _is_rounded_to_fp8(up.weight) and _is_rounded_to_fp8(wrapper.lora_A[name].weight):
            raise ValueError(
                "peft has rounded this adapter's initial weights to FP8, as `init_lora_weights='orthogonal'` does. "
                "Use another initialization, or add the adapter before `quantize_model`."
            )


def _is_rounded_to_fp8(factor: Tensor) -> bool:
    return bool(factor.any()) and torch.equal(factor, factor.detach().to(torch.float8_e4m3fn).to(factor.dtype))


def _merge_unquantized(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Merge an adapter by dequantizing the weight, adding in float32 and rounding once.

    Merging into FP8 would lose most of the update, and so would rounding to bfloat16 twice.
    """
    base, name = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")
    if not _has_fp8_weight(base, name):
        type(wrapper).merge(wrapper, *args, **kwargs)
        return
    dtype = base.compute_dtype
    base.widen(name, torch.promote_types(dtype, torch.float32))
    try:
        type(wrapper).merge(wrapper, *args, **kwargs)
    finally:
        weight = getattr(base, name)
        weight.data = weight.data.to(dtype)


def _has_fp8_weight(base: nn.Module, name: str) -> bool:
    return name in getattr(base, "block_sizes", ())


def _weight_placeholder(wrapper: Any) -> Tensor:
    """Return a tensor that takes no memory, with the shape, dtype and device that peft should see."""
    base = wrapper.get_base_layer()
    weight: Tensor = getattr(base, wrapper.parameter_name)
    if _has_fp8_weight(base, wrapper.parameter_name):
        return weight.new_zeros((), dtype=base.compute_dtype).expand(weight.shape)
    return weight


def _forward_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Pass the LoRA factors down to `FP8Experts`, so that the stack of weights is never dequantized."""
    name = wrapper.parameter_name
    if not _has_fp8_weight(wrapper.get_base_layer(), name) or wrapper.disable_adapters or kwargs.get("adapter_names"):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    updates = [expert_lora_factors(wrapper, lora) for lora in wrapper.active_adapters if lora in wrapper.lora_A]
    kwargs["fp8_updates"] = {**kwargs.get("fp8_updates", {}), name: updates}
    return wrapper.base_layer(*args, **kwargs)


# Models that were pickled whole refer to these two functions by these names.
_merge_wide, _wide_stand_in = _merge_unquantized, _weight_placeholder
