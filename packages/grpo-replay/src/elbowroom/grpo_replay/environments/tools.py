"""Describing tools to the model, and answering its calls within limits."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from PIL import Image
from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from ..background_loop import TimeIsUp
from ..config.settings import ToolSettings
from ..data.pictures import image_blocks, open_picture, source_of, with_text_joined
from ..data.tokenizing import content_text
from ..errors import InputError
from ..types import Messages
from .caller import Caller, is_async

logger = logging.getLogger(__name__)

Tool = Callable[..., Any]
EVENTS = ("call", "failure", "timeout", "truncation", "overflow")  # These are counted for the `tools/*` metrics.


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Return the tools by the names that the model calls. Raise an `InputError` unless each has its own."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if not callable(tool) or not hasattr(tool, "__name__"):
            raise InputError(f"A tool must be a function or a method, with a name, not {tool!r:.200}.")
        if named.setdefault(tool.__name__, tool) != tool:
            raise InputError(f"Two tools are named `{tool.__name__}`.")
    return named


def schema_of(tool: Tool) -> dict[str, Any]:
    try:
        return dict(get_json_schema(tool))
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise InputError(
            f"The tool `{tool.__name__}` needs type hints, and a docstring with an Args section: {error}. To hide an "
            "environment's method from the model, start its name with an underscore."
        ) from error


class _Call(NamedTuple):
    name: str
    future: Future[Any]
    deadline: float | None


class ToolRunner:
    """Answers the calls of one rollout. `warned` has the failures that any rollout has warned of.

    Attributes:
        counts: How often each of `EVENTS` has happened.
    """

    def __init__(
        self, tools: Mapping[str, Tool], caller: Caller, settings: ToolSettings, warned: set[tuple[str, type]]
    ) -> None:
        self._tools, self._caller, self._settings, self._warned = tools, caller, settings, warned
        self.counts = Counter(dict.fromkeys(EVENTS, 0))

    def start(self, calls: Sequence[Mapping[str, Any]]) -> Callable[[], Messages]:
        """Begin a turn's calls, and return a function that waits for their messages. Call that on another thread.

        Plain tools run in order, and async ones run together. The messages are in the order of the calls.
        """
        # Whichever thread iterates over this starts the calls, and waits for the plain ones.
        started: Iterable[_Call | dict[str, Any]] = self._started([call["function"] for call in calls])
        if not self._caller.is_threaded:  # Plain tools must then run here, on the thread that samples.
            started = list(started)
        return lambda: [call if isinstance(call, dict) else self._message(call) for call in list(started)]

    def count_overflow(self, results: Messages, tokens: int, room: int) -> None:
        """Record that a turn's results were dropped, as their `tokens` do not fit in `room`."""
        self.counts["overflow"] += len(results)
        if (key := ("", OverflowError)) not in self._warned:
            self._warned.add(key)
            logger.warning(
                "A result of `%s` takes %d tokens, and its rollout had room for %d, so it ended there. If "
                "`tools/overflow_frequency` stays high, raise `max_completion_length`, or lower "
                "`max_tool_result_length`.",
                *(results[0]["name"], tokens, room),
            )

    def _started(self, functions: Sequence[Mapping[str, Any]]) -> Iterator[_Call | dict[str, Any]]:
        """Yield each async call as it starts, and the message of each plain one as it ends."""
        for function in functions:
            name, arguments, limit = function["name"], function["arguments"], self._settings.tool_timeout
            self.counts["call"] += 1
            if (tool := self._tools.get(name)) is None:
                yield self._failure(name, f"Tool {name} not found.")
            elif not isinstance(arguments, dict):
                yield self._failure(name, "The arguments must be an object, with a value for each name.")
            else:
                call = _Call(name, self._caller.start(tool, **arguments), limit and time.monotonic() + limit)
                yield call if is_async(tool) else self._message(call)

    def _message(self, call: _Call) -> dict[str, Any]:
        """Wait for a call, and return its `tool` message."""
        name, future, deadline = call
        try:
            self._caller.wait(future, deadline and max(deadline - time.monotonic(), 0))
        except TimeIsUp as error:
            self.counts["timeout"] += 1
            self._warn_once(name, error, "passed `tool_timeout`")
            return self._failure(name, f"Tool {name} took more than {self._settings.tool_timeout:g} seconds.")
        try:
            content = _content(future.result())
        except BaseException as error:  # The model's code may make a tool raise anything, or exit.
            hint = " If it cannot run on a thread, set `concurrent_tools=False`." if "thread" in str(error) else ""
            self._warn_once(name, error, f"raised {error!r:.300}", hint)
            return self._failure(name, str(error) or type(error).__name__)
        return self._within_limit(name, content)

    def _failure(self, name: str, text: str) -> dict[str, Any]:
        self.counts["failure"] += 1
        return self._within_limit(name, str({"error": text}))

    def _within_limit(self, name: str, content: Any) -> dict[str, Any]:
        text, limit = content_text(content), self._settings.max_tool_result_length
        if len(text) > limit:
            self.counts["truncation"] += 1
            pictures = image_blocks([{"content": content}])
            content = f"{text[:limit]}\n[{len(text) - limit} more characters were cut]"
            content = [*pictures, {"type": "text", "text": content}] if pictures else content
        return {"role": "tool", "name": name, "content": content}

    def _warn_once(self, name: str, error: BaseException, what: str, hint: str = "") -> None:
        if (key := (name, type(error))) not in self._warned:
            self._warned.add(key)
            logger.warning("The tool `%s` %s. The model reads that as an error.%s", name, what, hint)


def _content(result: Any) -> str | list[Any]:
    """Return a result as a message's content. Its pictures are decoded here, so a broken one is the tool's failure."""
    result = [{"type": "image", "image": result}] if isinstance(result, Image.Image) else result
    if not (isinstance(result, list) and result and all(map(_is_block, result))):
        return str(result)
    return with_text_joined(
        [
            block if block["type"] == "text" else {"type": "image", "image": open_picture(source_of(block))}
            for block in result
        ]
    )


def _is_block(part: Any) -> bool:
    """Tell a block of a message's content from an item of any other list."""
    block_type = part.get("type") if isinstance(part, dict) else None
    if block_type == "image":
        return "image" in part or part.keys() == {"type", "path"}
    return block_type == "text" and isinstance(part.get("text"), str)
