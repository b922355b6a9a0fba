"""Every use of private torch, transformers and peft API in this package. test_private_api.py checks each one."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias, CausalVariant
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file

from .overrides import overridden


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in a few kernel launches for all of them."""
    torch._foreach_copy_(list(targets), list(sources))


def lower_right_causal_bias(queries: int, keys: int) -> Tensor:
    """Equal `causal_lower_right`, which would also allocate an unused host tensor of [2, queries, keys]."""
    bias = Tensor._make_subclass(CausalBias, torch.empty(0, device="cpu"))
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def cpu_flash_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Run the CPU's fused attention, and return its output with each query's log-sum-exp, [rows, heads, tokens]."""
    output, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
    return output, log_sum


def cpu_flash_attention_backward(*saved: Tensor, **options: Any) -> Sequence[Tensor]:
    """Return the gradients of query, key and value. `saved` is the gradient, those three, and the two results."""
    grads: Sequence[Tensor] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*saved, **options)
    return grads


def torch_library() -> str:
    """Return the path of a shared library in which the functions of torch's C interface can be looked up."""
    windows_dll = Path(torch.__file__).parent / "lib" / "torch_cpu.dll"
    return str(windows_dll if windows_dll.exists() else torch._C.__file__)


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a module has a forward or backward hook."""
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


@cache
def onednn_linear() -> Any:
    """Return oneDNN's linear operator, or None if this build of torch has none."""
    packet = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
    return packet and packet.default


def attention_implementation(config: Any) -> str:
    """Return the name of the attention that a model's config selects, such as "sdpa"."""
    return str(config._attn_implementation)


def using_attention(name: str, configs: Sequence[Any]) -> AbstractContextManager[None]:
    """Select a registered attention function in these configs, for the length of a `with` block."""
    return overridden("_attn_implementation_internal", [(config, name) for config in configs])


def has_native_adapter(model: Any) -> bool:
    """Tell whether transformers' own `add_adapter` or `load_adapter` has put a peft adapter on a model."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def decoder_layer_classes(model: Any) -> list[str]:
    """Return the class names of the blocks that a model must not be split within."""
    return list(getattr(model, "_no_split_modules", None) or ())


def modules_kept_in_float32(model: Any) -> Any:
    """Return the names of the modules that a model never casts or quantizes."""
    return model._keep_in_fp32_modules


def model_from_config(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model of exactly this class, with new weights."""
    return model_class._from_config(config, dtype=dtype)


def mark_as_edited(generation_config: Any) -> None:
    """Stop transformers from deriving this generation config from the model's config again."""
    generation_config._from_model_config = False


def kernel_functions(module: nn.Module) -> list[Any]:
    """Return the functions that a module calls and that a Hub kernel may replace, such as rotary embeddings."""
    return list(vars(module).get("_kernel_funcs", {}).values())


def apply_expert_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """Apply the gated activation of stacked experts, from [tokens, 2 * width] to [tokens, width]."""
    output: Tensor = experts._apply_gate(gate_up)
    return output


def normalize_experts(experts: Any, rows: Tensor, chosen: Tensor) -> Tensor:
    """Apply the norm that some stacked experts have after their last projection. `chosen` has each row's expert."""
    return experts._apply_post_expert_norm(rows, chosen) if getattr(experts, "has_post_expert_norm", False) else rows


def expert_lora_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor, float]:
    """Return LoRA on stacked experts, as [experts, inputs, rank] and [experts, rank, outputs], and its scaling."""
    down, up, count = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
    return (
        down.view(count, -1, down.shape[1]).mT,
        up.view(len(up), -1, count).permute(2, 1, 0),
        wrapper.scaling[adapter],
    )


def pack_int4(codes: Tensor) -> Tensor:
    """Pack integers from 0 to 15, [outputs, inputs], for `int4_product`. The sizes are multiples of 16 and of 32."""
    if codes.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    inner_tiles = next(tiles for tiles in (8, 4, 2) if codes.shape[1] % (16 * tiles) == 0)
    codes = codes.view(torch.uint8)
    return torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_tiles)


def int4_product(rows: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """Multiply bfloat16 rows by the transpose of `(codes - 8) * scale + zero`. Those two are [groups, outputs, 2]."""
    product = torch._weight_int4pack_mm_for_cpu if rows.is_cpu else torch._weight_int4pack_mm
    return product(rows, packed, group, scales_and_zeros)


def int8_product(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Compute `rows @ codes.T * scales` on a CPU."""
    return torch._weight_int8pack_mm(rows, codes, scales)


def optional_file(name: str, file_name: str, hub_options: Mapping[str, Any]) -> Path | None:
    """Return the local path of a file in a model's folder or repository, or None if there is no such file."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file_name, **hub_options, **quiet)
    return None if path is None else Path(path)


def in_checkpoint_layout(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split some of a model's weights as `save_pretrained` would."""
    converted: dict[str, Tensor] = revert_weight_conversion(model, weights)
    return converted
