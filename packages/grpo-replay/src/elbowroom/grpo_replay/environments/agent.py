"""A run's tools and environments, from the trainer's arguments to the episodes of a batch."""

import copy
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ..background_loop import BackgroundLoop
from ..config.settings import ToolSettings
from ..data.pictures import has_text, with_text_joined
from ..data.prompts import ToolSchemas
from ..data.rows import EMPTY_CHAT, excerpt
from ..errors import InputError, RolloutError
from ..types import Episode, Messages, Prompt, Row
from .episode import ToolEpisode
from .pool import EnvironmentPool, Factory, Slot, start_in_order
from .tool_chat import ToolChat
from .tools import Tool, ToolRunner, by_name, schema_of

logger = logging.getLogger(__name__)


class Agent:
    """What the model may act on. Making it makes one instance of each environment, to find its tools and its reward.

    Attributes:
        schemas: The tools that each environment's prompts describe.
        rewards: A reward function for each class of environment that has `get_reward`.
        chat: The format of calls and results. The trainer sets it if there are tools.
        slots: Those of the latest batch.
    """

    def __init__(
        self,
        tools: Sequence[Tool] | None,
        factory: Factory | Mapping[str, Factory] | None,
        settings: ToolSettings,
        loop: BackgroundLoop,
    ) -> None:
        if callable(tools) or isinstance(tools, str | Mapping):
            raise InputError(f"`tools` must be a list of functions, not a {type(tools).__name__}.")
        factories: dict[Any, Any] = dict(factory) if isinstance(factory, Mapping) else {None: factory}
        if factory is not None and not (factories and all(map(callable, factories.values()))):
            raise InputError("`environment_factory` must be a class or a function, or a mapping from names to those.")
        self._tools, self.settings, self.has_environments = list(tools or ()), settings, factory is not None
        self._pool = EnvironmentPool(factories if self.has_environments else {}, loop, settings.concurrent_tools)
        weakref.finalize(self, self._pool.close)  # A trainer may be refused, or never train.
        self.slots = self._pool.take(list(factories))
        self.schemas = ToolSchemas({s.name: list(map(schema_of, self._tools_in(s).values())) for s in self.slots})
        classes = dict.fromkeys(type(slot.environment) for slot in self.slots)
        self.rewards = [_EnvironmentReward(self, cls) for cls in classes if callable(getattr(cls, "get_reward", None))]
        self.chat: ToolChat | None = None
        self._warned: set[tuple[str, type]] = set()

    @property
    def has_tools(self) -> bool:
        return any(self.schemas.by_environment.values())

    @property
    def environments(self) -> list[Any] | None:
        """The environment of each rollout in the latest batch."""
        return [slot.environment for slot in self.slots] if self.has_environments else None

    def reset(self, rows: Sequence[Row]) -> list[str | list[Any] | None]:
        """Give each rollout a slot, reset its environment with its row, and return what each `reset` returned."""
        self.slots = slots = self._pool.take([self.schemas.name_for(row) for row in rows])
        if not self.has_environments:
            return [None] * len(rows)
        calls = [(slot, slot.environment.reset, _keywords(row, slot)) for slot, row in zip(slots, rows, strict=True)]
        observations = []
        for slot, row, future in zip(slots, rows, start_in_order(calls), strict=True):
            slot.caller.wait(future)
            subject = f"`{type(slot.environment).__name__}.reset`"
            where = getattr(row, "where", None) or f"the prompt {excerpt(row['prompt'])}"
            if error := future.exception():
                raise RolloutError(f"{subject} raised {error!r} for {where}.") from error
            if not isinstance(observation := future.result(), str | list | None):
                raise RolloutError(f"{subject} must return text, a list of blocks or None, not {observation!r:.100}.")
            observations.append(observation)
        return observations

    def episodes(self, prompts: Sequence[Prompt]) -> list[Episode]:
        """Return an episode for each rollout that `reset` has begun."""
        if self.chat is None:
            return list(map(Episode, prompts))
        most = self.settings.max_tool_calling_iterations
        return [
            ToolEpisode(
                prompt,
                self.chat,
                self.schemas.by_environment[slot.name],
                ToolRunner(self._tools_in(slot), slot.caller, self.settings, self._warned),
                math.inf if most is None else most,
            )
            for prompt, slot in zip(prompts, self.slots, strict=True)
        ]

    def interrupt(self) -> None:
        self._pool.interrupt()

    def close(self) -> None:
        self._pool.close()

    def _tools_in(self, slot: Slot) -> dict[str, Tool]:
        return by_name(self._tools + (slot.methods() if self.has_environments else []))


class _EnvironmentReward:
    """The reward of one class of environment. It is None for a rollout in another."""

    def __init__(self, agent: Agent, environment_class: type) -> None:
        self._agent, self._class, self.__name__ = weakref.proxy(agent), environment_class, environment_class.__name__

    def __call__(self, environments: Sequence[Any]) -> list[Any]:
        slots = {id(slot.environment): slot for slot in self._agent.slots if type(slot.environment) is self._class}
        scored = [slots[id(environment)] for environment in environments if id(environment) in slots]
        futures = dict(zip(scored, start_in_order([(s, s.environment.get_reward, {}) for s in scored]), strict=True))
        for slot, future in futures.items():
            slot.caller.wait(future)
        return [self._reward(slots[id(e)], futures[slots[id(e)]]) if id(e) in slots else None for e in environments]

    def _reward(self, slot: Slot, future: Future[Any]) -> Any:
        """Return a rollout's reward. A call that timed out may have broken its environment, which then gives none."""
        if slot.caller.has_abandoned and isinstance(error := future.exception(), Exception):
            message = "`%s.get_reward` raised %r after a tool timed out, so that rollout gets no reward from it."
            logger.warning(message, self.__name__, error)
            return None
        return future.result()


def _keywords(row: Row, slot: Slot) -> dict[str, Any]:
    """Return a row's columns for `reset`, as copies. The column that chose the environment is not among them."""
    hidden = {"environment"} if slot.name is not None else set()
    hidden |= {"prompt"} if row["prompt"] is EMPTY_CHAT else set()
    return {name: copy.deepcopy(value) for name, value in row.items() if name not in hidden}


def with_observation(chat: Messages, observation: str | list[Any], escape: Callable[[str], str] = str) -> Messages:
    """Return a chat with what `reset` returned at the end of its last message. `escape` is applied to that text."""
    content = chat[-1].get("content") or ""
    if isinstance(content, str) and isinstance(observation, str):
        return [*chat[:-1], {**chat[-1], "content": content + escape(observation)}]
    before, added = ([{"type": "text", "text": v}] if isinstance(v, str) else v for v in (content, observation))
    added = [block | {"text": escape(block["text"])} if has_text(block) else block for block in with_text_joined(added)]
    return [*chat[:-1], {**chat[-1], "content": [*before, *added]}]
