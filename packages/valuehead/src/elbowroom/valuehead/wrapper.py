"""`PreTrainedModelWrapper`: a transformers model with more modules beside it, which loads and saves as one."""

import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import adapters
from .backbone import bare, frozen_base, is_peft, last_hidden_state
from .checkpoint.head import StoredHead, write_head
from .checkpoint.hub import upload
from .checkpoint.loading import load
from .checkpoint.saving import staged

logger = logging.getLogger("elbowroom.valuehead")

_BACKBONE = "pretrained_model."
_FROM_THE_BACKBONE = {
    *("device", "dtype", "main_input_name", "prepare_inputs_for_generation", "tie_weights"),
    *("get_input_embeddings", "get_output_embeddings", "enable_input_require_grads", "disable_input_require_grads"),
}
_CHECKPOINTING = {"{}_checkpointing_enable", "{}_checkpointing_disable", "is_{}_checkpointing"}


class PreTrainedModelWrapper(nn.Module):
    transformers_parent_class: ClassVar[Any] = None
    supported_args: ClassVar[tuple[str, ...]] = ()  # keywords of `from_pretrained` that go to the constructor

    def __init__(
        self,
        pretrained_model: Any,
        score_module: nn.Module | None = None,
        supports_rm_adapter: bool = False,
        rm_adapter_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(kwargs.keys() - set(self.supported_args)):
            raise TypeError(f"`{unknown[0]}` is not an option of the wrapper, and the model is loaded already.")
        self.pretrained_model: Any = pretrained_model
        self.config, self.is_peft_model = pretrained_model.config, is_peft(pretrained_model)
        self.is_loaded_in_8bit = getattr(pretrained_model, "is_loaded_in_8bit", False)
        self.is_loaded_in_4bit = getattr(pretrained_model, "is_loaded_in_4bit", False)
        self.is_sequential_parallel = len(set(getattr(pretrained_model, "hf_device_map", {}).values())) > 1
        self.supports_rm_adapter, self.rm_adapter_name = supports_rm_adapter, rm_adapter_name
        if score_module is not None:
            self.score = score_module.to(self._output_device())
        self._options = kwargs
        self.register_state_dict_post_hook(_after_state_dict)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Self:
        """From a name on the hub, a folder, a model or a peft model. What is loaded or added here is in eval mode.

        It takes `peft_config`, `is_trainable`, `reward_adapter`, `reward_adapter_name` and the head's options. The rest
        go to transformers.
        """
        given, head = pretrained_model_name_or_path, None
        peft_config, is_trainable = kwargs.pop("peft_config", None), kwargs.pop("is_trainable", False)
        reward, reward_name = kwargs.pop("reward_adapter", None), kwargs.pop("reward_adapter_name", "reward_adapter")
        own = {name: kwargs.pop(name) for name in cls.supported_args if name in kwargs}
        kbit_options = {name: kwargs.pop(name) for name in adapters.KBIT_OPTIONS if name in kwargs}
        for old, new in (("torch_dtype", "dtype"), ("use_auth_token", "token")):
            if (value := kwargs.pop(old, None)) is not None:
                kwargs.setdefault(new, value)
        if peft_config is not None:
            adapters.check_config(peft_config)
        if not isinstance(reward, str | os.PathLike | None):
            raise ValueError(f"`reward_adapter` must be a folder or a name on the hub, not a {type(reward).__name__}.")

        if isinstance(given, str | os.PathLike):
            model, head = load(cls.transformers_parent_class, given, model_args, kwargs, is_trainable)
        elif isinstance(bare(given), PreTrainedModel):
            model = given
            if ignored := sorted(name for name, value in kwargs.items() if name != "token" and value is not None):
                logger.warning("The model is loaded already, so %s has no effect.", ", ".join(ignored))
        else:
            raise ValueError(
                f"Give a name, a folder, a transformers model or a peft model, not a {type(given).__name__}."
            )
        cls._check_backbone(model)
        if is_peft(model):
            adapters.check_config(model.active_peft_config)
            if peft_config is not None:
                logger.warning("The model has an adapter already, so `peft_config` has no effect.")
        elif peft_config is not None:
            model = adapters.adapt(model, peft_config, kbit_options)
        if reward is not None:
            if not is_peft(model):
                raise ValueError("A `reward_adapter` needs a peft model. Give a `peft_config` too.")
            score = adapters.load_reward_adapter(model, reward, reward_name, kwargs.get("token"))
            own |= {"score_module": score, "supports_rm_adapter": True, "rm_adapter_name": reward_name}

        wrapper = cls(model, **(head.options if head else {}) | own)
        wrapper.training = False
        for module in wrapper._own_modules().values():
            module.eval()
        if head is not None:
            wrapper._check_head(head)
        wrapper.post_init(state_dict=dict(head.tensors) if head else {})
        return wrapper

    def post_init(self, state_dict: dict[str, Tensor]) -> None:
        """The last step of `from_pretrained`. It takes what was stored beside the backbone."""
        self.load_state_dict(state_dict, strict=False)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        """The backbone or its adapter as transformers or peft saves it, and the head in a file of its own."""
        if kwargs.pop("push_to_hub", False):
            raise TypeError("`save_pretrained` does not upload. Call `push_to_hub`.")
        if kwargs.get("variant"):
            raise TypeError("A `variant` would share its folder's value head. Save it to a folder of its own.")
        given = self.state_dict() if state_dict is None else state_dict
        state = {key.replace("_orig_mod.", "").removeprefix(_BACKBONE): each for key, each in given.items()}
        own, wanted = tuple(f"{name}." for name in self._own_modules()), self._own_state()
        if missing := sorted(wanted.keys() - state.keys()):
            raise ValueError(f"`state_dict` lacks {missing[0]}.")
        head = {key: state[key] for key in wanted}
        if self.supports_rm_adapter:  # it is frozen, and would be saved without its score layer
            others = [name for name in self.pretrained_model.peft_config if name != self.rm_adapter_name]
            kwargs.setdefault("selected_adapters", others)
        # TRL's state dict for a peft model has only the head, and peft may want a frozen embedding that ours lacks.
        backbone = {key: each for key, each in state.items() if not key.startswith(own)} or None
        backbone = None if self.is_peft_model and state_dict is None else backbone
        with staged(Path(save_directory)) as folder:
            self.pretrained_model.save_pretrained(
                folder, is_main_process=is_main_process, state_dict=backbone, **kwargs
            )
            for config in [*folder.glob("config.json"), *folder.rglob("adapter_config.json")] if head else ():
                write_head(config.parent, head, self._stored_options())

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str | None = None,
        commit_description: str | None = None,
        private: bool | None = None,
        token: str | bool | None = None,
        use_auth_token: str | bool | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        max_shard_size: int | str | None = None,
        safe_serialization: bool = True,
    ) -> Any:
        """Upload what `save_pretrained` writes, in one commit. That is always safetensors."""
        if token is not None and use_auth_token is not None:
            raise ValueError("Give `token` or its older name `use_auth_token`, and not both.")
        with tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
            self.save_pretrained(folder, **options)
            commit = {"commit_message": commit_message or "Upload model", "commit_description": commit_description}
            token = use_auth_token if token is None else token
            return upload(Path(folder), repo_id, token, private, revision, create_pr=create_pr, **commit)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.pretrained_model.generate(*args, **kwargs)

    @property
    def generation_config(self) -> Any:
        return self.pretrained_model.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self.pretrained_model.generation_config = bare(self.pretrained_model).generation_config = config

    @torch.no_grad()
    def compute_reward_score(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        """The reward adapter's scores: (rows, tokens, labels). The model's adapters and modes stay as they were."""
        if not self.supports_rm_adapter or self.rm_adapter_name is None:
            raise ValueError("The model has no reward adapter. Give `from_pretrained` a `reward_adapter`.")
        with adapters.using_adapter(self.pretrained_model, self.rm_adapter_name):
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs}
            scores: Tensor = self.score(
                last_hidden_state(self.pretrained_model, inputs).to(next(self.score.parameters()))
            )
        return scores

    def __getattr__(self, name: str) -> Any:
        """Not methods of the class, so that a caller may put its own in their place."""
        if name in _FROM_THE_BACKBONE:
            return getattr(self.pretrained_model, name)
        for form in _CHECKPOINTING:
            if name in (form.format("activation"), form.format("gradient")):
                return _checkpointing(self.pretrained_model, form)
        return super().__getattr__(name)

    @classmethod
    def _check_backbone(cls, model: Any) -> None:
        """Raise if this class cannot wrap it."""

    def _own_modules(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_children() if name != "pretrained_model"}

    def _output_device(self) -> torch.device:
        head = self.pretrained_model.get_output_embeddings() or self.pretrained_model
        device: torch.device = next(head.parameters()).device
        is_offloaded = device.type == "meta" and hasattr(self.pretrained_model, "hf_device_map")
        return torch.device("cpu") if is_offloaded else device

    def _own_state(self) -> dict[str, Tensor]:
        """What is stored beside the backbone. The reward adapter's layer has a checkpoint of its own."""
        modules = {name: each for name, each in self._own_modules().items() if name != "score"}
        return {key: each for name, own in modules.items() for key, each in own.state_dict(prefix=f"{name}.").items()}

    def _stored_options(self) -> dict[str, Any]:
        dropout = getattr(self._own_modules().get("v_head"), "dropout", None)
        return self._options | ({} if dropout is None else {"summary_dropout_prob": getattr(dropout, "p", 0.0)})

    def _check_head(self, head: StoredHead) -> None:
        own = self._own_state()
        for name, stored in head.tensors.items():
            if name not in own or stored.shape != own[name].shape:
                expected = f"this model's has {list(own[name].shape)}" if name in own else "this class lacks it"
                raise ValueError(f"{name} in {head.file} has the shape {list(stored.shape)}, and {expected}.")
        if missing := sorted(own.keys() - head.tensors.keys()):
            logger.warning("%s lacks %s, so that starts anew.", head.file, ", ".join(missing))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """PyTorch hands the children their parts of this copy, so the backbone's keys get their prefix back here."""
        known = tuple(f"{prefix}{name}." for name, _ in self.named_children())
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(known)]:
            state_dict[prefix + _BACKBONE + key.removeprefix(prefix)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _of_frozen_base(model: nn.Module, keys: list[str]) -> list[str]:
    """With what a quantized weight stores under its own name."""
    names = {_BACKBONE + name for name in frozen_base(model.get_submodule("pretrained_model"))}
    tails = ((key, key[key.rfind(_BACKBONE) :]) for key in keys)
    return [key for key, tail in tails if tail in names or tail.partition(".weight.")[0] + ".weight" in names]


def _after_loading(model: nn.Module, faults: Any) -> None:
    base = set(_of_frozen_base(model, faults.missing_keys))
    faults.missing_keys[:] = [key for key in faults.missing_keys if key not in base]


def _after_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Under peft the frozen base is left out, or a trainer would write it into every checkpoint."""
    for key in _of_frozen_base(model, [key for key in state if key.startswith(prefix)]):
        del state[key]
    for key in [key for key in state if key.startswith(prefix)]:  # all of them, to keep their order
        state[prefix + key.removeprefix(prefix).removeprefix(_BACKBONE)] = state.pop(key)


def _checkpointing(model: Any, form: str) -> Any:
    """Either name works with either transformers."""
    own = getattr(model, form.format("activation" if hasattr(model, form.format("activation")) else "gradient"))
    if not form.endswith("enable"):
        return own

    def enable(options: Any = None, **kwargs: Any) -> None:
        named = [kwargs.pop(f"{kind}_checkpointing_kwargs", None) for kind in ("activation", "gradient")]
        own(options or named[0] or named[1], **kwargs)

    return enable
