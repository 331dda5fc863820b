"""What a chat model is told of the conversation."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from duplex.backends.llm.base import DEFAULT_PROMPT, LOCAL_HISTORY_TOKENS, Message, SignedCall
from duplex.commands import AddMessage, AddToolCall, HistoryEdit, ToolResult
from duplex.events import ToolCall

STILL_RUNNING = "It is still running. Do not call it again."
BYTES_PER_TOKEN = 4  # of UTF-8. It is near enough in any script, and needs no tokenizer
SHRUNK_CHARS, SHRUNK = 200, " [cut short]"
MAX_LENT = 64  # calls that a client has been given, and may hand back
MAX_FRESH = 10  # budgets, for the latest question's results once all but the last have shrunk


@dataclass
class Entry:
    role: str
    text: str = ""  # for a tool call, its result
    call: ToolCall | None = None
    preamble: str = ""  # what the model wrote before the call
    is_clients: bool = False


def new_call_id() -> str:
    return f"c{secrets.token_hex(4)}"


def _tokens(entries: Iterable[Entry]) -> int:
    texts = (each.text + each.preamble + (each.call.arguments if each.call else "") for each in entries)
    return sum(1 + len(text.encode(errors="replace")) // BYTES_PER_TOKEN for text in texts)


def _shrink(results: list[Entry], tokens: int) -> None:
    """Cut the oldest short, until that many tokens have been saved."""
    for entry in results:
        if tokens > 0 and len(entry.text) > SHRUNK_CHARS + len(SHRUNK):
            before, entry.text = _tokens([entry]), entry.text[:SHRUNK_CHARS] + SHRUNK
            tokens -= before - _tokens([entry])


class History:
    """Keys are turn ids, tool calls' ids, or a protocol's names for typed messages.

    An entry with no text only holds a place, so that words stay in order however long they take to transcribe.
    """

    def __init__(
        self, budget: Callable[[], int] = lambda: LOCAL_HISTORY_TOKENS, on_forgetting: Callable[[], None] = lambda: None
    ) -> None:
        """`budget` gives the tokens that it may take."""
        self._budget, self._on_forgetting = budget, on_forgetting
        self._entries: dict[object, Entry] = {}
        self._lent: deque[ToolCall] = deque(maxlen=MAX_LENT)

    def blank(self) -> "History":
        """For a reply whose client gives all of its history."""
        other = History(self._budget)
        other._lent = self._lent
        return other

    def start_from(self, messages: Sequence[Message]) -> None:
        """Earlier tool calls get new ids, since some servers take only ids of their own form."""
        results = {message.get("tool_call_id"): message["content"] for message in messages}
        for message in (each for each in messages if each["role"] != "tool"):
            self._entries[object()] = Entry(message["role"], message["content"][-self._budget() * BYTES_PER_TOKEN :])
            for made in message.get("tool_calls", ()):
                call = ToolCall(new_call_id(), **made["function"])
                self._entries[call.id] = Entry("tool", results[made["id"]] or "Done.", call)
        self._fit()

    def move_to_end(self, keys: Iterable[object]) -> None:
        for key in keys:
            if key in self._entries:
                self._entries[key] = self._entries.pop(key)

    def lend(self, call: ToolCall) -> None:
        """The client will add this call itself, but knows nothing of what the chat server attached to it."""
        self._lent.append(call)

    def add(self, key: object, role: str, text: str = "") -> None:
        self._entries.pop(key, None)
        self._entries[key] = Entry(role)
        self.edit(key, text)

    def add_call(self, call: ToolCall, preamble: str = "", is_clients: bool = False) -> None:
        self._entries[call.id] = Entry("tool", call=call, preamble=preamble, is_clients=is_clients)
        self.edit(call.id, STILL_RUNNING)

    def repeat_call(self, call: ToolCall, preamble: str, of: str) -> None:
        """It was not run again, and has the earlier call's result."""
        self.add_call(call, preamble)
        self.edit(call.id, self._entries[of].text if of in self._entries else "Done.")

    def take(self, edit: HistoryEdit) -> None:
        """A client's. It can give the results of its own calls only."""
        match edit:
            case AddToolCall():
                call = next((each for each in self._lent if each.id == edit.id), ToolCall(edit.id, "", ""))
                self.add_call(replace(call, name=edit.name, arguments=edit.arguments), is_clients=True)
            case ToolResult() if edit.id in self._entries and self._entries[edit.id].is_clients:
                self.edit(edit.id, edit.result or "")
            case AddMessage(key, "note", text):
                self._add_note(key, text)
            case AddMessage(key, role, text):
                self.add(key, role, text)

    def _add_note(self, key: object, text: str) -> None:
        """Ahead of any tool that is running. After its result, the model would answer the note and not give that."""
        keys = list(self._entries)
        running = next((at for at, each in enumerate(keys) if self._entries[each].text == STILL_RUNNING), len(keys))
        self._entries[key] = Entry("system")
        self.move_to_end(keys[running:])
        self.edit(key, text)

    def edit(self, key: object, text: str) -> None:
        if key in self._entries:
            self._entries[key].text = text[-self._budget() * BYTES_PER_TOKEN :]
        self._fit()

    def edit_preamble(self, call_id: str, text: str) -> None:
        if call_id in self._entries:
            self._entries[call_id].preamble = text

    def _fit(self) -> None:
        """Results for the latest question have a budget of their own, so they never push out what was said."""
        entries, budget = list(self._entries.items()), self._budget()
        asked_at = max((at for at, (_, entry) in enumerate(entries) if entry.role == "user"), default=0)
        fresh = [entry for _, entry in entries[asked_at:] if entry.call]
        _shrink(fresh[:-1], _tokens(fresh) - budget)

        def excess(room: int) -> int:
            return _tokens(self._entries.values()) - min(_tokens(fresh), MAX_FRESH * budget) - room

        if excess(budget) <= 0:
            return
        # Forgetting much at once keeps the start of the request the same for many turns, so prefix caches hit.
        _shrink([entry for _, entry in entries[:asked_at] if entry.call], excess(budget // 2))
        if (over := excess(budget)) <= 0:
            return
        for at, (key, entry) in enumerate(entries[:-1]):
            if entry.role == "user" and over + (0 if at == asked_at else budget - budget // 2) <= 0:
                break
            over -= _tokens([self._entries.pop(key)])
        if len(self._entries) < len(entries):
            self._on_forgetting()

    @property
    def awaits_answer(self) -> bool:
        spoken = [entry.role for entry in self._entries.values() if entry.text and entry.role != "system"]
        return spoken[-1:] in (["user"], ["tool"])

    def messages(self, prompt: str | None, unfinished_turn: str = "") -> list[Message]:
        """Neighbours of one role are joined, since many chat templates insist that roles alternate."""
        prompt = DEFAULT_PROMPT if prompt is None else prompt
        messages: list[Message] = []
        together: dict[str, list[dict[str, Any]]] = {}
        for entry in (Entry("system", prompt), *self._entries.values(), Entry("user", unfinished_turn)):
            if not entry.text:
                continue
            if call := entry.call:
                function = {"name": call.name, "arguments": call.arguments}
                made: dict[str, Any] = {"id": call.id, "type": "function", "function": function}
                # Some templates take one call in a message, so calls share one only where their server insists.
                calls = []
                if isinstance(call, SignedCall):
                    made["attached"], calls = call.attached, together.setdefault(call.answer_id, [])
                if not calls:
                    messages.append({"role": "assistant", "content": entry.preamble, "tool_calls": calls})
                calls.append(made)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": entry.text})
            elif messages and messages[-1]["role"] == entry.role:
                messages[-1]["content"] += f" {entry.text}"
            else:
                messages.append({"role": entry.role, "content": entry.text})
        return messages
