"""Writing a LoRA adapter for vLLM to load."""

import copy
import secrets
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from safetensors.torch import save_file
from torch import Tensor

from ...config.settings import VllmSettings
from ...distributed.sharding import gathered
from ...model.architecture import active_adapter, adapter_config
from ...model.weights import trainable


class SharedFolder:
    """Where versions of the weights are written. vLLM's prefix cache goes by name and path, so each has new ones."""

    def __init__(self, settings: VllmSettings) -> None:
        self.path = Path(settings.vllm_lora_dir or Path(settings.output_dir, "vllm-adapters")).absolute()
        self._on_server = settings.vllm_server_lora_dir or self.path.as_posix()
        self._prefix, self._count = f"elbowroom-{secrets.token_hex(4)}", 0

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}-v{self._count}"

    def on_server(self, name: str) -> str:
        return str(PurePosixPath(self._on_server, name))

    def remove(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)

    def close(self) -> None:
        """Remove the folder itself, if nothing else is in it."""
        with suppress(OSError):
            self.path.rmdir()


def adapter_tensors(model: Any) -> dict[str, Tensor]:
    """Return a copy of the adapter on the host, with peft's names. All ranks of a sharded model call it."""
    state = peft.get_peft_model_state_dict(
        model, gathered(trainable(model)), str(active_adapter(model)), save_embedding_layers=False
    )
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    return {prefix + key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()}


def are_equal(tensors: dict[str, Tensor], earlier: dict[str, Tensor]) -> bool:
    return bool(earlier) and all(torch.equal(tensor, earlier[name]) for name, tensor in tensors.items())


def write_adapter(folder: Path, model: Any, tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True)
    copy.deepcopy(adapter_config(model)).save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def largest_rank(model: Any) -> int:
    config = adapter_config(model)
    return int(max([config.r, *config.rank_pattern.values()]))


def expert_factors(model: Any) -> set[str]:
    """Return the names of LoRA's factors on stacked experts."""
    wrappers = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, ParamWrapper))
    return {name for name in trainable(model) if name.startswith(wrappers)}


def adapter_obstacle(model: Any) -> str | None:
    """Return why what trains cannot go to vLLM as an adapter, if it cannot."""
    if not isinstance(adapter_config(model), peft.LoraConfig):
        return "this run has no LoRA adapter"
    others = (name for name in trainable(model) if not {"lora_A", "lora_B"} & set(name.split(".")))
    return next((f"{name} trains beside LoRA" for name in others if "lora_embedding_" not in name), None)
