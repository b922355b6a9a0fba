"""Faster forwards for a model's layers during a rollout, where weights are constant and a step has few rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from ..model.forward.linear import LinearForward, LoraForward, is_bare_linear, plain_adapter
from ..model.policy import Policy
from ..model.private_api import has_hooks
from .experts import streamed_experts_forwards

_FEWEST_WEIGHTS = 2**22  # A smaller model does not pay for loading numba.

Forward = Callable[..., Tensor]


def suits_cpu_kernels(model: nn.Module) -> bool:
    """Tell whether a model on a CPU would gain from our compiled kernels."""
    return sum(weight.numel() for weight in model.parameters()) >= _FEWEST_WEIGHTS and find_spec("numba") is not None


class FastLayers:
    """Sets a policy up for rollouts. `cpu_kernels` is as for `LocalEngine`.

    Attributes:
        cpu_kernels: Whether the compiled kernels are in use.
        streams_weights: Whether any weight is not resident.
    """

    def __init__(self, policy: Policy, cpu_kernels: bool | None) -> None:
        self._policy, model = policy, policy.model
        is_wanted = suits_cpu_kernels(model) if cpu_kernels is None else cpu_kernels
        self.cpu_kernels = policy.device.type == "cpu" and is_wanted
        self.streams_weights = any(hasattr(weight, "is_streamed") for weight in model.parameters())
        self._is_on = not policy.hardware.ranks.is_sharded  # Otherwise the layers would keep a shard as their weight.
        norms = ((norm, _norm_offset(norm)) for norm in model.modules() if self._is_on and _is_rms_norm(norm))
        self._norm_offsets = {norm: offset for norm, offset in norms if offset is not None}
        self._same_input: list[list[nn.Module]] = []

    @contextmanager
    def running(self, has_state: bool) -> Iterator[None]:
        """Set the model up to decode with our attention. Inside, its weights must not change."""
        policy, hardware = self._policy, self._policy.hardware
        # Inference mode saves a tenth of a CPU token's time. Autocast does not cache weights in it, and a
        # recurrent layer could keep a tensor from it that training then fails on.
        is_plain = self._is_on and not (has_state or hardware.mixed_dtype)
        with (
            torch.inference_mode() if is_plain else torch.no_grad(),
            # Any thread that leaves autocast empties its cache, so a CUDA graph must not read weights from there.
            hardware.autocast(caches=not self._is_on or policy.device.type != "cuda"),
            policy.running(training=False, shared=True, forwards=self._forwards() if self._is_on else ()),
        ):
            yield

    @contextmanager
    def noting_inputs(self) -> Iterator[None]:
        """Learn from one forward pass which LoRA layers read the same tensor, as the query, key and value do."""
        calls: list[tuple[nn.Module, Tensor]] = []
        with ExitStack() as hooks:
            for layer in self._policy.model.modules():
                if type(layer) is lora.Linear:
                    hook = layer.register_forward_pre_hook(lambda layer, args: calls.extend((layer, x) for x in args))
                    hooks.enter_context(hook)
            yield
        readers = defaultdict(list)
        for layer, x in calls:
            readers[id(x)].append(layer)
        self._same_input = list(readers.values())

    def _forwards(self) -> Iterator[tuple[nn.Module, Forward]]:
        # Where a layer has a forward of its own, another tool has replaced it.
        layers = [layer for layer in self._policy.model.modules() if "forward" not in vars(layer)]
        adapters = {layer: name for layer in layers if type(layer) is lora.Linear and (name := plain_adapter(layer))}
        in_adapters = {part[name] for layer, name in adapters.items() for part in (layer.lora_A, layer.lora_B)}
        layers = [layer for layer in layers if layer not in in_adapters]
        norms = {norm: _RmsNorm(norm, self._norm_offsets[norm]) for norm in layers if norm in self._norm_offsets}
        forwards: dict[nn.Module, Forward] = {**norms}
        if self._policy.device.type == "cuda" and (dtype := self._policy.hardware.mixed_dtype):
            for group in self._same_input:
                forwards.update(_stacked_lora({layer: adapters[layer] for layer in group if layer in adapters}, dtype))
            for layer in layers:
                if type(layer) is nn.Linear and layer.weight.requires_grad:
                    forwards[layer] = partial(F.linear, weight=layer.weight.to(dtype), bias=layer.bias)
        elif self.cpu_kernels and not self._policy.hardware.mixed_dtype:
            forwards.update(_few_rows_forwards(layers, adapters, norms))
        if self.streams_weights:
            forwards.update(streamed_experts_forwards(self._policy.model))
        yield from forwards.items()


def _few_rows_forwards(
    layers: Sequence[Any], adapters: dict[Any, str], norms: "dict[Any, _RmsNorm]"
) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield the layers that the CPU's kernels take. A LoRA layer's adapter is added in the same call as its base."""
    from .kernels.cpu_elementwise import FewRowsNorm, silu
    from .kernels.cpu_products import FewRowsLinear, suits

    for layer in layers:
        if layer in norms and layer.weight.dtype == torch.float32 and norms[layer].epsilon:
            yield layer, FewRowsNorm(norms[layer], norms[layer].weight, norms[layer].epsilon)
        elif type(layer) in (nn.SiLU, SiLUActivation) and not getattr(layer, "inplace", False):
            yield layer, silu
        elif type(layer) is nn.Linear and suits(layer.weight, layer.bias):
            yield layer, FewRowsLinear(LinearForward(layer), layer.weight, layer.bias)
        elif (name := adapters.get(layer)) and is_bare_linear(base := layer.base_layer):
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            if suits(base.weight, base.bias, down, up):
                adapter = down, up, layer.scaling[name]
                yield layer, FewRowsLinear(LoraForward(layer, name), base.weight, base.bias, adapter)


