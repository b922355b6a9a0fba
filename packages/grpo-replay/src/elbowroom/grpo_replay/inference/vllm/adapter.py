"""Keeping the server's copy of the adapter current."""

import contextlib
import copy
import logging
import secrets
import shutil
import threading
from pathlib import Path, PurePosixPath
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor

from ...config.settings import VllmSettings
from ...distributed.sharding import gathered
from ...errors import InputError, ServerError
from ...model.architecture import active_adapter, adapter_config
from ...model.weights import trainable
from .client import Client, is_transient

logger = logging.getLogger(__name__)

_CLOSING_TIMEOUT = 5.0  # This is in seconds.


class ServedAdapter:
    """Writes each version of the adapter to a folder, and has the server load it.

    The server's prefix cache goes by name and path, so each version gets new ones.
    """

    def __init__(self, model: Any, client: Client, settings: VllmSettings) -> None:
        self._model, self._client, self._settings = model, client, settings
        self._folder = Path(settings.vllm_lora_dir or Path(settings.output_dir, "vllm-adapters")).absolute()
        self._prefix, self._count = f"elbowroom-{secrets.token_hex(4)}", 0
        self._names: list[str] = []  # The server may have these. The last is the current version.
        self._tensors: dict[str, Tensor] = {}  # These are the current version's, once it is loaded.
        self._lock = threading.Lock()

    def sync(self) -> str:
        """Upload the adapter if it has changed, and return its name on the server. Raise `ServerError` on failure."""
        state = peft.get_peft_model_state_dict(
            self._model, gathered(trainable(self._model)), str(active_adapter(self._model)), save_embedding_layers=False
        )
        prefix = "" if isinstance(self._model, peft.PeftModel) else "base_model.model."
        tensors = {prefix + key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}
        if self._tensors and all(torch.equal(tensor, self._tensors[name]) for name, tensor in tensors.items()):
            return self._names[-1]
        self._count += 1
        self._names.append(name := f"{self._prefix}-v{self._count}")
        self._tensors = {}
        (folder := self._folder / name).mkdir(parents=True)
        copy.deepcopy(adapter_config(self._model)).save_pretrained(str(folder))
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        self._client.retrying(self.load)
        self._tensors = tensors
        self._unload(self._names[:-1])
        return name

    def load(self) -> None:
        """Load the current version, unless the server has it from another thread or from a try with no answer."""
        with self._lock:
            name = self._names[-1]
            if any(served["id"] == name for served in served_models(self._client)):
                return
            path = PurePosixPath(self._settings.vllm_server_lora_dir or self._folder.as_posix(), name)
            try:
                self._client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
            except ServerError as error:
                message = f"The adapter could not be loaded. {error} {self._advice(error)}"
                raise ServerError(message, error.status) from None

    def close(self) -> None:
        """Unload every version from the server, and delete their files."""
        self._unload(list(self._names))
        self._tensors = {}
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _unload(self, names: list[str]) -> None:
        """Unload these versions and delete their files. One that fails for now is tried again with the next version."""
        for name in names:
            shutil.rmtree(self._folder / name, ignore_errors=True)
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
        config = adapter_config(self._model)
        rank = max([config.r, *config.rank_pattern.values()])
        return (
            f"The server needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a --max-lora-rank of {rank} or more, "
            f"and to read {self._folder}. If it knows that folder by another path, set `vllm_server_lora_dir`."
        )


def served_models(client: Client) -> list[dict[str, Any]]:
    """Return the base models and adapters that the server lists."""
    reply = client.request("/v1/models")
    models = reply.get("data") if isinstance(reply, dict) else None
    if models and isinstance(models, list) and all(isinstance(model, dict) and "id" in model for model in models):
        return models
    raise ServerError(f"{client.url}/v1/models did not list any model: {reply!r:.200}.")


def check_is_servable(model: Any) -> None:
    """Raise an `InputError` unless all that trains is plain LoRA, which is all that a stock server can load."""
    if not isinstance(adapter_config(model), peft.LoraConfig):
        raise InputError(
            "A stock vLLM server takes new weights only as a LoRA adapter, so `use_vllm` cannot train all weights. "
            "Give a LoRA `peft_config`."
        )
    others = [name for name in trainable(model) if not {"lora_A", "lora_B"} & set(name.split("."))]
    if others := [name for name in others if "lora_embedding_" not in name]:
        raise InputError(f"vLLM takes plain LoRA weights only, and {others[0]} is trained too.")
