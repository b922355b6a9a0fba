"""Rollouts from the user's own `rollout_func`."""

import copy
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import Any

from ..errors import RolloutError
from ..model.architecture import context_length
from ..model.micro_batches import TokenLimit
from ..model.overrides import in_mode
from ..model.policy import Policy
from ..model.rescoring import as_if_sampled
from ..types import Completion, Prompt, RolloutEngine, groups_in_order

RolloutFunc = Callable[[list[Any], Any], Mapping[str, Any]]
_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


class TrainerView:
    """The trainer as `rollout_func` gets it. Its `model` is the one to sample from, which with async is a copy."""

    def __init__(self, trainer: Any, model: Any, engine: RolloutEngine, seeds: Iterator[tuple[int, int]]) -> None:
        self._trainer, self._engine, self._seeds = trainer, engine, seeds
        self.model = self.model_wrapped = model
        self.vllm_generation = SimpleNamespace(generate=self._generate_as_trl)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def generate(self, prompt_ids: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[list[float]]]:
        """Sample one turn after each list of tokens, with the run's engine and options.

        Args:
            prompt_ids: The tokens to go on from. Equal ones are read once.

        Returns:
            Each turn's tokens, and their log-probabilities.
        """
        groups = self._engine.generate([list(map(int, ids)) for ids in prompt_ids], 1, *next(self._seeds))
        return [list(turn.token_ids) for (turn,) in groups], [list(turn.sampling_logps) for (turn,) in groups]

    def _generate_as_trl(self, prompts: Any, images: Any = None, num_generations: int = 1, profiler: Any = None) -> Any:
        """Equal TRL's `vllm_generation.generate`, whose prompts are repeated already."""
        if images and any(images):
            raise RolloutError("`vllm_generation.generate` takes no images here.")
        token_ids, logps = self.generate(prompts)
        by_token = ([[[value] for value in row] for row in rows] for rows in (logps, token_ids))
        return list(prompts), token_ids, *by_token, None


class CustomRollouts:
    """Calls `rollout_func` with a view of `trainer`, and checks what it returns."""

    def __init__(
        self,
        function: RolloutFunc,
        trainer: Any,
        policy: Policy,
        engine: RolloutEngine,
        stop_ids: frozenset[int],
        micro_batch_limits: tuple[int, TokenLimit],
        use_vllm: bool,
    ) -> None:
        self._function, self._policy, self._engine, self._stop_ids = function, policy, engine, stop_ids
        self._limits, self._use_vllm = micro_batch_limits, use_vllm
        self._trainer = weakref.proxy(trainer)  # Deleting the trainer must free its memory at once.

    def run(
        self, prompts: Sequence[Prompt], chats: Sequence[Any], seed: int, first: int
    ) -> tuple[list[Prompt], list[Completion], dict[str, list[Any]]]:
        """Return each rollout's prompt as the function tokenized it, its completion, and the function's other keys.

        `chats` has the prompts as the function gets them, with any pictures.
        """
        policy = self._policy
        seeds = ((seed << 20 | call, first) for call in count())
        view = TrainerView(self._trainer, policy.model, self._engine, seeds)
        with policy.unsharded():
            if not prompts:
                return [], [], {}
            try:
                with in_mode(policy.model, training=False), policy.hardware.autocast():
                    output = self._function([copy.deepcopy(chat) for chat in chats], view)
            except CancelledError:
                raise
            except Exception as error:
                raise RolloutError(f"`rollout_func` raised {error!r}.") from error
            columns = _columns(output, len(prompts))
            rows = zip(*(columns.pop(name, [None] * len(prompts)) for name in (*_REQUIRED, "env_mask")), strict=True)
            prompt_ids, sampled = zip(*(self._checked(index, *row) for index, row in enumerate(rows)), strict=True)
            read = [replace(prompt, token_ids=ids) for prompt, ids in zip(prompts, prompt_ids, strict=True)]
            scored = as_if_sampled(groups_in_order(read, sampled), policy, *self._limits)
        # As in TRL, the function's log-probabilities are only for the importance weights of `use_vllm`.
        return read, list(map(_with_given_logps, scored, sampled)) if self._use_vllm else scored, columns

    def _checked(
        self, index: int, prompt_ids: Any, completion_ids: Any, logps: Any, mask: Any
    ) -> tuple[tuple[int, ...], Completion]:
        """Return one rollout's prompt and completion. A log-probability that was not given is NaN."""
        where, vocabulary = f"Rollout {index} from `rollout_func`", self._policy.head.out_features
        try:
            prompt, token_ids = (tuple(map(operator.index, ids)) for ids in (prompt_ids, completion_ids))
            given = (math.nan,) * len(token_ids) if logps is None else tuple(map(_number, logps))
            loss_mask = None if mask is None else tuple(map(bool, mask))
        except (TypeError, ValueError) as error:
            raise RolloutError(f"{where} must have flat lists of token ids and of numbers: {error}.") from None
        if not prompt or not token_ids:
            raise RolloutError(f"{where} has no tokens in its {'completion' if prompt else 'prompt'}.")
        if not 0 <= min(prompt + token_ids) <= max(prompt + token_ids) < vocabulary:
            raise RolloutError(f"{where} has token ids outside the model's {vocabulary}.")
        if len(prompt + token_ids) > (context := context_length(self._policy.model) or math.inf):
            raise RolloutError(f"{where} has {len(prompt + token_ids)} tokens, and the model's context is {context}.")
        for name, values in (("logprobs", given), ("env_mask", loss_mask)):
            if values is not None and len(values) != len(token_ids):
                raise RolloutError(f"{where} has {len(values)} `{name}` values for {len(token_ids)} `completion_ids`.")
        return prompt, Completion(token_ids, given, 0.0, token_ids[-1] not in self._stop_ids, loss_mask=loss_mask)


def _columns(output: Any, size: int) -> dict[str, list[Any]]:
    """Return each key of the function's result as a list with an entry for each rollout."""
    if not isinstance(output, Mapping) or not output.keys() >= set(_REQUIRED):
        got = f"one with {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise RolloutError(f"`rollout_func` must return a mapping with {', '.join(_REQUIRED)}, not {got}.")
    columns = {}
    for name, values in output.items():
        is_each = isinstance(values, list) or (name in (*_REQUIRED, "env_mask") and hasattr(values, "__len__"))
        columns[name] = list(values) if is_each else [values] * size
        if len(columns[name]) != size:
            raise RolloutError(
                f"`rollout_func` returned {len(values)} `{name}` for {size} prompts. Each prompt is repeated "
                "`num_generations` times already, so return one for each."
            )
    return columns


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _with_given_logps(scored: Completion, sampled: Completion) -> Completion:
    pairs = zip(sampled.sampling_logps, scored.sampling_logps, strict=True)
    return replace(scored, sampling_logps=tuple(given if math.isfinite(given) else ours for given, ours in pairs))
