"""The policy as vLLM loads a checkpoint: whole weights under their stored names, with any LoRA added to them."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor

from ...distributed.sharding import gathered
from ...model.architecture import active_adapter, adapter_config, is_quantized, unwrapped
from ...model.policy import Policy
from ...model.private_api import in_checkpoint_layout
from ...model.weights import trainable
from .adapter import expert_factors

logger = logging.getLogger(__name__)


def whole_weights_obstacle(policy: Policy) -> str | None:
    """Return why the policy cannot go to vLLM as whole weights, if it cannot."""
    config = adapter_config(policy.model)
    if is_quantized(policy.model):
        return "the model is quantized"
    if config is None:
        return None
    if not isinstance(config, peft.LoraConfig) or config.use_dora or config.lora_bias or config.trainable_token_indices:
        return "the adapter is not plain LoRA"
    if policy.hardware.ranks.is_sharded and expert_factors(policy.model):
        return "`fsdp` shards LoRA on stacked experts"
    return None


class WholeWeights:
    """Makes one tensor at a time, in `dtype` unless it is a vector. All ranks of a sharded model iterate together."""

    def __init__(self, policy: Policy, dtype: torch.dtype) -> None:
        self._policy, self._dtype, self._adapter = policy, dtype, active_adapter(policy.model)
        self._sent: tuple[int, Tensor] | None = None
        if self._adapter is not None and dtype.itemsize < 4:
            logger.warning(
                "vLLM gets LoRA merged into %s weights, which rounds away most of a small update, so it samples from a "
                "policy that lags. Plain LoRA on a server with `--enable-lora` has no such loss.",
                str(dtype).removeprefix("torch."),
            )

    def have_changed(self) -> bool:
        """Tell whether the weights differ from those at the last call, or `forget` has been called since.

        A schedule-free optimiser changes them without a new version, so the smallest one is compared too.
        """
        smallest = min(trainable(self._policy.model).values(), key=Tensor.numel, default=torch.empty(0))
        earlier, self._sent = self._sent, (self._policy.version, gathered(smallest).detach().to("cpu", copy=True))
        return earlier is None or earlier[0] != self._sent[0] or not torch.equal(earlier[1], self._sent[1])

    def forget(self) -> None:
        self._sent = None

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        layers = self._lora_layers()
        for name, weight in self._weights():
            values = self._on_device(weight)
            for layer in layers.get(id(weight), ()):
                values = self._change(layer).add_(values)
            yield from self._as_stored(name, values, weight.dtype)

    def outline(self) -> list[tuple[str, Tensor]]:
        """Return what iterating would give, as meta tensors."""
        like = ((name, torch.empty(w.shape, dtype=w.dtype, device="meta")) for name, w in self._weights())
        return [part for name, values in like for part in self._as_stored(name, values, values.dtype)]

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights and stored buffers by their names without the adapter. One that is tied comes once."""
        seen = set()
        for name, weight in unwrapped(self._policy.model).state_dict(keep_vars=True).items():
            parts = name.replace(f".modules_to_save.{self._adapter}.", ".").split(".")
            is_adapters = any(
                part.startswith("lora_") or part in ("modules_to_save", "original_module") for part in parts
            )
            if not is_adapters and id(weight) not in seen:
                seen.add(id(weight))
                yield ".".join(part for part in parts if part != "base_layer"), weight

    def _lora_layers(self) -> dict[int, list[Any]]:
        """Return the active adapter's layers, by the id of the weight that each changes."""
        layers = defaultdict(list)
        for layer in self._policy.model.modules():
            if isinstance(layer, LoraLayer) and self._adapter in layer.scaling:
                weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
                layers[id(weight)].append(layer)
        return layers

    @torch.no_grad()
    def _change(self, layer: Any) -> Tensor:
        """Return what a LoRA layer adds to its weight. peft's own method cannot take sharded factors."""
        name = self._adapter
        if isinstance(layer, ParamWrapper):
            return self._on_device(layer.get_delta_weight(name)).float()
        is_embedding = name in layer.lora_embedding_A
        up = layer.lora_embedding_B[name] if is_embedding else layer.lora_B[name].weight
        down = layer.lora_embedding_A[name] if is_embedding else layer.lora_A[name].weight
        change = self._on_device(up).float().flatten(1) @ self._on_device(down).float().flatten(1)
        is_transposed = is_embedding or getattr(layer, "fan_in_fan_out", False)
        scaled: Tensor = (change.T if is_transposed else change).mul_(layer.scaling[name])
        return scaled.reshape(layer.get_base_layer().weight.shape)

    def _on_device(self, weight: Any) -> Tensor:
        whole: Tensor = weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach()
        return whole.to(self._policy.device, copy=hasattr(weight, "is_streamed"))

    def _as_stored(self, name: str, values: Tensor, own_dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        # vLLM keeps some vectors in float32, such as a router's bias.
        values = values.to(self._dtype if values.dim() > 1 and values.is_floating_point() else own_dtype)
        for stored, part in in_checkpoint_layout(unwrapped(self._policy.model), {name: values}).items():
            yield stored, part.contiguous()
