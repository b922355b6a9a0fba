"""Whose turn it is in each rollout: the model's, or that of its tools. Both engines use this. It has no tensors."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ..types import Completion, Episode, Prompt, Reply
from .lengths import CompletionLimit
from .requests import Request

POLL = 0.05  # An engine that has nothing to do looks for an interrupt after this many seconds.


class Turns:
    """The requests of some episodes. They outlast a KV cache, so no tool is called again after an OOM.

    Attributes:
        groups: A request for each episode.
        sampling: The requests whose turn is the model's, as an ordered set.
        replies: The requests that wait for their episode, by the future of its reply.
    """

    def __init__(self, groups: Sequence[Sequence[Episode]], limit: CompletionLimit, seed: int, first: int) -> None:
        self.groups: list[list[Request]] = [[] for _ in groups]
        self._episodes: dict[Request, Episode] = {}
        for index, (episodes, requests) in enumerate(zip(groups, self.groups, strict=True), first):
            for number, episode in enumerate(episodes):
                prompt = episode.prompt.token_ids
                requests.append(Request(prompt, limit.room_after(len(prompt)), f"{seed}/{index}/{number}"))
                self._episodes[requests[-1]] = episode
        self.sampling = dict.fromkeys(self._episodes)
        self.replies: dict[Future[Reply], Request] = {}

    def __bool__(self) -> bool:
        return bool(self.sampling or self.replies)

    def end_turn(self, request: Request) -> bool:
        """Give the model's turn to its episode, and return whether a reply will come."""
        del self.sampling[request]
        reply = self._episodes[request].reply(request.token_ids[request.turn_start :], request.room_left)
        if reply is not None:
            self.replies[reply] = request
        return reply is not None

    def take_replies(self) -> list[Request]:
        """Append the replies that have come, and return their requests. One that is then done has ended.

        If the model has nothing to sample, this waits a little for the first.
        """
        if not self.sampling:
            wait(self.replies, POLL, FIRST_COMPLETED)
        answered = []
        for reply in [reply for reply in self.replies if reply.done()]:
            answered.append(request := self.replies.pop(reply))
            token_ids, images = reply.result()
            if token_ids:
                request.append(token_ids)
                request.appended_images += [images] if images else []
            if not request.is_done:
                self.sampling[request] = None
        return answered

    def prompt_of(self, request: Request) -> Prompt:
        return self._episodes[request].prompt

    def completions(self) -> list[list[Completion]]:
        return [[request.completion() for request in group] for group in self.groups]