def _stacked_lora(adapters: dict[Any, str], dtype: torch.dtype) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield forwards for LoRA layers that read one tensor. Their first products are one, and weights are cast once."""
    if not adapters:
        return
    downs = [layer.lora_A[name].weight for layer, name in adapters.items()]
    low_rank, end = _SharedProduct(torch.cat(downs).to(dtype), len(downs)), 0
    for (layer, name), down in zip(adapters.items(), downs, strict=True):
        columns = slice(end, end := end + len(down))
        up = layer.lora_B[name].weight.to(dtype).t()
        yield layer, partial(_lora_forward, layer, low_rank, columns, up, layer.scaling[name])


class _SharedProduct:
    """Multiplies by a weight once for all of the `readers` that pass the same tensor."""

    def __init__(self, weight: Tensor, readers: int) -> None:
        self._weight, self._readers = weight, readers
        self._latest: list[tuple[Tensor, Tensor]] = []  # It has the input and the product for each reader to come.

    def __call__(self, x: Tensor) -> Tensor:
        if not self._latest or self._latest[0][0] is not x:
            self._latest = [(x, F.linear(x.reshape(-1, x.shape[-1]), self._weight))] * self._readers
        return self._latest.pop()[1]


def _lora_forward(
    layer: Any, low_rank: _SharedProduct, columns: slice, up: Tensor, scaling: float, x: Tensor
) -> Tensor:
    base: Tensor = layer.base_layer(x)
    rows, by_rank = base.reshape(-1, base.shape[-1]), low_rank(x)[:, columns]
    in_place = base.dtype == up.dtype and not has_hooks(layer.base_layer)  # A hook may have kept the output.
    return (
        (Tensor.addmm_ if in_place else torch.addmm)(rows, by_rank, up, alpha=scaling).to(base.dtype).view(base.shape)
    )


def _is_rms_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return type(module).__name__.endswith("RMSNorm") and type(weight) is nn.Parameter and weight.dim() == 1


def _epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


@torch.no_grad()
def _norm_offset(norm: Any) -> float | None:
    """Return what a norm adds to its weight, which is 1 in Gemma. Return None if it is not a plain RMS norm."""
    # The second row is small enough for epsilon to matter.
    x = torch.linspace(-1, 2, len(norm.weight), device=norm.weight.device).to(norm.weight.dtype)
    x = torch.stack([x, x / 1000])[None]
    try:
        expected, tolerance = norm.forward(x), 4 * torch.finfo(x.dtype).eps
        for offset in (0.0, 1.0):
            got = _RmsNorm(norm, offset)(x)
            if got.dtype == expected.dtype and torch.allclose(got, expected, rtol=tolerance, atol=tolerance / 100):
                return offset
    except (TypeError, RuntimeError):  # It takes a gate too, or has another shape.
        pass
    return None


class _RmsNorm:
    """The forward of an RMS norm as PyTorch's own operator, which a GPU runs as one kernel."""

    def __init__(self, norm: Any, offset: float) -> None:
        self._norm, self.epsilon, self._device = norm, _epsilon(norm), norm.weight.device.type
        self.weight = norm.weight.float() + offset if offset else norm.weight

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or x.dtype != self._norm.weight.dtype:
            output: Tensor = type(self._norm).forward(self._norm, x, *args, **kwargs)
            return output
        if x.dtype == self.weight.dtype == torch.float32:
            return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)
        with torch.autocast(self._device, enabled=False):
            return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.epsilon).to(x.dtype)
