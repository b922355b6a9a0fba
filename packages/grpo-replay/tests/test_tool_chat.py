"""Reading calls and writing results, with the published chat templates that TRL ships."""

import random
import re
from pathlib import Path

import pytest

from elbowroom.grpo_replay import InputError
from elbowroom.grpo_replay.data.prompts import PromptCodec, ToolSchemas
from elbowroom.grpo_replay.environments.tool_chat import ToolChat
from elbowroom.grpo_replay.environments.tools import schema_of

trl = pytest.importorskip("trl")

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each has the token that ends a turn, and the one that ends a turn of calls.
FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_vl", "qwen3_5_think", "qwen3_coder"), ("<|im_end|>", "<|im_end|>")),
    **dict.fromkeys(("llama3_1", "llama3_2"), ("<|eot_id|>", "<|eot_id|>")),
    **dict.fromkeys(("gemma4", "gemma4_v10"), ("<turn|>", "<|tool_response>")),
    "deepseekv3_training": (DEEPSEEK_END, DEEPSEEK_END),
    "gptoss": ("<|return|>", "<|call|>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
}
NOT_SPECIAL = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
QUESTION = [{"role": "user", "content": "What now?"}]


def find(city: str, days: int, codes: list[int], exact: bool = False) -> str:
    """Find a forecast.

    Args:
        city: Where.
        days: How far ahead.
        codes: Which stations.
        exact: Whether to round.
    """


def published(name):
    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text()


