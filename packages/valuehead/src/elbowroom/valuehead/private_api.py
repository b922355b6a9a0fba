"""Every use of private or undocumented torch, transformers and peft API in this package.

`tests/test_private_api.py` has a contract test for each name here, and for three uses that stay where they are:

- `PreTrainedModelWrapper` overrides `torch.nn.Module._load_from_state_dict`.
- `adapters.using_adapter` reads and sets the active adapters of a peft model's tuner, `model.base_model`.
- `backbone.frozen_base` and `checkpoint/adapters.py` rely on how peft names an adapter's parameters.
"""

from typing import Any

from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.utils.hub import cached_file

COMPILED_PREFIX = "_orig_mod."  # `torch.compile` puts this in the keys of a state dict.

# These are the names of the model classes that have vision or audio towers.
MULTIMODAL_CLASSES = {
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
}


def find_file(name: str, file: str, **options: Any) -> str | None:
    """Return the local path of a file in a folder or in a repository on the Hub, or None if there is no such file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)


def forget_key_mapping(model: Any, marker: str) -> None:
    """Stop `save_pretrained` from reversing the `key_mapping` patterns that contain `marker`."""
    model._weight_conversions = [rule for rule in model._weight_conversions if marker not in str(rule.source_patterns)]


def has_input_grad_hooks(module: nn.Module) -> bool:
    """Return whether `enable_input_require_grads` has been called on this very module."""
    return bool(vars(module).get("_require_grads_hook") or vars(module).get("_require_grads_hooks"))


def is_sharded(parameter: Tensor) -> bool:
    """Return whether DeepSpeed ZeRO-3, FSDP2 or FSDP1 has sharded `parameter` over ranks."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh") or hasattr(parameter, "_is_flat_param")


def disable_bitsandbytes_repacking(module: nn.Module) -> None:
    """Stop bitsandbytes from repacking a 4-bit weight in place for CPU inference, as that layout has no backward."""
    if hasattr(module, "support_avx512bf16_for_cpu"):
        vars(module).update(support_avx512bf16_for_cpu=False)


def use_training_kernels(model: Any) -> None:
    """Switch a transformers model that uses Hub kernels to those for training. `model.eval()` switches it back.

    transformers picks kernels for inference by default, and those may have no backward.
    """
    if not getattr(model, "use_kernels", False):
        return
    from kernels import Mode

    # transformers 5.17 does not record the mode, so there the kernels are selected again on every call.
    mode = getattr(model, "kernels_mode", None)
    if mode is None or (Mode.TRAINING not in mode and runs_hub_kernel(model)):
        model.set_use_kernels(True, mode=Mode.TRAINING)


def runs_hub_kernel(model: nn.Module) -> bool:
    """Return whether a Hub kernel has replaced any layer or function of `model`.

    A model that was loaded on the CPU has `use_kernels` set, but runs none. Switching its mode would download them.
    """
    functions = (function for module in model.modules() for function in vars(module).get("_kernel_funcs", {}).values())
    layers = *model.modules(), *functions
    return any("forward" in vars(layer) and hasattr(type(layer), "kernel_layer_name") for layer in layers)
