"""From a row's prompt to the one that a rollout reads: with what its environment said, and with its images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..data.pictures import with_sources
from ..data.prompts import PromptCodec
from ..data.rows import check_row, excerpt
from ..environments.agent import with_observation
from ..model.policy import Policy
from ..types import Prompt, Row

Observation = str | list[Any] | None


class Opening(NamedTuple):
    """A rollout's prompt as the model reads it, and as rewards get it. Only the latter's chat holds pictures."""

    prompt: Prompt
    for_rewards: Any


def open_rollouts(
    prompts: Sequence[Prompt], observations: Sequence[Observation], codec: PromptCodec, policy: Policy
) -> list[Opening]:
    """Return each rollout's opening. Those that are alike share one, so a group's images are read and encoded once."""
    by_source: dict[Any, Opening] = {}
    by_content: dict[Prompt, Prompt] = {}
    for prompt, observation in zip(prompts, observations, strict=True):
        if (key := _key(prompt, observation)) not in by_source:
            read, for_rewards = _opening(prompt, observation, codec)
            if read.images is not None:
                read = by_content.setdefault(read, read)
                policy.place_images(read)  # A frozen tower's pixels are dropped before the next are made.
            by_source[key] = Opening(read, for_rewards)
    return [by_source[_key(*pair)] for pair in zip(prompts, observations, strict=True)]


def _key(prompt: Prompt, observation: Observation) -> Any:
    return id(prompt), id(observation) if isinstance(observation, list) else observation


def _opening(prompt: Prompt, observation: Observation, codec: PromptCodec) -> Opening:
    with_images = codec.chat_with_images(prompt.row)
    if with_images is None and not observation:
        return Opening(prompt, prompt.row["prompt"])
    chat = escaped = with_images or prompt.row["prompt"]
    where = getattr(prompt.row, "where", f"The row of {excerpt(chat)}")
    if observation:
        where = "The prompt after `reset`"
        chat, escaped = (with_observation(chat, observation, escape) for escape in (str, codec.template.escape))
    row: Row = {"prompt": escaped, "environment": prompt.row.get("environment")}
    check_row(row, where)
    read = codec.read_images(row, where) or codec.encode(row, where)
    shown = chat
    if read.images is not None:
        chat, shown = with_sources(chat, read.images.pictures), with_sources(chat, ())
    return Opening(replace(prompt, row={"prompt": shown}, token_ids=read.token_ids, images=read.images), chat)
