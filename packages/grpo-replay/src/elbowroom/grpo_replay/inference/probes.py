"""Probes that find how a model can be decoded. Each checks a fast way against a plain one, on a few tokens."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ..model.architecture import takes_left_padding, unwrapped
from ..model.forward.attention import Scoring
from ..model.forward.block_attention import BlockAttention
from ..model.forward.blocks import group_blocks
from ..model.forward.packing import padded
from ..model.forward.probes import logits_agree, probe_tokens
from ..model.policy import Policy
from ..oom_retry import is_any_oom
from .capacity import choose_capacity
from .kv_cache import LayerShapes
from .layers import FastLayers
from .paged_session import PagedSession
from .requests import Request, StopRule
from .runner import CacheLayout
from .sampler import Draw, Sampler, Sampling
from .states import StateCache, states_in
from .static_session import CacheUse, ModelCacheDecoder

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_STEPS = 3  # With graphs, the first step is eager, and the third shows what the capture of the second has frozen.


def probe_paged_cache(policy: Policy, layers: FastLayers) -> CacheLayout | str:
    """Return what a model caches, or else why it cannot use the paged KV cache."""
    layout = _or_failure(partial(_find_layout, policy, layers))
    if isinstance(layout, str):
        return layout
    is_right = _or_failure(partial(_decodes_right, policy, layout, layers))
    if is_right is not True and layout.states is not None:
        # Some recurrent layers forget their state if they are given several tokens.
        layout = replace(layout, can_continue=False)
        is_right = _or_failure(partial(_decodes_right, policy, layout, layers))
    return layout if is_right is True else is_right or "its logits change with that cache"


def graph_obstacle(
    policy: Policy, layout: CacheLayout, layers: FastLayers, sampling: Sampling, stream: torch.cuda.Stream
) -> str | None:
    """Return why decode steps cannot be replayed as CUDA graphs, or None if a replay equals the eager steps."""
    try:
        # A capture that fails can leave the random generator unusable, so waits are looked for first.
        eager = _decode(policy, layout, layers, sampling, None, forbids_waits=True)[2]
        replayed = _decode(policy, layout, layers, sampling, stream)[2]
    except Exception as error:  # A model's code may raise anything during a capture.
        if is_any_oom(error):
            raise
        return "its forward makes the host wait" if "synchroniz" in str(error) else str(error).partition("\n")[0]
    with policy.hardware.autocast():
        return None if logits_agree(policy.model, replayed, eager) else "a replay gives other logits"


def probe_model_cache(policy: Policy) -> CacheUse:
    """Return the fastest way to use a model's own KV cache. RoBERTa's positions do not start at 0."""
    if takes_left_padding(policy.model) and _or_failure(partial(_reorders_right, policy, (4, 1))) is True:
        return CacheUse(cached=True, left_padded=True)
    if _or_failure(partial(_reorders_right, policy, (3, 3))) is True:
        return CacheUse(cached=True, left_padded=False)
    logger.warning(
        "%s's KV cache cannot be copied among completions, so rollout rereads each sequence for every token.",
        type(unwrapped(policy.model)).__name__,
    )
    return CacheUse(cached=False, left_padded=False)


def _or_failure(probe: Callable[[], _Result]) -> _Result | str:
    """Return the result of a probe, or a description of its error."""
    try:
        return probe()
    except Exception as error:  # A model's code may raise anything with a cache or an attention that it does not know.
        if is_any_oom(error):
            raise
        return f"it fails with that cache ({type(error).__name__}: {str(error)[:200]})"


def _find_layout(policy: Policy, layers: FastLayers) -> CacheLayout | str:
    """Run the model with our attention, and note what its layers cache."""
    model, tokens, calls = policy.model, probe_tokens(policy.head, 2), []
    ids, attention = torch.tensor([tokens], device=policy.device), BlockAttention(group_blocks([(tokens, [])]))

    def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        calls.append((key, value, scoring.window))
        return attention(query, key, value, scoring)

    inputs = {"position_ids": torch.arange(2, device=policy.device)[None], "elbowroom_attention": attend}
    if (obstacle := policy.sharing.obstacle(0)) is None:
        with layers.running(has_state=False), layers.noting_inputs():
            model(input_ids=ids, use_cache=False, **inputs)
        return CacheLayout(LayerShapes(calls))

    with policy.running(training=False), policy.hardware.autocast(), torch.no_grad():
        output = model(input_ids=ids, use_cache=True, return_dict=True)
    keyword, cache = next(((name, value) for name, value in output.items() if isinstance(value, Cache)), ("", None))
    if type(cache) is not DynamicCache or not states_in(cache):
        return obstacle
    attention_layers = sum(getattr(layer, "keys", None) is not None for layer in cache.layers)
    states = StateCache(config=model.config)
    with layers.running(has_state=True), layers.noting_inputs():
        model(input_ids=ids, use_cache=True, **{keyword: states}, **inputs if attention_layers else {})
    return CacheLayout(LayerShapes(calls), states, keyword) if len(calls) >= attention_layers else obstacle


def _decodes_right(policy: Policy, layout: CacheLayout, layers: FastLayers) -> bool:
    requests, places, decoded = _decode(policy, layout, layers, Sampling(frozenset(), None), None)
    ids = padded([[*request.prompt, *request.token_ids] for request in requests], torch.long, policy.device)
    rows = [row for _ in places for row in range(len(requests))]
    columns = [len(request.prompt) - 1 + place for place in places for request in requests]
    with policy.running(training=False), policy.hardware.autocast(), torch.no_grad():
        _, output = policy.head.run(policy.model, lambda h: h[rows, columns][None], input_ids=ids, use_cache=False)
        return logits_agree(policy.model, decoded, output.logits[0].to(decoded.device))


class _Recorder(Sampler):
    """Keeps each step's logits, and samples as a run would. The tokens that it returns do not depend on them."""

    def __init__(self, policy: Policy, sampling: Sampling, rows: int) -> None:
        super().__init__(replace(sampling, stop_ids=frozenset()), policy.head.out_features, policy.device)
        self.logits = torch.zeros(_STEPS + 1, rows, policy.head.out_features, device=policy.device)
        self._step = torch.zeros(1, dtype=torch.long, device=policy.device)

    def draw(self, logits: Tensor, uniforms: Tensor, turn_lengths: Tensor, seen: Tensor | None) -> Draw:
        self.logits.index_copy_(0, self._step, logits[None].float())
        self._step += 1
        super().draw(logits, uniforms, turn_lengths, seen)
        return Draw((uniforms * logits.shape[1]).long(), uniforms, uniforms)


