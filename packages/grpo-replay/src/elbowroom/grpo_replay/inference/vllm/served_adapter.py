"""Keeping a server's copy of the adapter current."""

import logging
import threading
from typing import Any

from torch import Tensor

from ...errors import ServerError
from .adapter import SharedFolder, adapter_tensors, are_equal, expert_factors, largest_rank, write_adapter
from .client import Client, is_transient, served_models

logger = logging.getLogger(__name__)

_CLOSING_TIMEOUT = 5.0  # This is in seconds.


class ServedAdapter:
    """Writes each version of the adapter to a folder, and has the server load it."""

    def __init__(self, model: Any, client: Client, folder: SharedFolder) -> None:
        self._model, self._client, self._folder = model, client, folder
        self._names: list[str] = []  # The server may have these. The last is the current version.
        self._tensors: dict[str, Tensor] = {}  # These are the current version's, once it is loaded.
        self._lock = threading.Lock()

    def sync(self) -> None:
        """Upload the adapter if it has changed. Raise `ServerError` on failure."""
        if are_equal(tensors := adapter_tensors(self._model), self._tensors):
            return
        self._names.append(name := self._folder.new_name())
        self._tensors = {}
        write_adapter(self._folder.path / name, self._model, tensors)
        self._client.retrying(self._load)
        self._tensors = tensors
        self._unload(self._names[:-1])

    def complete(self, body: dict[str, Any]) -> Any:
        """Send one request to the current version, and return the reply."""
        try:
            return self._client.complete(self._names[-1], body)
        except ServerError as error:
            if error.status != 404:
                raise
        self._load()  # The server has restarted.
        return self._client.complete(self._names[-1], body)

    def close(self) -> None:
        """Unload every version from the server, and delete their files."""
        self._unload(list(self._names))
        self._tensors = {}
        self._folder.close()

    def _load(self) -> None:
        """Load the current version, unless the server has it from another thread or from a try with no answer."""
        with self._lock:
            name = self._names[-1]
            if any(served["id"] == name for served in served_models(self._client)):
                return
            body = {"lora_name": name, "lora_path": self._folder.on_server(name)}
            stacked = {"is_3d_lora_weight": True} if expert_factors(self._model) else {}
            try:
                self._client.request("/v1/load_lora_adapter", body | stacked)
            except ServerError as error:
                message = f"The adapter could not be loaded. {error} {self._advice(error)}"
                raise ServerError(message, error.status) from None

    def _unload(self, names: list[str]) -> None:
        """Unload these versions and delete their files. One that fails for now is tried again with the next version."""
        for name in names:
            self._folder.remove(name)
            try:
                self._client.request("/v1/unload_lora_adapter", {"lora_name": name}, _CLOSING_TIMEOUT)
            except ServerError as error:
                if is_transient(error):
                    logger.warning("The adapter %s could not be unloaded. %s", name, error)
                    continue
            self._names.remove(name)

    def _advice(self, error: ServerError) -> str:
        """Return what the server needs to load adapters, unless the error is one of connection or authorization."""
        if error.status is None or error.status in (401, 403):
            return ""
        rank = largest_rank(self._model)
        return (
            f"The server needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a --max-lora-rank of {rank} or more, "
            f"one API server, and to read {self._folder.path}. If it knows that folder by another path, set "
            "`vllm_server_lora_dir`."
        )
