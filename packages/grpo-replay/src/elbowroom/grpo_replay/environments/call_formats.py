"""Response templates for the common formats of tool calls, in the form that transformers' `parse_response` takes.

Each reads a turn without its stop token, after only the part of the answer that the prompt began. So none depends on
how a chat marks its turns.
"""

from typing import Any, NamedTuple


class CallFormat(NamedTuple):
    """A response template. `stop` is the token that ends a turn of calls, where the usual end of a turn does not."""

    template: dict[str, Any]
    stop: str | None = None


def _template(calls: dict[str, Any], function: Any, **fields: Any) -> dict[str, Any]:
    """Complete a template from the field that finds a call, and the shape that turns it into a function's call."""
    calls = {"repeats": True, "content": "json", "transform": {"type": "function", "function": function}} | calls
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": r"\A",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "content": {"repeats": True, "join": ""},
            "tool_calls": calls,
        }
        | fields,
    }


def _tags(pattern: str) -> dict[str, Any]:
    """Read arguments from tags. Each is text until the tool's schema gives its type."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


def _deepseek(name: str) -> str:
    """Spell one of DeepSeek's tokens for tools. They have full-width bars, and SentencePiece's mark for a space."""
    return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")


_DEEPSEEK_OPENING = f"(?:{_deepseek('calls begin')})?{_deepseek('call begin')}function{_deepseek('sep')}"
_NAMED = {"name": "{name}", "arguments": "{content}"}
_HARMONY_END = r"<\|end\|>(?:<\|start\|>assistant)?"

CALL_FORMATS = {
    "Hermes and Qwen": CallFormat(_template({"open": "<tool_call>", "close": "</tool_call>"}, "{content}")),
    "Qwen3.5 and Qwen3-Coder": CallFormat(
        _template(
            {"open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>", "close": "</tool_call>"}
            | _tags(r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>"),
            _NAMED,
        )
    ),
    "GLM": CallFormat(
        _template(
            {"open_pattern": r"<tool_call>\s*(?P<name>[^<>{\s]+)", "close": "</tool_call>"}
            | _tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
            _NAMED,
        )
    ),
    "Llama 3": CallFormat(
        _template(
            {"open_pattern": r"\A\s*(?:<\|python_tag\|>)?(?=\{\s*\"(?:name|type)\")"},
            {"name": "{content.name}", "arguments": "{content.parameters}"},
        )
    ),
    "gpt-oss": CallFormat(
        _template(
            # The recipient may come before the channel or after it.
            {"open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>"},
            _NAMED,
            thinking={"open": "<|channel|>analysis<|message|>", "close_pattern": _HARMONY_END},
            content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close_pattern": _HARMONY_END},
        ),
        stop="<|call|>",
    ),
    "DeepSeek V3": CallFormat(
        _template(
            {
                "open_pattern": _DEEPSEEK_OPENING + r"(?P<name>[\w.-]+)\s*```json",
                "close_pattern": rf"```{_deepseek('call end')}(?:\s*{_deepseek('calls end')})?",
            },
            _NAMED,
        )
    ),
    "Gemma 4": CallFormat(
        _template(
            {
                "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
                "close": "<tool_call|>",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            },
            _NAMED,
            reasoning_content={"open": "<|channel>thought", "close": "<channel|>"},
        ),
        stop="<|tool_response>",
    ),
}
