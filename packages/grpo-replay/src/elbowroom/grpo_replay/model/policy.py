"""A causal language model as a GRPO policy: it gives the log-probabilities of completions."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..config.settings import PolicySettings
from ..distributed.sharding import ShardedModel
from ..errors import InputError
from ..types import Completion, Group, Prompt, completions_of
from .architecture import rotary_switch_length, unwrapped
from .forward.attention import shared_attention
from .forward.attention_kernels import gpu_attention_for_any_length
from .forward.float32_head import float32_forward
from .forward.head import OutputHead
from .forward.head_gradient import has_plain_trainable_weight, trainable_head_logprobs
from .forward.hub_kernels import use_training_kernels
from .forward.linear import fast_linear_layers
from .forward.logprobs import chunked_logprobs
from .forward.packing import Layout, packed_layout, padded, padded_layout
from .forward.probes import check_is_causal
from .forward.sequence_parallel import shard_sequence
from .forward.sharing import PromptSharing
from .hardware import Hardware
from .overrides import in_mode, overridden, training_without_dropout
from .private_api import decoder_layer_classes
from .vision.encoder import ImageEncoder
from .vision.placement import PlacedImages, Run, image_inputs, place_images


@dataclass(frozen=True)
class Scores:
    """The result of scoring a micro-batch.

    Attributes:
        logps: The tokens' log-probabilities, [completions, longest]. They are zero where `mask` is false.
        entropy: The entropy at each token, in the same shape.
        mask: True for the model's own tokens, and false for padding and for what tools wrote, in the same shape.
        router_loss: The experts' load-balancing loss, or None if it has no weight.
    """

    logps: Tensor
    entropy: Tensor
    mask: Tensor
    router_loss: Tensor | None


class Policy:
    """A causal language model that scores completions. It changes the model only while one of its contexts is open.

    Attributes:
        version: The number of optimiser steps that the weights have taken.
        update_lock: Held while the weights and their version change.
        vision: The vision tower, or None if the run cannot have images.
        head_copy: The frozen head's weight in its checkpoint's narrower dtype, if the model's own is not resident.
    """

    def __init__(
        self,
        model: Any,
        settings: PolicySettings,
        hardware: Hardware,
        is_clone: bool = False,
        vision: ImageEncoder | None = None,
        head_copy: Tensor | None = None,
    ) -> None:
        self.model, self.settings, self.hardware = model, settings, hardware
        self.is_clone, self.vision, self.head_copy = is_clone, vision, head_copy
        self.device: torch.device = model.device
        self._sharded: ShardedModel | None = None
        self.version = 0
        self.update_lock = threading.Lock()
        self.router_loss_weight = _router_loss_weight(model, settings)
        self._head_forward = []
        if settings.cast_lm_head_to_fp32 or head_copy is not None:
            projection = unwrapped(model).get_output_embeddings()
            forward = float32_forward(projection, head_copy)
            if hardware.mixed_dtype or projection.weight.dtype != torch.float32 or head_copy is not None:
                self._head_forward = [(projection, forward)]
        with self.running(training=False), hardware.autocast():
            check_is_causal(model)
            self.head = OutputHead(model)
            self.sharing = PromptSharing(model, self.head, wanted=settings.share_prompts, is_quiet=is_clone)

    def sync(self) -> int:
        """Make the weights ready for a rollout, and return their version. The trained policy's always are."""
        return self.version

    def place_images(
        self, prompt: Prompt, completion: Completion | None = None, training: bool = False
    ) -> PlacedImages | None:
        """Return the images of a prompt, and of a completion after it. They are encoded only if they have not been."""
        images = [*filter(None, [prompt.images]), *(completion.images if completion else ())]
        if not images:
            return None
        assert self.vision is not None
        features = [self.vision.features(part, self.version, training) for part in images]
        token_ids = prompt.token_ids + (completion.token_ids if completion else ())
        return place_images(self.model, token_ids, images, torch.cat(features, 1) if features[1:] else features[0])

    def shard(self) -> None:
        """Shard the model over the ranks with FSDP2."""
        self._sharded = ShardedModel(self.model, decoder_layer_classes(unwrapped(self.model)), self.hardware.ranks)

    def unsharded(self) -> AbstractContextManager[None]:
        """Gather a sharded model, so that each rank may use it alone inside. Every rank must enter this context."""
        return nullcontext() if self._sharded is None else self._sharded.unsharded()

    def check_can_split(self, longest_sequence: int) -> None:
        """Raise an `InputError` if sequence parallelism cannot split sequences of this length."""
        obstacle = self.sharing.obstacle(longest_sequence)
        if longest_sequence > (switch := rotary_switch_length(self.model) or longest_sequence):
            obstacle = f"its position embeddings change in sequences of over {switch} tokens"
        if obstacle is not None:
            raise InputError(f"`sequence_parallel` needs shared prompts, which this run cannot have: {obstacle}.")

    @contextmanager
    def scoring(
        self,
        groups: Sequence[Group],
        *,
        training: bool,
        alone: bool = False,
        temperature: float | None = None,
        entropy_grad: bool = False,
    ) -> Iterator[Scores]:
        """Run one forward pass over a micro-batch, and yield its `Scores`.

        Run backward inside the context, as activation checkpointing repeats parts of the forward pass. Use
        `backward` and not `autograd.grad`, as a trainable head's gradient may go straight to its `grad`.

        Args:
            groups: The micro-batch.
            training: Whether to run in training mode, with gradients.
            alone: Whether this rank scores without the rest of its sequence-parallel group.
            temperature: Replaces the run's temperature.
            entropy_grad: Whether the entropy has a gradient.
        """
        longest, ranks = max(group.longest_sequence for group in groups), self.hardware.ranks
        token_groups = [(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in groups]
        shard = None
        if ranks.sequence_parallel_size > 1 and not alone:
            self.check_can_split(longest)
            shard = shard_sequence(token_groups, ranks, self.device)
        shared = self.sharing.allows(longest)
        runs = self._image_runs(groups, training, None if shared else longest - 1)
        if shard:
            layout = shard.layout
        elif shared:
            two_way = [images.two_way_in(places) if images else () for images, places in runs[0]]
            layout = packed_layout(token_groups, self.device, two_way)
        else:
            layout = padded_layout(token_groups, self.device)
        completions, sources = completions_of(groups), layout.sources
        masks = [c.loss_mask or (True,) * len(c.token_ids) for c in completions]
        scored = mask = padded(masks, torch.bool, self.device)
        targets = torch.tensor([token for c in completions for token in c.token_ids], device=self.device)
        places = [place for place, is_own in enumerate(chain.from_iterable(masks)) if is_own]
        if shard or not places:
            scored = padded([[True] * len(row) for row in masks], torch.bool, self.device)
        elif len(places) < len(targets):  # What tools wrote needs no logits.
            kept = torch.tensor(places, device=self.device)
            sources, targets = sources[kept], targets[kept]

        is_plain = (
            training and not (self._sharded or self.hardware.mixed_dtype) and has_plain_trainable_weight(self.head)
        )
        logprobs: Any = trainable_head_logprobs if is_plain else chunked_logprobs
        with self.running(training, shared), torch.set_grad_enabled(training):
            with (
                self.hardware.autocast(),
                self._router_inputs(layout) as router,
                image_inputs(self.model, runs, makes_mask=not shared) as for_images,
            ):
                inputs = layout.inputs | router | for_images
                hidden, output = self.head.run(self.model, lambda h: h[:1, :1].detach(), **inputs, use_cache=False)
                by_token = logprobs(
                    hidden.flatten(0, 1).index_select(0, sources.to(hidden.device)),
                    self.head,
                    (targets[shard.chosen] if shard else targets).to(hidden.device),
                    temperature=temperature or self.settings.temperature,
                    entropy_grad=entropy_grad,
                )
            logps, entropy = (
                v.new_zeros(mask.shape, device=self.device).masked_scatter(scored, v.to(self.device)).where(mask, 0)
                for v in (map(shard.joined, by_token) if shard else by_token)
            )
            router_loss = output.get("aux_loss") if router else None
            del hidden, output
            yield Scores(logps, entropy, mask, router_loss if isinstance(router_loss, Tensor) else None)

    def _image_runs(self, groups: Sequence[Group], training: bool, padded_width: int | None) -> list[list[Run]]:
        """Return the images and the places of each prompt and completion, in one packed row or in padded rows."""
        packed: list[Run] = []
        rows: list[list[Run]] = []
        for group in groups:
            start, in_prompt = len(group.prompt.token_ids), self.place_images(group.prompt, training=training)
            packed.append((in_prompt, range(start)))
            for completion in group.completions:
                images = self.place_images(group.prompt, completion, training) if completion.images else in_prompt
                packed.append((images, range(start, start + len(completion.token_ids) - 1)))
                rows.append([(images, range(padded_width or 0))])
        return [packed] if padded_width is None else rows

    @property
    def has_dropout(self) -> bool:
        """Whether a forward pass in training draws random numbers."""
        rates = (value for module in self.model.modules() for name, value in vars(module).items() if _is_rate(name))
        return not self.settings.disable_dropout and any(isinstance(rate, float) and rate > 0 for rate in rates)

    @property
    def can_checkpoint(self) -> bool:
        return bool(unwrapped(self.model).supports_gradient_checkpointing)

    def enable_checkpointing(self) -> None:
        """Turn activation checkpointing on, or raise an `InputError` if the model does not support it."""
        base = unwrapped(self.model)
        if not self.can_checkpoint:
            raise InputError(f"{type(base).__name__} does not support activation checkpointing.")
        options = {"use_reentrant": False, **(self.settings.activation_checkpointing_kwargs or {})}
        enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
        enable(options)
        if options["use_reentrant"]:
            base.enable_input_require_grads()

    @contextmanager
    def _router_inputs(self, layout: Layout) -> Iterator[dict[str, Any]]:
        """Yield the keywords that make the model return its load-balancing loss, if that has a weight."""
        if not self.router_loss_weight or layout.is_token is None:
            yield {"output_router_logits": True} if self.router_loss_weight else {}
            return

        def without_mask(_: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, keywords | ({"attention_mask": None} if "attention_mask" in keywords else {})

        # The loss needs the mask to leave padding out. The layers below it do not.
        with unwrapped(self.model).base_model.register_forward_pre_hook(without_mask, with_kwargs=True):
            yield {"output_router_logits": True, "attention_mask": layout.is_token.long()}

    @contextmanager
    def running(self, training: bool, shared: bool = False, forwards: Iterable[Any] = ()) -> Iterator[None]:
        """Set the model up for forward passes. With `shared`, each must be given an `elbowroom_attention`.

        `forwards` yields layers, each with a forward to use in place of its own.
        """
        without_dropout = training and self.settings.disable_dropout
        use_training_kernels(self.model)  # In rollout too, so that it samples what training scores.
        with (
            training_without_dropout(self.model) if without_dropout else in_mode(self.model, training),
            overridden("forward", self._head_forward),  # The faster forwards leave such a layer alone.
            overridden("forward", forwards),
            # Fast linear layers would keep a shard as their weight.
            nullcontext() if self._sharded else fast_linear_layers(self.model),
            shared_attention(self.model) if shared else nullcontext(),
            gpu_attention_for_any_length() if self.device.type == "cuda" else nullcontext(),
        ):
            yield
        if self._sharded is not None:
            self._sharded.end_forward()


def _is_rate(attribute: str) -> bool:
    return attribute == "p" or "drop" in attribute or "jitter" in attribute


def _router_loss_weight(model: Any, settings: PolicySettings) -> float:
    """Return the weight of the experts' load-balancing loss: the user's, or else the model's own."""
    model_config = model.config.get_text_config()
    # Granite's dense hybrids have the config of a mixture, with no experts.
    if not hasattr(model_config, "output_router_logits") or getattr(model_config, "num_local_experts", None) == 0:
        if settings.router_aux_loss_coef:
            raise InputError("`router_aux_loss_coef` is set, but the model is not a mixture of experts.")
        return 0.0
    if settings.router_aux_loss_coef is not None:
        return settings.router_aux_loss_coef
    return float(getattr(model_config, "router_aux_loss_coef", 0.0) or 0.0)
