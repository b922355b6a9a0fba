"""Rollouts from the policy itself, in this process. docs/rollout-engine.md describes the parts."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import psutil
import torch

from ..model.architecture import context_length, rotary_switch_length, unwrapped
from ..model.policy import Policy
from ..oom_retry import OomRetry
from ..types import Completion, Episode, RolloutEngine
from .capacity import choose_capacity
from .layers import FastLayers
from .lengths import CompletionLimit
from .paged_session import PagedSession
from .probes import graph_obstacle, probe_model_cache, probe_paged_cache
from .requests import Request, Session, StopRule
from .sampler import Sampler, Sampling
from .speculation.draft_model import DraftModel
from .speculation.length import Speculation
from .speculation.session import SpeculativeSession
from .static_session import CacheUse, StaticSession
from .turns import POLL, Turns

logger = logging.getLogger(__name__)

# With no budget, the KV cache takes at most this share of the free memory. An async update needs the rest.
_FREE_SHARE, _FREE_SHARE_BESIDE_UPDATE = 0.7, 0.35


class LocalEngine(RolloutEngine):
    """Decodes with the policy itself. Every rank must make one, before any thread samples.

    Args:
        policy: The model to sample from.
        sampling: How tokens are drawn.
        oom_retry: Limits the requests that are decoded at once.
        decode: Gives the text of some tokens, for stop strings.
        cache_bytes: The most memory for the KV cache's pages, though they always hold one sequence at its longest. If
            None, they get a share of what is free, however little that is.
        cpu_kernels: Whether a CPU uses our compiled kernels. If None, it does for a model that is not tiny.
        speculation: How tokens are drafted, or None for plain decoding.
        counts: It gains the sampled "tokens", and the "sweeps" of the weights that each row took for them.

    Attributes:
        draft_model: The low-bit copy that drafts, or None if there is none.
    """

    def __init__(
        self,
        policy: Policy,
        sampling: Sampling,
        oom_retry: OomRetry | None = None,
        decode: Callable[[list[int]], Any] | None = None,
        cache_bytes: int | None = None,
        cpu_kernels: bool | None = None,
        speculation: Speculation | None = None,
        counts: Counter[str] | None = None,
    ) -> None:
        self._counts = Counter[str]() if counts is None else counts
        self._policy, self._oom_retry = policy, oom_retry or OomRetry("A rollout")
        self.sampling, self._decode, self._cache_bytes = sampling, decode, cache_bytes
        self._is_planned = cache_bytes is not None
        self._stop, self._last_cache_bytes = threading.Event(), 0
        self._limit = CompletionLimit(sampling.max_tokens, context_length(policy.model))
        self._rotary_switch, self._has_warned_of_rotary = rotary_switch_length(policy.model), False
        with policy.unsharded():
            self._layers = FastLayers(policy, cpu_kernels)
            found = probe_paged_cache(policy, self._layers) if policy.settings.share_prompts else ""
            self._layout = None if isinstance(found, str) else found
            self._obstacle = found if isinstance(found, str) else policy.sharing.obstacle(sys.maxsize)
            self._speculation, self.draft_model = self._prepare_speculation(speculation)
            self._graph_stream = None if self._speculation else self._probe_graphs()

    def run(self, groups: Sequence[Sequence[Episode]], seed: int, first: int = 0) -> list[list[Completion]]:
        """Run episodes, as `RolloutEngine.run` describes. One that waits for a tool keeps its KV cache."""
        self._stop.clear()
        turns = Turns(groups, self._limit, seed, first)
        requests = [request for group in turns.groups for request in group]
        with self._policy.unsharded():
            prompts = [episode.prompt for group in groups for episode in group]
            placed = {prompt: self._policy.place_images(prompt) for prompt in dict.fromkeys(prompts)}
            for request, prompt in zip(requests, prompts, strict=True):
                request.images = placed[prompt]
            if requests:
                self._oom_retry.run(partial(self._finish, turns), len(requests))
        self._warn_of_rotary_switch(max((len(r.prompt) + len(r.token_ids) for r in requests), default=0))
        return turns.completions()

    def interrupt(self) -> None:
        self._stop.set()  # The loop checks it at each step.

    def close(self) -> None:
        """This engine holds nothing outside the process."""

    @contextmanager
    def session(self, requests: Sequence[Request], max_rows: int) -> Iterator[Session]:
        """Allocate a KV cache for these requests, and submit them. It is given back at the end of the block."""
        policy, layout, sampling = self._policy, self._layout, self.sampling
        sampler = Sampler(sampling, policy.head.out_features, policy.device, self.draws_by_quantile)
        stop_rule = StopRule(sampling.stop_ids, sampling.stop_strings, sampling.min_tokens, self._decode)
        longest, limit = max(len(request.prompt) + request.room for request in requests), policy.sharing.longest
        session: Session
        if layout is None or longest > (limit or longest):
            session = StaticSession(policy, self._cache_use, max_rows, sampler, stop_rule, self._counts)
            for request in requests:
                session.submit(request)
            with policy.running(training=False), torch.no_grad(), policy.hardware.autocast():
                yield session
            return
        # A draft would take a batch past the rotary switch sooner, which changes every row's position embeddings.
        speculation = self._speculation if longest <= (self._rotary_switch or longest) else None
        if speculation and self.draft_model:
            self.draft_model.refresh()
        # A GPU's allocator would otherwise keep the update's memory beside the cache, or split the cache's for it.
        _empty_cache(policy.device)
        prompts, rooms = (
            {(request.prompt, request.images) for request in requests},
            [request.room for request in requests],
        )
        token_bytes = layout.layers.token_bytes()
        sizes = [len(prompt) for prompt, _ in prompts], rooms, max_rows, token_bytes, self._cache_limit()
        capacity = choose_capacity(*sizes, has_state=layout.states is not None, holds_longest=self._is_planned)
        self._last_cache_bytes = capacity.page_bytes(token_bytes)
        with self._layers.running(has_state=layout.states is not None):
            make = partial(SpeculativeSession, speculation, self.draft_model) if speculation else PagedSession
            kernels = self._layers.cpu_kernels, self._graph_stream
            session = make(policy, layout, capacity, sampler, stop_rule, *kernels, self._counts)
            try:
                for request in requests:
                    session.submit(request)
                yield session
            finally:
                vars(session).clear()  # The caller may still hold the session.
        _empty_cache(policy.device)

    def _finish(self, turns: Turns, max_rows: int) -> None:
        """Take the remaining turns, with a new KV cache."""
        # An OOM may have come between a turn's last token and its end, or while tools ran.
        for request in [request for request in turns.sampling if request.is_done]:
            turns.end_turn(request)
        while turns.replies:
            self._check_not_stopped()
            wait(turns.replies, POLL)
            turns.take_replies()
        if not turns.sampling:
            return
        try:
            for request in turns.sampling:
                self._place_appended_images(request, turns)
            with self.session(list(turns.sampling), max_rows) as session:
                while turns:
                    self._check_not_stopped()
                    for request in session.step() if turns.sampling else ():
                        if not turns.end_turn(request):
                            session.release(request)
                    for request in turns.take_replies():
                        if request.is_done:
                            session.release(request)
                        else:
                            self._place_appended_images(request, turns)
                            session.submit(request)
        except Exception as error:
            if self._oom_retry.is_oom(error) and self._last_cache_bytes:  # The next try has half the rows too.
                self._cache_bytes = self._last_cache_bytes // 2
            raise

    def _place_appended_images(self, request: Request, turns: Turns) -> None:
        if request.appended_images:
            request.images = self._policy.place_images(turns.prompt_of(request), request.completion())

    def _check_not_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _cache_limit(self) -> float:
        if self._cache_bytes is not None:
            return self._cache_bytes
        device, share = self._policy.device, _FREE_SHARE_BESIDE_UPDATE if self._policy.is_clone else _FREE_SHARE
        return share * (
            torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        )

    @cached_property
    def _cache_use(self) -> CacheUse:
        if self._policy.settings.share_prompts:
            logger.warning(
                "%s cannot use the paged KV cache: %s. Rollouts use its own, in static batches, which is slower.",
                type(unwrapped(self._policy.model)).__name__,
                self._obstacle,
            )
        return probe_model_cache(self._policy)

    def _prepare_speculation(self, wanted: Speculation | None) -> tuple[Speculation | None, DraftModel | None]:
        """Return as much of the wanted speculation as this model allows, and any draft model."""
        if wanted is None:
            return None, None
        if self._layout is None or self._layout.states is not None:
            if wanted.tokens:
                cause = "does not use the paged KV cache" if self._layout is None else "has recurrent layers"
                logger.warning(
                    "`speculative_tokens` has no effect: this model %s, so no draft can be taken back.", cause
                )
            return None, None
        if wanted.draft_bytes and (draft_model := DraftModel(self._policy, wanted.draft_bytes)).fits:
            return wanted, draft_model
        if wanted.draft_bytes:
            logger.warning("The draft's copy is larger than was planned, so drafts are looked up in the text instead.")
        return Speculation(wanted.tokens, costs=replace(wanted.costs, draft_step=0, draft_row=0)), None

    def _probe_graphs(self) -> torch.cuda.Stream | None:
        """Return the stream to capture decode steps in, or None if they run eagerly."""
        policy, weights = self._policy, list(self._policy.model.parameters())
        # Python moves streamed and sharded weights, and a graph stays on one device.
        is_resident = all(weight.device == policy.device for weight in weights) and not policy.hardware.ranks.is_sharded
        if self._layout is None or policy.device.type != "cuda" or not is_resident or self._layers.streams_weights:
            return None
        stream = torch.cuda.Stream(policy.device, priority=-1)
        if policy.is_clone and policy.has_dropout:
            obstacle: str | None = "dropout cannot draw on the trainer's thread during a capture"
        else:
            obstacle = graph_obstacle(policy, self._layout, self._layers, self.sampling, stream)
        if obstacle is not None:
            name = type(unwrapped(policy.model)).__name__
            logger.warning("%s decodes without CUDA graphs, which is slower: %s.", name, obstacle)
        return stream if obstacle is None else None

    def _warn_of_rotary_switch(self, longest: int) -> None:
        """Warn once if sequences have grown long enough to change the model's position embeddings."""
        if longest > (self._rotary_switch or longest) and not self._has_warned_of_rotary:
            logger.warning(
                "This model changes its position embeddings in batches of over %d tokens, so it now samples and "
                "scores with different ones. Ratios are then off wherever completions are used again: with "
                "`num_iterations`, replay, or several steps for a generation. Keep sequences shorter to use those.",
                self._rotary_switch,
            )
            self._has_warned_of_rotary = True


def _empty_cache(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
