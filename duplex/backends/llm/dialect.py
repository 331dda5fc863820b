"""Where one chat server departs from the API that they all speak. No I/O."""

import re
import zlib
from typing import Any

from duplex.backends.llm.base import ChatRequest, Message
from duplex.backends.llm.templates import for_template
from duplex.errors import ServerFailure
from duplex.tools import map_schema

Body = dict[str, Any]

LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
NEEDED_FIELDS = ("model", "messages", "stream", "tools")
MAX_NAME_CHARS = 64
OLLAMA_TEMPERATURE = 0.8  # its usual one. Its OpenAI route takes 1.0 if none is sent
OLLAMA_DROPS = ("format", "const", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "pattern")
# What Gemini takes for a call that it did not make. It answers worse for it, so it is sent only once it is asked for.
UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}

REFUSES_FIELD = re.compile(
    r"unsupported|(not|n't) support|unknown (name|param|field)|unrecognized|not permitted|extra_forbidden|deprecated",
    re.IGNORECASE,
)
REFUSES_TOOLS = re.compile(
    r"(not|n't|no endpoints found that) support (tools|tool use|(tool|function) call)"  # Ollama, OpenRouter
    r"|--enable-auto-tool-choice|--jinja"  # vLLM, llama.cpp
    r"|(tools|tool use|(tool|function) calling)\W+(is|are) (not supported|not enabled|unsupported)"
    r"|(unsupported|unknown|unrecognized)[\w ]*\W+tools\b(?![\[.])",
    re.IGNORECASE,
)


class Amendments:
    """The changes that a server has asked for in its refusals. None for a field leaves it out."""

    def __init__(self) -> None:
        self._always: Body = {}
        self._with_tools: Body = {}
        self._renamed: dict[str, str] = {}
        self._signs = False

    def applied_to(self, body: Body) -> Body:
        body = {self._renamed.get(name, name): value for name, value in body.items()}
        changes = self._always | (self._with_tools if "tools" in body else {})
        if self._signs:
            body["messages"] = [_signed(message) for message in body["messages"]]
        return {name: value for name, value in (body | changes).items() if value is not None}

    def after(self, refusal: ServerFailure, sent: Body) -> "Amendments | None":
        """A copy that may get past the refusal, if that says how. Each field is changed at most twice."""
        if refusal.status not in (400, 422):
            return None
        said, new = refusal.detail, Amendments()
        new.adopt(self)
        new._signs |= "thought_signature" in said
        changes = new._with_tools if re.search(r"\btools\b", said) and "tools" in sent else new._always
        for name in sent if REFUSES_FIELD.search(said) else ():
            if name in NEEDED_FIELDS or not re.search(rf"\b{re.escape(name)}\b", said):
                continue
            if name in LIMIT_FIELDS and not self._renamed:
                new._renamed[name] = LIMIT_FIELDS[name == LIMIT_FIELDS[0]]
            else:
                changes[name] = None
        if (
            "reasoning_effort" in said
            and "'none'" in said
            and "reasoning_effort" not in self._always | self._with_tools
        ):
            changes["reasoning_effort"] = "none"
        return new if vars(new) != vars(self) else None

    def adopt(self, other: "Amendments") -> None:
        self._always |= other._always
        self._with_tools |= other._with_tools
        self._renamed |= other._renamed
        self._signs |= other._signs

    def described(self) -> set[str]:
        told = {f"{old} is sent as {new}" for old, new in self._renamed.items()}
        for changes, when in ((self._always, ""), (self._with_tools, " when there are tools")):
            told |= {f"{name} is {repr(value) if value else 'left out'}{when}" for name, value in changes.items()}
        return told | ({"tool calls that it did not sign are marked as such"} if self._signs else set())


def _signed(message: Message) -> Message:
    """Of calls that were made together, only the first has a signature."""
    if not message.get("tool_calls"):
        return message
    first, *others = message["tool_calls"]
    return message | {"tool_calls": [UNSIGNED | first, *others]}


def sendable_names(request: ChatRequest) -> dict[str, str]:
    """For each tool's name, one that OpenAI takes. MCP's may have dots, and be twice as long."""
    called = [call["function"]["name"] for each in request.messages for call in each.get("tool_calls") or ()]
    names = [*(tool["name"] for tool in request.tools), *called]
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    sent = {name: name for name in plain if plain[name] == name and len(name) <= MAX_NAME_CHARS}
    for name, simple in plain.items():
        if len(simple) > MAX_NAME_CHARS or simple in sent.values():
            simple = f"{simple[: MAX_NAME_CHARS - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"
        sent.setdefault(name, simple)
    return sent


def messages_for(url: str, history: list[Message], names: dict[str, str], supports_tools: bool) -> list[Message]:
    """Each call has the name that the server knows, and the fields that this server attached to it."""
    attached = {call["id"]: call.get("attached", {}) for each in history for call in each.get("tool_calls") or ()}

    def as_made(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] | {"name": names[call["function"]["name"]]}
        return {**attached[call["id"]].get(url, {}), **call, "function": function}

    return [
        each | {"tool_calls": list(map(as_made, each["tool_calls"]))} if "tool_calls" in each else each
        for each in for_template(history, supports_tools)
    ]


def for_ollama(parameters: dict[str, Any]) -> dict[str, Any]:
    """It shows the model only types, enums and descriptions, so the description says the rest."""

    def describe(schema: dict[str, Any]) -> dict[str, Any]:
        lost = ", ".join(f"{key}: {schema[key]}" for key in OLLAMA_DROPS if schema.get(key) is not None)
        return schema | {"description": f"{schema.get('description', '')} ({lost})".strip()} if lost else schema

    return dict(map_schema(parameters, describe))
