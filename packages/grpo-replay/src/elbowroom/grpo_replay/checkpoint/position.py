"""A run's place in its data, as JSON values. Rows may hold anything, so they are stored as their places in the feed."""

from collections import deque
from typing import Any

from ..batching import StepBatches
from ..data.prompts import PromptCodec
from ..source import GroupSource, Order
from ..types import Completion, Group, InputError, Prompt


def dump_position(source: GroupSource, batches: StepBatches) -> dict[str, Any]:
    """A batch that was still being sampled is stored as its prompts, and is sampled again."""
    entries, arrivals, chance = source.buffer._state()
    return {
        "rows": source.feed.length,
        "rows_taken": source.feed.taken,
        "ordered": source.ordered,
        "orders": [[list(map(_dump_prompt, order.prompts)), order.number] for order in source.orders],
        "rerolls": [[due, _dump_prompt(prompt)] for due, prompt in source.rerolls.waiting],
        "replay": [[score, arrival, _dump_group(group)] for score, arrival, group in entries],
        "replay_arrivals": arrivals,
        "replay_random": chance,
        "waiting": [list(map(_dump_group, batch)) for batch in batches.waiting],
        "batches_taken": batches.taken,
    }


def load_position(
    stored: dict[str, Any], batch_size: int, source: GroupSource, batches: StepBatches, codec: PromptCodec
) -> None:
    """`batch_size` is that of the stored run's batches."""
    if stored["rows"] != source.feed.length:
        raise InputError(
            f"The checkpoint's run had {stored['rows']} rows, and `train_dataset` has {source.feed.length}."
        )
    unscored = [each for own, _ in stored["orders"] for each in own] + [each for _, each in stored["rerolls"]]
    rows = source.feed.skip_to(stored["rows_taken"], {each["serial"] for each in unscored})
    for each in unscored:
        if not codec.could_give(rows[each["serial"]], each["token_ids"]):
            raise InputError("`train_dataset` or the tokenizer gives other prompts than in the checkpoint's run.")
    known: dict[tuple[int, int], Prompt] = {}  # the parts of a group are joined by their prompt's identity

    def prompt(own: dict[str, Any]) -> Prompt:
        made = Prompt(rows.get(own["serial"], {}), tuple(own["token_ids"]), own["rerolls"], own["serial"])
        return known.setdefault((made.serial, made.rerolls), made)

    def group(own: dict[str, Any]) -> Group:
        completions = tuple(
            Completion(**{name: _tuples(value) for name, value in c.items()}) for c in own["completions"]
        )
        return Group(prompt(own["prompt"]), completions, own["policy_version"], own["replayed"], own["is_corrected"])

    source.ordered = stored["ordered"]
    source.orders = deque(Order(list(map(prompt, own)), number) for own, number in stored["orders"])
    source.rerolls.waiting = deque((due, prompt(own)) for due, own in stored["rerolls"])
    entries = [(score, arrival, group(own)) for score, arrival, own in stored["replay"]]
    source.buffer._restore(entries, stored["replay_arrivals"], _tuples(stored["replay_random"]))
    batches.restore(
        [group(part) for batch in stored["waiting"] for part in batch], stored["batches_taken"] * batch_size
    )


def _dump_prompt(prompt: Prompt) -> dict[str, Any]:
    return {"token_ids": prompt.token_ids, "rerolls": prompt.rerolls, "serial": prompt.serial}


def _dump_group(group: Group) -> dict[str, Any]:
    """It shares the completions' tuples, as a position is noted at every step."""
    return vars(group) | {"prompt": _dump_prompt(group.prompt), "completions": list(map(vars, group.completions))}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
