"""The option `history`: chat messages, in the form that `session.history` gives and chat servers take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from duplex.errors import DuplexError
from duplex.options.rules import Rule, is_text

MAX_MESSAGES, MAX_CHARS = 1000, 500_000


def _invalid(problem: str) -> DuplexError:
    return DuplexError("invalid_option", f"In history, {problem}.")


def _text(value: Any, what: str) -> str:
    if not is_text(value, MAX_CHARS):
        raise _invalid(f"{what} must be text")
    return str(value)


def _call(call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _invalid('a tool call is {"id": ..., "function": {"name": ..., "arguments": ...}}')
    function = {name: _text(function.get(name), f"a tool call's {name}") for name in ("name", "arguments")}
    return {"id": _text(call.get("id"), "a tool call's id"), "type": "function", "function": function}


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or (role := given.get("role")) not in ("user", "assistant", "tool"):
        raise _invalid('each message has the role "user", "assistant" or "tool". Instructions go in prompt')
    message: dict[str, Any] = {"role": role, "content": _text(given.get("content") or "", "content")}
    if role == "tool":
        message["tool_call_id"] = _text(given.get("tool_call_id"), "a result's tool_call_id")
    elif calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(each) for each in (calls if isinstance(calls, list | tuple) else [None])]
    return message


def _messages(given: Sequence[Any]) -> tuple[dict[str, Any], ...]:
    messages = tuple(map(_message, given))
    if len(json.dumps(messages, ensure_ascii=False)) > MAX_CHARS:
        raise _invalid(f"the messages may have {MAX_CHARS} characters in all")
    called = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    if len(called) > MAX_MESSAGES or sorted(called) != sorted(
        m["tool_call_id"] for m in messages if m["role"] == "tool"
    ):
        raise _invalid("each tool call needs one result, and each result its call")
    return messages


MESSAGES = Rule(
    f"a list of at most {MAX_MESSAGES} messages",
    lambda value: isinstance(value, list | tuple) and len(value) <= MAX_MESSAGES,
    _messages,
)