class _SessionWithoutWaits(PagedSession):
    """Its decode steps raise if the host waits. That switch is the whole process's, so no other thread may run."""

    def _decode_step(self, batch: Any) -> None:
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                super()._decode_step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(previous)


def _decode(
    policy: Policy,
    layout: CacheLayout,
    layers: FastLayers,
    sampling: Sampling,
    stream: Any,
    forbids_waits: bool = False,
) -> tuple[list[Request], list[int], Tensor]:
    """Decode three requests. Return them, the places of their sampled tokens, and the logits, place by place."""
    tokens, has_state = probe_tokens(policy.head, 9), layout.states is not None
    requests = [
        Request(tuple(prompt), _STEPS, str(n)) for n, prompt in enumerate([tokens[:5], tokens[:5], tokens[5:7]])
    ]
    capacity = choose_capacity([5, 2], [_STEPS + 3] * 3, 3, layout.layers.token_bytes(), math.inf)
    places = list(range(_STEPS))
    with layers.running(has_state):
        recorder, session_class = (
            _Recorder(policy, sampling, 3),
            _SessionWithoutWaits if forbids_waits else PagedSession,
        )
        session = session_class(policy, layout, capacity, recorder, StopRule(frozenset()), layers.cpu_kernels, stream)
        for request in requests:
            session.submit(request)
        while not session.step():
            pass
        if has_state:  # The requests go on after some appended tokens.
            places.append(_STEPS + 2)
            for request in reversed(requests):
                request.room += 3
                request.append(tokens[7:])
                session.submit(request)
            while not session.step():
                pass
    return requests, places, recorder.logits[: len(places)].flatten(0, 1)


@torch.no_grad()
def _reorders_right(policy: Policy, prompt_lengths: tuple[int, int]) -> bool:
    """Tell whether a step with the model's own cache, after reordering its rows, gives a plain forward's logits."""
    model, head = policy.model, policy.head
    tokens = probe_tokens(head, 10)
    # A model may sample its padding token. RoBERTa gives that no position, unless it is in the KV cache.
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < head.out_features:
        tokens[1] = padding
    prompts, following = (tokens[: prompt_lengths[0]], tokens[4 : 4 + prompt_lengths[1]]), tokens[8:]
    rows = [[*prompt, token] for prompt, token in zip(reversed(prompts), following, strict=True)]
    with policy.hardware.autocast(), policy.running(training=False):
        plain = [model(input_ids=torch.tensor([row], device=model.device), use_cache=False).logits for row in rows]
        decoder = ModelCacheDecoder(model, head, prompts, cached=True)
        decoder.start()
        decoder.keep(torch.tensor([0, 0, 1, 1], device=model.device))
        decoder.keep(torch.tensor([3, 0], device=model.device))
        decoded = decoder.step(torch.tensor(following, device=model.device))
        return logits_agree(model, decoded, torch.stack([logits[0, -1] for logits in plain]))
