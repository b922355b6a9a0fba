"""Keeping a server's whole weights current, through the routes that VLLM_SERVER_DEV_MODE=1 turns on."""

from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...config.settings import VllmSettings
from ...errors import ServerError
from ...model.policy import Policy
from .adapter import SharedFolder
from .client import Client
from .nccl import NcclSender
from .whole_weights import WholeWeights

_SHARD_BYTES = 64 * 2**20  # A file is written once this much is waiting, so that little is held.


class ServedWeights:
    """Replaces the weights of the server's model `name`. Rank 0 sends them, and all ranks call `sync` together.

    They go over NCCL if both sides can do that, and otherwise through a folder. `config` is the server's.
    """

    def __init__(
        self, policy: Policy, client: Client, name: str, config: dict[str, Any], settings: VllmSettings
    ) -> None:
        self._client, self._name, self._folder = client, name, SharedFolder(settings)
        self._ranks, self._version = policy.hardware.ranks, ""
        self._weights = WholeWeights(policy, getattr(torch, config["model_config"]["dtype"].removeprefix("torch.")))
        takes_nccl = (config.get("weight_transfer_config") or {}).get("backend") == "nccl"
        can_send = policy.device.type == "cuda" and find_spec("vllm") is not None
        self._nccl = NcclSender(client, policy.device, settings.vllm_group_port) if takes_nccl and can_send else None

    def sync(self) -> None:
        """Send the weights if they have changed. Raise `ServerError` on failure."""
        if not self._weights.have_changed():
            return
        tensors = iter(self._weights)

        def send() -> str | None:
            try:
                return self._send(tensors) if self._ranks.index == 0 else None
            finally:
                if self._ranks.is_sharded:  # Each tensor is gathered from all ranks, even after a failure.
                    deque(tensors, maxlen=0)

        try:
            self._ranks.gather(None)  # No rank is still sampling from the last weights.
            self._version = self._ranks.gather_results(send)[0] or ""
        except BaseException:
            self._weights.forget()
            raise

    def complete(self, body: dict[str, Any]) -> Any:
        """Send one request, and return the reply. A restarted server would answer it from its own checkpoint."""
        reply = self._client.complete(self._name, body)
        if self._client.request("/weight_info").get("weight_version") != self._version:
            raise ServerError(
                "The server no longer has this run's weights. It has restarted, or another run is using it.", 409
            )
        return reply

    def close(self) -> None:
        """The server keeps the weights that it has."""
        self._weights.forget()
        self._folder.close()

    def _send(self, tensors: Iterable[tuple[str, Tensor]]) -> str:
        version, client = self._folder.new_name(), self._client
        if self._nccl is None:
            self._send_files(version, tensors)
        else:
            self._nccl.send(self._weights.outline(), tensors)
        client.retrying(self._reset_prefix_cache)
        client.retrying(lambda: client.request("/update_weight_version", {"new_version": version}))
        return version

    def _send_files(self, version: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": self._folder.on_server(version)}}
        try:
            _write_shards(self._folder.path / version, tensors)
            self._client.retrying(lambda: self._client.request("/collective_rpc", body))
        except ServerError as error:
            raise ServerError(
                f"The weights could not be loaded. {error} The server has to read {self._folder.path}. If it knows "
                "that folder by another path, set `vllm_server_lora_dir`.",
                error.status,
            ) from None
        finally:
            self._folder.remove(version)

    def _reset_prefix_cache(self) -> None:
        if not self._client.request("/reset_prefix_cache", {}).get("success"):
            raise ServerError("The server could not empty its prefix cache, as it is busy with other requests.")


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write safetensors files with no index. vLLM then reads all that are in the folder."""
    folder.mkdir(parents=True)
    waiting: dict[str, Tensor] = {}
    size = 0
    for number, (name, tensor) in enumerate(tensors):
        waiting[name], size = tensor.to("cpu", copy=True), size + tensor.nbytes
        if size >= _SHARD_BYTES:
            save_file(waiting, folder / f"model-{number:07}.safetensors", {"format": "pt"})
            waiting, size = {}, 0
    if waiting:
        save_file(waiting, folder / "model-rest.safetensors", {"format": "pt"})
