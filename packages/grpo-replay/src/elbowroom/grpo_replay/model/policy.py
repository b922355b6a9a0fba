"""A causal language model as a GRPO policy: it scores completions, and decodes new ones."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..batching import ENOUGH_CPU_TOKENS
from ..config import GRPOConfig
from ..logprobs import chunked_logprobs
from ..parallel.sequence import own_stretch
from ..parallel.sharding import Shards
from ..types import Group, InputError, completions_of
from .architecture import rotary_switch_length, unwrapped
from .attention import own_attention
from .attention_kernels import gpu_attention_for_any_length
from .causality import check_is_causal
from .decoders import Decoder, ModelCacheDecoder, SharedPromptDecoder
from .hardware import Hardware
from .head import OutputHead
from .hub_kernels import use_training_kernels
from .linear import fast_linear_layers
from .overrides import in_mode, training_without_dropout
from .own_cache import CacheUse, find_cache_use
from .packing import Layout, TokenIds, packed_layout, padded, padded_layout
from .sharing import PromptSharing


@dataclass(frozen=True)
class Scores:
    logps: Tensor  # [completions, longest], zero where `mask` is false
    entropy: Tensor
    mask: Tensor
    router_loss: Tensor | None  # the experts' balancing loss, where it has a weight


class Policy:
    """Whatever it changes in the model lasts only while one of its contexts is open."""

    def __init__(self, model: Any, config: GRPOConfig, hardware: Hardware, is_copy: bool = False) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.hardware = hardware
        self.enough_tokens = ENOUGH_CPU_TOKENS if self.device.type == "cpu" else math.inf  # for one pass
        self._config = config
        self._shards: Shards | None = None
        self.router_loss_weight = _router_loss_weight(model, config)
        with self._running(training=False), hardware.autocast():
            check_is_causal(model)
            self.head = OutputHead(model)
            self._sharing = PromptSharing(model, self.head, wanted=config.share_prompts, is_quiet=is_copy)

    def of(self, model: Any) -> "Policy":
        """The same policy on a copy of the model."""
        return Policy(model, self._config, self.hardware, is_copy=True)

    def shard(self) -> None:
        self._shards = Shards(self.model, self.hardware.ranks)

    def whole(self) -> AbstractContextManager[None]:
        """Every rank must enter it. Inside, each may use the model on its own."""
        return nullcontext() if self._shards is None else self._shards.whole()

    def check_can_split(self, longest_sequence: int) -> None:
        obstacle = self._sharing.obstacle(longest_sequence)
        if longest_sequence > (switch := rotary_switch_length(self.model) or longest_sequence):
            obstacle = f"its position embeddings change in sequences of over {switch} tokens"
        if obstacle is not None:
            raise InputError(f"`sequence_parallel` needs shared prompts, which this run cannot have: {obstacle}.")

    @contextmanager
    def scoring(
        self, groups: Sequence[Group], *, training: bool, alone: bool = False, temperature: float | None = None
    ) -> Iterator[Scores]:
        """One forward pass over the groups. Run backward inside, as checkpointing repeats parts of it.

        A team of ranks makes it together, unless it is to be made `alone`.
        """
        longest, ranks = max(group.longest_sequence for group in groups), self.hardware.ranks
        token_groups = [(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in groups]
        stretch = None
        if ranks.team_size > 1 and not alone:
            self.check_can_split(longest)
            stretch = own_stretch(token_groups, ranks, self.device)
        shared = self._sharing.allows(longest)
        layout = stretch.layout if stretch else (packed_layout if shared else padded_layout)(token_groups, self.device)
        completions = [completion.token_ids for completion in completions_of(groups)]
        mask = padded([[True] * len(ids) for ids in completions], torch.bool, self.device)
        targets = torch.tensor([token for ids in completions for token in ids], device=self.device)

        with self._running(training, shared), torch.set_grad_enabled(training):
            with self.hardware.autocast(), self._router_inputs(layout) as router:
                hidden, output = self.head.run(
                    self.model, lambda hidden: hidden[:1, :1].detach(), **layout.inputs, **router, use_cache=False
                )
                by_token = chunked_logprobs(
                    hidden.flatten(0, 1).index_select(0, layout.sources.to(hidden.device)),
                    self.head,
                    (targets[stretch.chosen] if stretch else targets).to(hidden.device),
                    temperature=temperature or self._config.temperature,
                    entropy_grad=bool(self._config.entropy_coef),
                )
            logps, entropy = (
                v.new_zeros(mask.shape, device=self.device).masked_scatter(mask, v.to(self.device))
                for v in (map(stretch.joined, by_token) if stretch else by_token)
            )
            router_loss = output.get("aux_loss") if router else None
            del hidden, output
            yield Scores(logps, entropy, mask, router_loss if isinstance(router_loss, Tensor) else None)

    @contextmanager
    def decoding(
        self, prompts: Sequence[TokenIds], count: int, longest_sequence: int
    ) -> Iterator[Iterator[tuple[list[int], Decoder]]]:
        """Decoders that cover the prompts between them, each with the indices of its own."""
        shared = self._sharing.allows(longest_sequence)
        together = shared or self._cache_use.left_padded
        batches: dict[int, list[int]] = {}
        for index, prompt in enumerate(prompts):
            batches.setdefault(0 if together else len(prompt), []).append(index)
        kind = SharedPromptDecoder if shared else partial(ModelCacheDecoder, cached=self._cache_use.cached)
        decoder = partial(kind, self.model, self.head)
        # Inference mode saves a tenth of a CPU token's time. Autocast may not cache weights in it, and models
        # with attention of their own may keep tensors from it for training.
        no_grad = torch.inference_mode if shared and not (self.hardware.mixed_dtype or self._shards) else torch.no_grad
        with self._running(False, shared), no_grad(), self.hardware.autocast():
            yield ((batch, decoder([prompts[index] for index in batch], count)) for batch in batches.values())

    @property
    def can_checkpoint(self) -> bool:
        return bool(unwrapped(self.model).supports_gradient_checkpointing)

    def enable_checkpointing(self) -> None:
        base = unwrapped(self.model)
        if not self.can_checkpoint:
            raise InputError(f"{type(base).__name__} does not support activation checkpointing.")
        options = {"use_reentrant": False, **(self._config.activation_checkpointing_kwargs or {})}
        enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
        enable(options)
        if options["use_reentrant"]:
            base.enable_input_require_grads()

    @contextmanager
    def _router_inputs(self, layout: Layout) -> Iterator[dict[str, Any]]:
        """The keywords that make the model give its experts' balancing loss, where that has a weight."""
        if not self.router_loss_weight or layout.is_token is None:
            yield {"output_router_logits": True} if self.router_loss_weight else {}
            return

        def without_mask(_: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, keywords | ({"attention_mask": None} if "attention_mask" in keywords else {})

        # The loss needs the mask to leave padding out. The layers below it do not.
        with unwrapped(self.model).base_model.register_forward_pre_hook(without_mask, with_kwargs=True):
            yield {"output_router_logits": True, "attention_mask": layout.is_token.long()}

    @cached_property
    def _cache_use(self) -> CacheUse:
        with self._running(training=False), torch.no_grad(), self.hardware.autocast():
            return find_cache_use(self.model, self.head)

    @contextmanager
    def _running(self, training: bool, shared: bool = False) -> Iterator[None]:
        without_dropout = training and self._config.disable_dropout
        use_training_kernels(self.model)  # In rollout too, so that it samples what training scores.
        with (
            training_without_dropout(self.model) if without_dropout else in_mode(self.model, training),
            nullcontext() if self._shards else fast_linear_layers(self.model),  # they would keep a shard as the weight
            own_attention(self.model) if shared else nullcontext(),
            gpu_attention_for_any_length() if self.device.type == "cuda" else nullcontext(),
        ):
            yield
        if self._shards is not None:
            self._shards.end_pass()


def _router_loss_weight(model: Any, config: GRPOConfig) -> float:
    model_config = model.config.get_text_config()
    if not hasattr(model_config, "output_router_logits"):
        if config.router_aux_loss_coef:
            raise InputError("`router_aux_loss_coef` is set, but the model is not a mixture of experts.")
        return 0.0
    if config.router_aux_loss_coef is not None:
        return config.router_aux_loss_coef
    return float(getattr(model_config, "router_aux_loss_coef", 0.0) or 0.0)
