"""`PreTrainedModelWrapper`: a transformers model and extra modules, which are loaded and saved together."""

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
from .backbone import frozen_base, is_peft, last_hidden_state, unwrap_peft
from .checkpoint.adapters import load_reward_adapter
from .checkpoint.head import StoredHead, write_head
from .checkpoint.loading import load_checkpoint
from .checkpoint.saving import staging_folder, upload
from .private_api import COMPILED_PREFIX

logger = logging.getLogger("elbowroom.valuehead")

_BACKBONE = "pretrained_model."
_DELEGATED = {
    *("device", "dtype", "main_input_name", "prepare_inputs_for_generation", "tie_weights"),
    *("get_input_embeddings", "get_output_embeddings", "enable_input_require_grads", "disable_input_require_grads"),
}
# transformers 5.27 says "activation" in these names, where older versions say "gradient".
_CHECKPOINTING = {"{}_checkpointing_enable", "{}_checkpointing_disable", "is_{}_checkpointing"}


class PreTrainedModelWrapper(nn.Module):
    """The base class of the value-head models: a backbone and extra modules that are loaded and saved together.

    `state_dict()` has the backbone's keys without a prefix, and leaves out the frozen base of a peft model. Attributes
    such as `device`, `dtype` and `gradient_checkpointing_enable` are the backbone's.

    Args:
        pretrained_model: The backbone: a transformers model or a peft model.
        score_module: The output layer of a reward adapter.
        supports_rm_adapter: Whether the backbone has a reward adapter.
        rm_adapter_name: The name of the reward adapter.
        **kwargs: The options of a subclass, which must be listed in its `supported_args`.

    Attributes:
        transformers_parent_class: The transformers auto class that loads the backbone. A subclass sets it.
        supported_args: The keywords of `from_pretrained` that go to the constructor. A subclass sets them.

    Raises:
        TypeError: If a keyword is not in `supported_args`.
    """

    transformers_parent_class: ClassVar[Any] = None
    supported_args: ClassVar[tuple[str, ...]] = ()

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
            raise TypeError(f"`{unknown[0]}` is not an option of the wrapper, and the model is already loaded.")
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
        """Load a model and its stored value head, or wrap a model that is already loaded.

        Whatever this method loads or adds starts in eval mode. If no head is stored, a new one is initialized.

        Args:
            pretrained_model_name_or_path: A repository on the Hub, a folder, a transformers model or a peft model.
            *model_args: Passed to the backbone's `from_pretrained`.
            **kwargs: The options of `ValueHead` and those below. All others go to the backbone's `from_pretrained`.

        Keyword Args:
            peft_config: A `peft.PeftConfig` for a new adapter. Prompt learning is not supported.
            is_trainable: Whether an adapter that is loaded from the checkpoint can be trained. The default is False.
            reward_adapter: The repository or folder of a sequence classifier's adapter, for `compute_reward_score`.
            reward_adapter_name: The name to give that adapter. The default is "reward_adapter".
            use_gradient_checkpointing: Passed to peft's `prepare_model_for_kbit_training` for a bitsandbytes model.
            gradient_checkpointing_kwargs: Passed to `prepare_model_for_kbit_training` too.

        Returns:
            The wrapped model.

        Raises:
            ValueError: If an option is invalid, this class cannot wrap the model, or the checkpoint is damaged, is
                incomplete or does not fit the model.
            OSError: If the checkpoint or one of its shards cannot be found.
            ImportError: If an adapter is involved and peft is not installed.
        """
        source, head = pretrained_model_name_or_path, None
        peft_config, is_trainable = kwargs.pop("peft_config", None), kwargs.pop("is_trainable", False)
        reward, reward_name = kwargs.pop("reward_adapter", None), kwargs.pop("reward_adapter_name", "reward_adapter")
        options = {name: kwargs.pop(name) for name in cls.supported_args if name in kwargs}
        kbit_options = {name: kwargs.pop(name) for name in adapters.KBIT_OPTIONS if name in kwargs}
        for old, new in (("torch_dtype", "dtype"), ("use_auth_token", "token")):
            if (value := kwargs.pop(old, None)) is not None:
                kwargs.setdefault(new, value)
        if peft_config is not None:
            adapters.check_config(peft_config)
        if not isinstance(reward, str | os.PathLike | None):
            raise ValueError(f"`reward_adapter` must be a folder or a name on the Hub, not a {type(reward).__name__}.")

        if isinstance(source, str | os.PathLike):
            model, head = load_checkpoint(cls.transformers_parent_class, source, model_args, kwargs, is_trainable)
        elif isinstance(unwrap_peft(source), PreTrainedModel):
            model = source
            if ignored := sorted(name for name, value in kwargs.items() if name != "token" and value is not None):
                logger.warning("The model is already loaded, so %s has no effect.", ", ".join(ignored))
        else:
            raise ValueError(f"Pass a name, a folder, or a transformers or peft model, not a {type(source).__name__}.")
        cls._check_backbone(model)
        if is_peft(model):
            adapters.check_config(model.active_peft_config)
            if peft_config is not None:
                logger.warning("The model already has an adapter, so `peft_config` has no effect.")
        elif peft_config is not None:
            model = adapters.add_adapter(model, peft_config, kbit_options)
        if reward is not None:
            if not is_peft(model):
                raise ValueError("A `reward_adapter` needs a peft model. Pass a `peft_config` too.")
            score = load_reward_adapter(model, reward, reward_name, kwargs.get("token"))
            options |= {"score_module": score, "supports_rm_adapter": True, "rm_adapter_name": reward_name}

        wrapper = cls(model, **(head.options if head else {}) | options)
        wrapper.training = False
        for module in wrapper._extra_modules().values():
            module.eval()
        if head is not None:
            wrapper._check_head(head)
        wrapper.post_init(state_dict=dict(head.tensors) if head else {})
        return wrapper

    def post_init(self, state_dict: dict[str, Tensor]) -> None:
        """Load the stored head. This is the last step of `from_pretrained`, and a subclass may override it.

        Args:
            state_dict: The tensors that were stored besides the backbone's, such as "v_head.summary.weight". It is
                empty if the checkpoint has no head.
        """
        self.load_state_dict(state_dict, strict=False)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Mapping[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        """Save the backbone or its adapter in the usual format, and the head in `value_head.safetensors`.

        If the save is interrupted, the folder either keeps its old checkpoint or fails to load. A reward adapter is
        not saved.

        Args:
            save_directory: The folder to write to. It is created if needed.
            is_main_process: Whether this process writes the files. In a distributed job, set it on one rank only.
            state_dict: The weights to save, such as those gathered from all ranks. None means the model's.
            **kwargs: Passed to the backbone's `save_pretrained`, such as `max_shard_size`.

        Raises:
            FileExistsError: If the folder holds an adapter and this is a full model, or the other way round.
            TypeError: If `push_to_hub` or `variant` is passed.
            ValueError: If `state_dict` lacks a tensor of the head.
        """
        if kwargs.pop("push_to_hub", False):
            raise TypeError("`save_pretrained` does not upload. Call `push_to_hub`.")
        if kwargs.get("variant"):
            raise TypeError("A `variant` would share its folder's value head. Save it to a separate folder.")
        state = self.state_dict() if state_dict is None else state_dict
        state = {key.replace(COMPILED_PREFIX, "").removeprefix(_BACKBONE): tensor for key, tensor in state.items()}
        head_keys = self._head_state().keys()
        if missing := sorted(head_keys - state.keys()):
            raise ValueError(f"`state_dict` lacks {missing[0]}.")
        head = {key: state[key] for key in head_keys}
        if self.supports_rm_adapter:  # The reward adapter is frozen, and would be saved without its score layer.
            others = [name for name in self.pretrained_model.peft_config if name != self.rm_adapter_name]
            kwargs.setdefault("selected_adapters", others)
        extra = tuple(f"{name}." for name in self._extra_modules())
        # None lets the backbone use its own state. TRL's state dict for a peft model has only the head.
        backbone = {key: tensor for key, tensor in state.items() if not key.startswith(extra)} or None
        if self.is_peft_model and state_dict is None:
            backbone = None  # peft may want to save a frozen embedding, which our state dict leaves out.
        with staging_folder(Path(save_directory)) as folder:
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
        """Upload the files that `save_pretrained` writes to the Hugging Face Hub, in one commit.

        Args:
            repo_id: The repository, such as "user/critic". It is created if needed.
            commit_message: The commit's title. The default is "Upload model".
            commit_description: The commit's description.
            private: Whether a new repository is private. None uses the Hub's default.
            token: The access token. None uses the one that is saved on this machine.
            use_auth_token: The older name of `token`.
            revision: The branch or pull request to commit to. A branch is created if needed.
            create_pr: Whether to open a pull request instead of committing directly.
            max_shard_size: The largest size of a weight file, in bytes or as a string such as "5GB".
            safe_serialization: Ignored, because the weights are always saved as safetensors.

        Returns:
            The `huggingface_hub.CommitInfo` of the commit.

        Raises:
            FileExistsError: If the repository holds an adapter and this is a full model, or the other way round.
            ValueError: If both `token` and `use_auth_token` are passed.
        """
        if token is not None and use_auth_token is not None:
            raise ValueError("Pass `token` or its older name `use_auth_token`, but not both.")
        with tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
            self.save_pretrained(folder, **options)
            commit = {"commit_message": commit_message or "Upload model", "commit_description": commit_description}
            token = use_auth_token if token is None else token
            return upload(Path(folder), repo_id, token, private, revision, create_pr=create_pr, **commit)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate text with the backbone. The value head is not used.

        Args:
            *args: Passed to the backbone's `generate`.
            **kwargs: Passed to the backbone's `generate`.

        Returns:
            The result of the backbone's `generate`, by default token ids of shape (batch, tokens).
        """
        return self.pretrained_model.generate(*args, **kwargs)

    @property
    def generation_config(self) -> Any:
        """The backbone's `GenerationConfig`. Assigning to it changes the backbone's."""
        return self.pretrained_model.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self.pretrained_model.generation_config = unwrap_peft(self.pretrained_model).generation_config = config

    @torch.no_grad()
    def compute_reward_score(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        """Score every token with the reward adapter, in eval mode and without gradients.

        The model's active adapters and modes are restored afterwards.

        Args:
            input_ids: Token ids, of shape (batch, tokens).
            attention_mask: Shape (batch, tokens), with 1 for real tokens and 0 for padding.
            **kwargs: Passed to the backbone.

        Returns:
            The scores, of shape (batch, tokens, labels).

        Raises:
            ValueError: If the model was loaded without a `reward_adapter`.
        """
        if not self.supports_rm_adapter or self.rm_adapter_name is None:
            raise ValueError("The model has no reward adapter. Pass `reward_adapter` to `from_pretrained`.")
        with adapters.using_adapter(self.pretrained_model, self.rm_adapter_name):
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs}
            hidden = last_hidden_state(self.pretrained_model, inputs)
            scores: Tensor = self.score(hidden.to(next(self.score.parameters())))
        return scores

    def __getattr__(self, name: str) -> Any:
        """Delegate some attributes to the backbone. They are not defined on the class, so a caller can replace them."""
        if name in _DELEGATED:
            return getattr(self.pretrained_model, name)
        for template in _CHECKPOINTING:
            if name in (template.format("activation"), template.format("gradient")):
                return _checkpointing(self.pretrained_model, template)
        return super().__getattr__(name)

    @classmethod
    def _check_backbone(cls, model: Any) -> None:
        """Raise ValueError if this class cannot wrap `model`."""

    def _extra_modules(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_children() if name != "pretrained_model"}

    def _output_device(self) -> torch.device:
        """Return the device of the backbone's output head, or the CPU if that head is offloaded."""
        head = self.pretrained_model.get_output_embeddings() or self.pretrained_model
        device: torch.device = next(head.parameters()).device
        is_offloaded = device.type == "meta" and hasattr(self.pretrained_model, "hf_device_map")
        return torch.device("cpu") if is_offloaded else device

    def _head_state(self) -> dict[str, Tensor]:
        """Return the tensors for the head's file: those of all extra modules but the reward adapter's score layer."""
        state: dict[str, Tensor] = {}
        for name, module in self._extra_modules().items():
            if name != "score":
                state |= module.state_dict(prefix=f"{name}.")
        return state

    def _stored_options(self) -> dict[str, Any]:
        """Return the options to save with the head, including its current dropout probability."""
        dropout = getattr(self._extra_modules().get("v_head"), "dropout", None)
        return self._options | ({} if dropout is None else {"summary_dropout_prob": getattr(dropout, "p", 0.0)})

    def _check_head(self, head: StoredHead) -> None:
        """Raise ValueError if a stored tensor does not fit this model, and warn about tensors that are not stored."""
        state = self._head_state()
        for name, stored in head.tensors.items():
            if name not in state or stored.shape != state[name].shape:
                expected = f"this model's has {list(state[name].shape)}" if name in state else "this class lacks it"
                raise ValueError(f"{name} in {head.file} has the shape {list(stored.shape)}, and {expected}.")
        if missing := sorted(state.keys() - head.tensors.keys()):
            logger.warning("%s lacks %s, which is newly initialized.", head.file, ", ".join(missing))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Put the backbone's prefix back on its keys. PyTorch passes a copy here, and then loads children from it."""
        known = tuple(f"{prefix}{name}." for name, _ in self.named_children())
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(known)]:
            state_dict[prefix + _BACKBONE + key.removeprefix(prefix)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _frozen_base_keys(model: nn.Module, keys: list[str]) -> list[str]:
    """Return the `keys` that belong to a peft model's frozen base, including the state of quantized weights."""
    names = {_BACKBONE + name for name in frozen_base(model.get_submodule("pretrained_model"))}
    tails = ((key, key[key.rfind(_BACKBONE) :]) for key in keys)
    return [key for key, tail in tails if tail in names or tail.partition(".weight.")[0] + ".weight" in names]


def _after_loading(model: nn.Module, report: Any) -> None:
    """Do not report the frozen base as missing, since `state_dict()` leaves it out."""
    base = set(_frozen_base_keys(model, report.missing_keys))
    report.missing_keys[:] = [key for key in report.missing_keys if key not in base]


def _after_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Remove the backbone's prefix, and drop a frozen base, which a trainer would write into every checkpoint."""
    for key in _frozen_base_keys(model, [key for key in state if key.startswith(prefix)]):
        del state[key]
    for key in [key for key in state if key.startswith(prefix)]:  # Reinserting every key keeps their order.
        state[prefix + key.removeprefix(prefix).removeprefix(_BACKBONE)] = state.pop(key)


def _checkpointing(model: Any, template: str) -> Any:
    """Return the backbone's activation checkpointing attribute, under whichever name this transformers version has."""
    name = template.format("activation")
    attribute = getattr(model, name if hasattr(model, name) else template.format("gradient"))
    if not template.endswith("enable"):
        return attribute

    def enable(options: Any = None, **kwargs: Any) -> None:
        new, old = (kwargs.pop(f"{word}_checkpointing_kwargs", None) for word in ("activation", "gradient"))
        attribute(options or new or old, **kwargs)

    return enable
