"""Fitting peft's wrappers to the FP8 module inside them. Only those wrappers change, and peft does not."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layout import is_fp8
from ..private_api import expert_lora_factors, is_lora_layer


def prepare_wrapper(wrapper: Any) -> None:
    if "merge" in vars(wrapper) or not hasattr(wrapper, "merge") or not hasattr(wrapper, "get_base_layer"):
        return
    wrapper.merge = partial(_merge_wide, wrapper)
    base = wrapper.get_base_layer()
    check_adapter(wrapper)
    if getattr(wrapper, "parameter_name", None) not in base.block_sizes:
        return
    # It adapts a parameter, not a module. peft would add its update to the codes, and has cast it to their dtype.
    if wrapper.parameter_name == "weight":
        raise ValueError("Name an FP8 linear layer in `target_modules`, not its weight in `target_parameters`.")
    wrapper.get_param = partial(_wide_stand_in, wrapper)
    wrapper.forward = partial(_forward_experts, wrapper)
    for factor in [*wrapper.lora_A.values(), *wrapper.lora_B.values()]:
        if is_fp8(factor.weight):
            factor.to(base.compute_dtype)


def check_adapter(wrapper: Any) -> None:
    """Other kinds of adapter, and some starts of LoRA, take the codes for weights, or their dtype for a usable one."""
    if not is_lora_layer(wrapper):
        raise ValueError(f"{type(wrapper).__name__} is not supported on FP8 weights. Use LoRA, or `skip` the layer.")
    if hasattr(wrapper, "parameter_name"):
        return
    for name, up in getattr(wrapper, "lora_B", {}).items():
        factors = up.weight.detach(), wrapper.lora_A[name].weight.detach()
        if not up.weight.is_meta and all(
            f.any() and torch.equal(f, f.to(torch.float8_e4m3fn).to(f.dtype)) for f in factors
        ):
            raise ValueError(
                "peft has rounded this adapter's start to FP8, as it does for `init_lora_weights='orthogonal'`. "
                "Use another start, or add the adapter before `quantize_model`."
            )


def _merge_wide(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Add in float32 and round once. FP8 would lose most of an update, and so would bfloat16 rounded twice."""
    base, name = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")
    if not _holds(base, name):
        type(wrapper).merge(wrapper, *args, **kwargs)
        return
    dtype = base.compute_dtype
    base.widen(name, torch.promote_types(dtype, torch.float32))
    try:
        type(wrapper).merge(wrapper, *args, **kwargs)
    finally:
        weight = getattr(base, name)
        weight.data = weight.data.to(dtype)


def _holds(base: nn.Module, name: str) -> bool:
    return name in getattr(base, "block_sizes", ())


def _wide_stand_in(wrapper: Any) -> Tensor:
    """The shape, dtype and device that peft should take the weight to have, in no memory."""
    base = wrapper.get_base_layer()
    weight: Tensor = getattr(base, wrapper.parameter_name)
    if _holds(base, wrapper.parameter_name):
        return weight.new_zeros((), dtype=base.compute_dtype).expand(weight.shape)
    return weight


def _forward_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Hand the experts the factors, so that no wide stack is made."""
    name = wrapper.parameter_name
    if not _holds(wrapper.get_base_layer(), name) or wrapper.disable_adapters or kwargs.get("adapter_names"):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    updates = [expert_lora_factors(wrapper, lora) for lora in wrapper.active_adapters if lora in wrapper.lora_A]
    kwargs["fp8_updates"] = {**kwargs.get("fp8_updates", {}), name: updates}
    return wrapper.base_layer(*args, **kwargs)
