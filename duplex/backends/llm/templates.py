"""A request, rearranged so that strict chat templates accept it.

Gemma's and Mistral's templates want the user first and the roles to alternate. Mistral's also counts a tool call, its
results and the words after them as one turn. Qwen's and Mistral's allow a system message only at the start.
"""

from collections.abc import Iterator
from typing import Any

from duplex.backends.llm.base import ChatRequest, Message
from duplex.errors import DuplexError
from duplex.tools import parse_arguments

SYSTEM_ROLES = ("system", "developer")
REFERENCE = "reference"  # the role of passages. They go with the user's words, but nobody said them
OPENING = "Hello."  # the user's words before a greeting
CONTINUING = "Go on."  # and when the agent is asked to speak twice running
AFTER_TOOLS = "One moment."  # the agent's, when the user spoke before it had given a tool's result
NO_RESULT = "There is no result yet."


def for_template(history: list[Message], supports_tools: bool) -> list[Message]:
    """Adding to the history changes only the end of the result, so prefix caches still hit."""
    messages: list[Message] = []
    for message in _with_results_after_calls(history) if supports_tools else map(_without_tools, history):
        role, text, calls = message["role"], message.get("content") or "", message.get("tool_calls")
        last = messages[-1]["role"] if messages else "system"
        if role == "tool":
            messages.append(message)
            continue
        if not text and not calls:
            continue
        role = "user" if role == REFERENCE else role
        if role in SYSTEM_ROLES:
            role, text = ("system", text) if last == "system" else ("user", _note(text))
        if (last, role) == ("system", "assistant"):
            messages.append({"role": "user", "content": OPENING})
        elif (last, role) == ("tool", "user"):
            messages.append({"role": "assistant", "content": AFTER_TOOLS})
        elif messages and last == role:
            text = f"{messages.pop()['content']}\n{text}".strip()
        messages.append({"role": role, "content": text} | ({"tool_calls": calls} if calls else {}))
    last = messages[-1]["role"] if messages else "system"
    if last in ("system", "assistant"):
        messages.append({"role": "user", "content": OPENING if last == "system" else CONTINUING})
    return messages


def offered_tools(request: ChatRequest, supports_tools: bool) -> list[dict[str, Any]]:
    """Those that `tool_choice` allows. Not every server obeys "none" or a name, so the others are not shown."""
    choice = request.tool_choice
    if choice == "none":
        return []
    tools = [tool for tool in request.tools if isinstance(choice, str) or tool["name"] == choice["name"]]
    if tools and not supports_tools:
        raise DuplexError("answer_failed", "This chat model cannot use tools.")
    if not tools and choice != "auto":
        raise DuplexError("answer_failed", "tool_choice asks for a tool that the call does not have.")
    return [{"type": "function", "function": dict(tool)} for tool in tools]


def arguments_of(text: str) -> dict[str, Any]:
    """Servers parse the arguments of earlier calls, and refuse the whole request if one is not a JSON object."""
    return parse_arguments(text) or {}


def _with_results_after_calls(history: list[Message]) -> Iterator[Message]:
    """People go on talking while a tool runs, but a template wants each result straight after its call."""
    results = {at: message for at, message in enumerate(history) if message["role"] == "tool"}
    for at, message in enumerate(history):
        if at in results:  # its call is no longer in the history
            yield _without_tools(message)
        elif calls := message.get("tool_calls"):
            yield message | {"tool_calls": [_well_formed(call) for call in calls]}
            for call in calls:
                found = next((i for i in results if i > at and results[i].get("tool_call_id") == call["id"]), None)
                content = NO_RESULT if found is None else results.pop(found).get("content") or ""
                yield {"role": "tool", "tool_call_id": call["id"], "content": content}
        elif message["role"] != "tool":
            yield message


def _well_formed(call: dict[str, Any]) -> dict[str, Any]:
    name, text = call["function"]["name"], call["function"]["arguments"]
    function = {"name": name, "arguments": text if arguments_of(text) else "{}"}
    return {"id": call["id"], "type": "function", "function": function}


def _without_tools(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": _note(f"A tool returned: {message.get('content') or ''}")}
    return {"role": message["role"], "content": message.get("content")}


def _note(text: str) -> str:
    return f"[Note from the system: {text}]"
