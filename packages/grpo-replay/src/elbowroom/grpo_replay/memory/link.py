"""The link that streamed weights cross: its measured rate, and the bytes that a step sends over it."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from ..config.settings import MemorySettings
from ..config.sizes import byte_count
from ..model.hardware import Hardware
from ..model.loading.spec import ModelSpec
from ..model.private_api import optional_file
from ..types import Metrics
from .siblings import import_sibling
from .weight_loader import offload_folder


def measure_link(source: ModelSpec | nn.Module, settings: MemorySettings, hardware: Hardware) -> float | None:
    """Return the bytes a second at which streamed weights would arrive. Every rank must call it.

    It is None if the run cannot stream, or if a CPU would find all weights in the page cache.
    """
    option = "memory_budget" if settings.memory_budget is not None else "weight_budget"
    if getattr(settings, option) is None or os.name != "posix":
        return None
    rates, place = (import_sibling(f"offload_weights.tiers.{name}", f"`{option}`") for name in ("rates", "place"))
    budget, is_gpu = byte_count(option, getattr(settings, option)), hardware.device.type == "cuda"
    rate = rates.gpu_link_rate(hardware.device) if is_gpu else math.inf
    # Beside a draft, nearly all weights are streamed. A CPU's budget takes from the page cache too.
    stored, free = _stored_bytes(source), place.available_host_memory() or psutil.virtual_memory().available
    if stored + (0 if is_gpu else min(budget, stored)) > free:
        rate = min(rate, rates.disk_rate(_checkpoint_file(source) or Path(offload_folder(settings)).expanduser()))
    rate = min(hardware.ranks.gather(rate))
    # Rounding makes it unlikely that noise in the measurement changes a plan.
    return None if rate == math.inf else 2.0 ** round(math.log2(rate))


def _stored_bytes(source: ModelSpec | nn.Module) -> int:
    if not isinstance(source, ModelSpec):
        return sum(weight.nbytes for weight in source.parameters())
    count = sum(weight.numel() for weight in source.meta_model().parameters())
    return count * (1 if source.quantization else int((source.config.dtype or torch.float32).itemsize))


def _checkpoint_file(source: ModelSpec | nn.Module) -> Path | None:
    """Return a file that weights would be streamed from, if one is on this machine already."""
    if not isinstance(source, ModelSpec) or source.quantization:
        return None
    config = optional_file(source.name, "config.json", source.hub_options)
    return config and max(config.parent.glob("*.safetensors"), key=lambda path: path.stat().st_size, default=None)


class LinkMeter:
    """Counts what crosses the link on this rank. `offloader` is the run's `OffloadActivations`, or None.

    Attributes:
        decoding: The engine adds its sampled "tokens" here, and the "sweeps" that rows took for them.
    """

    def __init__(self, offloader: Any, is_speculating: bool) -> None:
        self.decoding: Counter[str] = Counter()
        self._offloader, self._is_speculating, self._handles = offloader, is_speculating, list[Any]()

    def follow(self, model: nn.Module) -> None:
        """Count a model's streamed weights and gradients too, if it has any."""
        if any(hasattr(weight, "is_streamed") for weight in model.parameters()):
            self._handles += filter(None, [import_sibling("offload_weights", "Streaming").streaming_handle(model)])

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """Count what this thread loads inside as the rollout's. All else is the update's."""
        with ExitStack() as labels:
            for handle in self._handles:
                labels.enter_context(handle.counting_as("rollout"))
            yield

    def totals(self) -> Counter[str]:
        totals = Counter(tokens=self.decoding["tokens"], sweeps=self.decoding["sweeps"])
        for handle in self._handles:
            totals.update(rollout=handle.stats.link_bytes["rollout"], update=handle.stats.link_bytes[""])
        if self._offloader is not None:  # Activations leave, and come back.
            totals.update(update=2 * self._offloader.stats.offloaded_bytes)
        return totals

    def metrics_since(self, earlier: Counter[str]) -> Metrics:
        """Return the metrics of the time since `totals` gave `earlier`. A run that moves nothing has none."""
        counts, metrics = self.totals() - earlier, Metrics()
        if self._handles or self._offloader is not None:
            metrics |= {f"link/{phase}_bytes": counts[phase] for phase in ("rollout", "update")}
        if counts["sweeps"] and (self._handles or self._is_speculating):
            metrics["rollout/tokens_per_sweep"] = counts["tokens"] / counts["sweeps"]
        return metrics
