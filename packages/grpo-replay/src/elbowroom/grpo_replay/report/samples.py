"""Groups as plain records of bounded size, for samples.jsonl and the report."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..rollout.collector import GenerationBatch
from ..types import Messages

_MOST_COMPLETIONS, _MOST_COLUMNS = 16, 40
_LONGEST_TEXT, _LONGEST_CELL = 4000, 500  # These count characters.


def sample_records(batch: GenerationBatch, count: int) -> Iterator[dict[str, Any]]:
    """Yield a record for each of a batch's first `count` groups."""
    start = 0
    for group in batch.groups[:count]:
        columns = ((name, value) for name, value in group.prompt.row.items() if name != "prompt")
        completions = [
            {
                "text": _clipped(_as_text(batch.texts[index]), _LONGEST_TEXT),
                "reward": completion.reward,
                "advantage": completion.advantage,
                "tokens": completion.length,
                "is_cut_off": completion.truncated,
                "rewards": {name: values[index] for name, values in batch.rewards.by_function.items()},
            }
            for index, completion in enumerate(group.completions[:_MOST_COMPLETIONS], start)
        ]
        yield {
            "prompt": _clipped(_as_text((group.completions[0].prompt or group.prompt).row["prompt"]), _LONGEST_TEXT),
            "columns": {str(name): _clipped(str(cell), _LONGEST_CELL) for name, cell in islice(columns, _MOST_COLUMNS)},
            "reward": sum(group.rewards) / len(group.rewards) if group.rewards else None,
            "completions": completions,
        }
        start += len(group.completions)


def _as_text(value: str | Messages) -> str:
    """Return a text as it is, and a chat with each message after its role. A lone answer needs no role."""
    if isinstance(value, str):
        return value
    if len(value) == 1 and value[0]["role"] == "assistant":
        return _message_text(value[0])
    return "\n\n".join(f"{message['role']}: {_message_text(message)}" for message in value)


def _message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(block.get("text") or f"[{block.get('type')}]" for block in content)
    thinking = message.get("reasoning_content") or message.get("thinking")
    calls = (
        json.dumps(call.get("function"), ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()
    )
    return "\n".join(filter(None, [thinking and f"(thinking) {thinking}", str(content), *calls]))


def _clipped(text: str, limit: int) -> str:
    """Leave out the middle of a long text, as an answer is at its end."""
    if len(text) <= limit:
        return str(text)
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
