"""Keeping the server's copy of the adapter current. Its prefix cache goes by name and path, so each is used once."""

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

_CLOSING_TIMEOUT = 5.0  # seconds


class ServedAdapter:
    def __init__(self, model: Any, client: Client, settings: VllmSettings) -> None:
        self._model, self._client, self._settings = model, client, settings
        self._folder = Path(settings.vllm_lora_dir or Path(settings.output_dir, "vllm-adapters")).absolute()
        self._prefix, self._count = f"elbowroom-{secrets.token_hex(4)}", 0
        self._names: list[str] = []  # that the server may have. The last is the current one
        self._tensors: dict[str, Tensor] = {}  # of that one, once it is loaded
        self._lock = threading.Lock()

    def sync(self) -> str:
        """Gives the name under which the server has the model's present adapter. If that fails, it raises."""
        state = peft.get_peft_model_state_dict(
            self._model, gathered(trainable(self._model)), str(active_adapter(self._model)), save_embedding_layers=False
        )
        prefix = "" if isinstance(self._model, peft.PeftModel) else "base_model.model."
        tensors = {prefix + name: each.detach().to("cpu", copy=True).contiguous() for name, each in state.items()}
        if self._tensors and all(torch.equal(each, self._tensors[name]) for name, each in tensors.items()):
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
        """The current version, unless the server has it: from a try whose answer was lost, or from another thread."""
        with self._lock:
            name = self._names[-1]
            if any(each["id"] == name for each in served_models(self._client)):
                return
            path = PurePosixPath(self._settings.vllm_server_lora_dir or self._folder.as_posix(), name)
            try:
                self._client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
            except ServerError as error:
                raise ServerError(
                    f"The adapter could not be loaded. {error} {self._advice(error)}", error.status
                ) from None

    def close(self) -> None:
        self._unload(list(self._names))
        self._tensors = {}
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _unload(self, names: list[str]) -> None:
        """One that fails is tried again with the next."""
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
        if error.status is None or error.status in (401, 403):
            return ""
        config = adapter_config(self._model)
        rank = max([config.r, *config.rank_pattern.values()])
        return (
            f"The server needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a --max-lora-rank of {rank} or more, "
            f"and to read {self._folder}. If it knows that folder by another path, set `vllm_server_lora_dir`."
        )


def served_models(client: Client) -> list[dict[str, Any]]:
    reply = client.request("/v1/models")
    models = reply.get("data") if isinstance(reply, dict) else None
    if (
        not models
        or not isinstance(models, list)
        or not all(isinstance(each, dict) and "id" in each for each in models)
    ):
        raise ServerError(f"{client.url}/v1/models did not list any model: {reply!r:.200}.")
    return models


def check_is_servable(model: Any) -> None:
    if not isinstance(adapter_config(model), peft.LoraConfig):
        raise InputError(
            "A stock vLLM server takes new weights only as a LoRA adapter, so `use_vllm` cannot train all weights. "
            "Give a LoRA `peft_config`."
        )
    others = [name for name in trainable(model) if not {"lora_A", "lora_B"} & set(name.split("."))]
    if others := [name for name in others if "lora_embedding_" not in name]:
        raise InputError(f"vLLM takes plain LoRA weights only, and {others[0]} is trained too.")
