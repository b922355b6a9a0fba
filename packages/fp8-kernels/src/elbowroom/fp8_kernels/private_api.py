"""Every use of private or undocumented torch, transformers and peft API.

tests/test_private_api.py has a contract test for everything here, which fails when a library changes what we rely on.
transformers is imported inside functions, so that importing the package stays light.

Some hooks have to be defined on our classes, or set on an instance. They stay there, and have contract tests too:

- `FP8Module._apply` and `FP8Module._load_from_state_dict` override torch's hooks for casting and loading.
- `FP8Module.named_modules` relies on peft walking each wrapper as soon as it creates it.
- peft reads `compute_dtype` from an FP8 layer, and calls its `dequantize()` because it has a `W_q` attribute.
- `layers/adapters.py` overrides `merge`, `get_param` and `forward` on peft's wrappers, and reads `parameter_name`.
- `FP8Experts.forward` replaces the forward of transformers' experts, and reads their `has_gate`, `has_bias` and
  `is_transposed` flags.
- `FP8Quantizer` implements transformers' `HfQuantizer` hooks. It is attached to a model as `hf_quantizer`, beside
  `is_quantized` and `quantization_method`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode as is_in_torch_dispatch_mode

# torch

TORCH_EXTENSION_PATH = torch._C.__file__
DDP_IGNORE_ATTRIBUTE = "_ddp_params_and_buffers_to_ignore"  # DDP does not broadcast the names listed here.


def is_forward_ad_active() -> bool:
    """Return whether forward-mode AD is running, under `dual_level` or `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def tensor_version(tensor: Tensor) -> int:
    """Return a counter that in-place edits of the tensor increase. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module has a forward or backward hook."""
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def clone_module(module: nn.Module, children: dict[str, Any], **attributes: Any) -> nn.Module:
    """Return a shallow copy of the module with some children and attributes replaced. The module is unchanged."""
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _modules=module._modules | children, **attributes)
    return clone


# transformers

# A model keeps the weight conversions that loaded it here, and `save_pretrained` reverses them.
CONVERSIONS_ATTRIBUTE = "_weight_conversions"
# Unless a config has this attribute, flash attention casts its input to the dtype of a layer's weight.
QUANTIZED_CONFIG_ATTRIBUTE = "_is_quantized"
FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"
CONV1D = "transformers.pytorch_utils.Conv1D"
_ROW_MOVES = {"MergeModulelist", "SplitModulelist", "Concatenate", "Chunk", "Split", "Interleave", "PermuteForRope"}


class Route(NamedTuple):
    """The checkpoint tensors that make up a model tensor, and the transformers converter that combines them."""

    model: Any
    target: str  # This is the first target if the converter makes several.
    converter: Any  # This is None for a single tensor that is at most renamed.
    sources: dict[str, str | None]  # This maps each checkpoint name to the converter's pattern for it.

    @property
    def targets(self) -> list[str]:
        """The names of all model tensors that the route produces."""
        patterns = self.converter.target_patterns if self.converter else [self.target]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the source tensors into the target tensors. Raise ValueError if their shapes do not fit."""
        if self.converter is None:
            *_, tensor = tensors.values()
            return {self.target: tensor}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.target, name, pattern, tensors[name])
        try:
            converted = converter.convert(self.target, model=self.model, config=self.model.config)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"the checkpoint's {len(tensors)} tensors for it do not fit together: {error}") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}


def find_routes(model: Any, names: Iterable[str]) -> tuple[list[Route], list[Any]]:
    """Group a checkpoint's tensor names into routes, and return those with the conversions that were used.

    A route's target may be a name that the model does not have.
    """
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    conversions, known = default_conversions(model), model.state_dict()
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    routes: dict[str, Route] = {}
    for name in sorted(names, key=dot_natural_key):  # Expert 2 must come before expert 10.
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known and name in known:
            target, pattern = name, None
        routes.setdefault(target, Route(model, target, by_pattern.get(pattern or ""), {})).sources[name] = pattern
    return list(routes.values()), [conversion for conversion in conversions if conversion.was_used()]


def default_conversions(model: Any) -> list[Any]:
    """Return the weight conversions that transformers registers for the model's architecture."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def revert_conversions(model: Any, conversions: list[Any] | None, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert model tensors to their checkpoint names and shapes. `conversions=None` uses the default ones."""
    from transformers.core_model_loading import revert_weight_conversion

    clone: Any = clone_module(model, {}, _weight_conversions=conversions)
    return dict(revert_weight_conversion(clone, tensors))


def only_move_rows(conversions: Iterable[Any]) -> bool:
    """Return whether the conversions only stack, join, split or reorder tensors, and never transpose them."""
    operations = (operation for conversion in conversions for operation in getattr(conversion, "operations", ()))
    return all(type(operation).__name__ in _ROW_MOVES for operation in operations)


def remove_tied_weights(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict with only one tensor from each group of tied weights."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    return remove_tied_weights_from_state_dict(tensors, model)


def loading_rules(model: Any) -> tuple[dict[str, str], Iterable[str], Iterable[str]]:
    """Return the model's tied weight names, its regexes for optional tensors, and its regexes for ignored tensors."""
    optional, ignored = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected
    return model.all_tied_weights_keys, optional or (), ignored or ()


def float32_module_names(model: Any) -> list[str]:
    """Return the names of the modules that the model keeps in float32."""
    return [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]


def model_from_config(model_class: Any, config: Any) -> Any:
    """Build a model of a concrete class from its config. Only the Auto classes have a public `from_config`."""
    return model_class._from_config(config)


def saves_only_adapter(model: Any) -> bool:
    """Return whether the model got an adapter through transformers, so that `save_pretrained` writes only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def activate_experts(experts: Any, rows: Tensor) -> Any:
    """Apply an experts module's gate, or its activation if it has no gate, to the output of its first projection."""
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def normalize_experts(experts: Any, rows: Tensor, expert_ids: Tensor) -> Any:
    """Apply an experts module's output norm, if it has one. Row `i` belongs to the expert `expert_ids[i]`."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(rows, expert_ids) if has_norm else rows


@contextmanager
def wrap_trainer_validation(wrapper: Callable[..., None]) -> Iterator[None]:
    """Temporarily replace `Trainer`'s check of quantized models with `wrapper(original_check, model)`."""
    trainer: Any = import_module("transformers.trainer")
    original = trainer.validate_quantization_for_training
    trainer.validate_quantization_for_training = partial(wrapper, original)
    try:
        yield
    finally:
        trainer.validate_quantization_for_training = original


# peft


def is_lora_layer(layer: nn.Module) -> bool:
    """Return whether the layer is any of peft's LoRA wrappers."""
    return type(layer).__module__.startswith("peft.tuners.lora.")


def is_lora_linear(layer: nn.Module) -> bool:
    """Return whether the layer is exactly peft's LoRA `Linear`, and not a subclass or a quantized variant."""
    return (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")


def is_lora_variant(layer: nn.Module, adapter: str) -> bool:
    """Return whether the layer's adapter is a LoRA variant, such as DoRA."""
    return adapter in getattr(layer, "lora_variant", ())


def expert_lora_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Return A.T and scaling * B.T for a wrapper of stacked experts, so that the update is `x @ first @ second`.

    Their shapes are [experts, inputs, rank] and [experts, rank, outputs], whether or not the stack is transposed.
    """
    # peft stores A as [experts * rank, inputs] and B as [outputs, rank * experts].
    down = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return down.mT, up.mT * wrapper.scaling[adapter]