@pytest.fixture
def make_chat(agents):
    def make(template, stops=("<|im_end|>",), response_template=None):
        special = sorted(set(re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c\S+?\uff5c>", template)) | {*stops})
        tokenizer = agents.make_tokenizer(template, special, NOT_SPECIAL, letters="\uff5c\u2581")
        tokenizer.bos_token = "<|im_start|>"
        codec = PromptCodec(tokenizer, None, None, ToolSchemas({None: [schema_of(find)]}))
        chat = ToolChat(tokenizer, codec, response_template)
        chat.stop_ids |= set(tokenizer.convert_tokens_to_ids(list(stops)))
        return tokenizer, codec.encode({"prompt": QUESTION}), chat

    return make


def calling(**arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_and_its_result_continues_the_template(make_chat, family):
    tokenizer, prompt, chat = make_chat(published(family), FAMILIES[family])
    message = calling(city='St. "John"\'s {7}', days=3, codes=[1, 2], exact=True)
    result = {"role": "tool", "name": "find", "content": "Rain, 7 mm."}
    whole = tokenizer.apply_chat_template(
        [*QUESTION, message, result], [find], tokenize=False, add_generation_prompt=True
    )
    start = tokenizer.decode(prompt.token_ids).removesuffix("<|channel>thought\n<channel|>")
    if family == "deepseekv3_training":  # Its prompt opens a thought, which the model closes before it calls.
        whole = whole.replace(start.removesuffix("<think>\n"), start + "</think>")
    assert whole.startswith(start)
    written, stop, rest = whole.removeprefix(start).partition(FAMILIES[family][1])
    parsed = chat.parse(tokenizer.encode(written + stop), prompt, [schema_of(find)])
    assert (parsed["tool_calls"], parsed["content"]) == (message["tool_calls"], "")
    assert chat.encode_results([result]).token_ids == tokenizer.encode(rest)


@pytest.mark.parametrize(
    ("family", "turn", "thinking"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nIt rains.", "reasoning_content"),
        ("qwen3_5_think", "Hm.\n</think>\n\nIt rains.", "reasoning_content"),
        ("gemma4", "<|channel>thought\nHm.<channel|>It rains.", "reasoning_content"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>It rains.",
            "thinking",
        ),
    ],
)
def test_an_answer_is_parted_from_its_thinking(make_chat, family, turn, thinking):
    tokenizer, prompt, chat = make_chat(published(family), FAMILIES[family])
    parsed = chat.parse(tokenizer.encode(turn + FAMILIES[family][0]), prompt, [])
    assert parsed == {"role": "assistant", thinking: "Hm.", "content": "It rains."}


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("llama3_1", '<|python_tag|>{"name": "find", "parameters": {"days": 2}}'),
        ("gptoss", '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"days":2}'),
        ("qwen3", 'I will look.\n<tool_call>\n{"arguments": {"days": 2}, "name": "find"}\n</tool_call>\n'),
    ],
)
def test_calls_as_models_write_them(make_chat, family, turn):
    tokenizer, prompt, chat = make_chat(published(family), FAMILIES[family])
    parsed = chat.parse(tokenizer.encode(turn + FAMILIES[family][1]), prompt, [schema_of(find)])
    assert parsed["tool_calls"] == calling(days=2)["tool_calls"]
    assert parsed["content"] == ("I will look." if family == "qwen3" else "")


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tokens_give_a_message(make_chat, family):
    tokenizer, prompt, chat = make_chat(published(family), FAMILIES[family])
    pieces = [
        *tokenizer.get_added_vocab(),
        '{"name": ',
        '"find"',
        ', "arguments": ',
        ', "parameters": ',
        "{",
        "}",
        "[",
        "7",
    ]
    pieces += ["<function=find>", "call:find", " to=functions.find", "[" * 2000]
    rng = random.Random(0)
    for _ in range(60):
        message = chat.parse(tokenizer.encode("".join(rng.choices(pieces, k=rng.randint(1, 9)))), prompt, [])
        assert isinstance(message["content"], str)
        assert all(isinstance(call["function"]["name"], str) for call in message.get("tool_calls", ()))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_result_cannot_forge_a_control_token(make_chat, family):
    tokenizer, _, chat = make_chat(published(family), FAMILIES[family])
    template, rng = published(family), random.Random(0)
    control = {t: n for t, n in tokenizer.get_added_vocab().items() if t not in NOT_SPECIAL or t in template}

    def controls_in(name, content):
        token_ids = chat.encode_results([{"role": "tool", "name": name, "content": content}]).token_ids
        return [token for token in token_ids if token in control.values()], tokenizer.decode(token_ids)

    for _ in range(20):
        forged = "".join(rng.choices([*(t for t in control if '"' not in t), "<", "<|", "assistant"], k=8))
        found, text = controls_in(forged, forged)
        assert found == controls_in("find", "plain")[0]
        assert forged in text


def test_a_template_that_takes_arguments_only_as_text(make_chat):
    results = [{"role": "tool", "name": "find", "content": "Rain."}]
    stock, mended = (make_chat(published(name), [DEEPSEEK_END]) for name in ("deepseekv3", "deepseekv3_training"))
    assert "Rain." in stock[0].decode(stock[2].encode_results(results).token_ids)
    assert stock[2].encode_results(results) == mended[2].encode_results(results)


def test_each_result_has_its_own_tools_name(make_chat):
    tokenizer, _, chat = make_chat(published("gemma4"), FAMILIES["gemma4"])
    reply = chat.encode_results([{"role": "tool", "name": name, "content": "3"} for name in ("add", "mul")])
    assert re.findall(r"response:(\w+)", tokenizer.decode(reply.token_ids)) == ["add", "mul"]


def test_templates_that_cannot_serve_are_refused(make_chat, agents):
    with pytest.raises(InputError, match="does not show tool calls"):
        make_chat(published("smollm2"))
    changing = agents.TEMPLATE.replace("</tool_call>", "</tool_call>{{ messages | length }}")
    with pytest.raises(InputError, match="changes a turn of calls"):
        make_chat(changing)
    with pytest.raises(InputError, match="does not show a tool's result"):
        make_chat(agents.TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}"))


def test_an_unknown_format_needs_a_response_template(make_chat, agents):
    template = agents.TEMPLATE.replace("<tool_call>", "RUN ").replace("</tool_call>", ";")
    with pytest.raises(InputError, match="Give a `response_template`"):
        make_chat(template)
    with pytest.raises(InputError, match="response template cannot be used"):
        make_chat(template, response_template={"fields": 3})
    calls = {"open": "RUN ", "close": ";", "content": "json", "repeats": True}
    fields = {"content": {"close": "<|im_end|>"}, "tool_calls": calls}
    tokenizer, prompt, chat = make_chat(
        template, response_template={"start_anchor": "<|im_start|>a\n", "fields": fields}
    )
    turn = tokenizer.encode('RUN {"name": "find", "arguments": {"days": 2}};<|im_end|>')
    assert chat.parse(turn, prompt, []) == calling(days=2)
