"""One rollout's conversation with its tools."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..types import Episode, Messages, Prompt, Reply
from ..worker_thread import WorkerThread
from .tool_chat import ToolChat
from .tools import ToolRunner


class ToolEpisode(Episode):
    """Answers the calls in each turn. It ends at a turn without calls, or after `most_replies` replies.

    Attributes:
        messages: The assistant's and the tools' messages so far, as rewards get them.
    """

    def __init__(
        self, prompt: Prompt, chat: ToolChat, schemas: list[dict[str, Any]], runner: ToolRunner, most_replies: float
    ) -> None:
        super().__init__(prompt)
        self._chat, self._schemas, self.runner, self._replies_left = chat, schemas, runner, most_replies
        self._last_reply: list[int] = []
        self.messages: Messages = []

    def reply(self, turn: Sequence[int], room: int) -> Future[Reply] | None:
        self.messages.append(message := self._chat.parse(turn, self._last_reply or self.prompt, self._schemas))
        if not message.get("tool_calls") or self._replies_left <= 0:
            return None
        self._replies_left -= 1
        # A tool may edit its arguments, and the message must keep what the model wrote.
        get_results = self.runner.start(copy.deepcopy(message["tool_calls"]))
        waiter = WorkerThread("elbowroom-tool-results")
        future = waiter.submit(partial(self._encode, get_results, room))
        waiter.stop()
        return future

    def _encode(self, get_results: Callable[[], Messages], room: int) -> Reply:
        """Wait for the results and return their tokens. Results that do not fit are dropped, which ends the episode."""
        reply = self._chat.encode_results(results := get_results())
        if len(reply.token_ids) > room:
            self.runner.count_overflow(results, len(reply.token_ids), room)
            return Reply()
        self.messages += results
        self._last_reply = list(reply.token_ids)
        return reply
