"""What a chat model is told of the conversation."""

from dataclasses import dataclass

from duplex.backends.llm.base import DEFAULT_PROMPT, Message
from duplex.commands import AddMessage, AddToolCall, HistoryEdit, ToolResult
from duplex.events import ToolCall

STILL_RUNNING = "It is still running. Do not call it again."
MAX_CHARACTERS = 6000
MAX_EXCHANGE_CHARACTERS = 10 * MAX_CHARACTERS  # keeps the latest user message when tool results overflow the budget


@dataclass
class Entry:
    role: str
    text: str = ""  # for a tool call, its result
    call: ToolCall | None = None
    preamble: str = ""  # what the model wrote before the call
    is_clients: bool = False


class History:
    """Keys are turn ids, tool calls' ids, or a protocol's names for typed messages.

    An entry with no text only holds a place, so that words stay in order however long they take to transcribe.
    """

    def __init__(self) -> None:
        self._entries: dict[object, Entry] = {}

    def add(self, key: object, role: str, text: str = "") -> None:
        self._entries.pop(key, None)
        self._entries[key] = Entry(role)
        self.edit(key, text)

    def add_call(self, call: ToolCall, preamble: str = "", is_clients: bool = False) -> None:
        self._entries[call.id] = Entry("tool", call=call, preamble=preamble, is_clients=is_clients)
        self.edit(call.id, STILL_RUNNING)

    def take(self, edit: HistoryEdit) -> None:
        """A client's. It can give the results of its own calls only."""
        match edit:
            case AddToolCall():
                self.add_call(ToolCall(edit.id, edit.name, edit.arguments), is_clients=True)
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
        for later in keys[running:]:
            self._entries[later] = self._entries.pop(later)
        self.edit(key, text)

    def edit(self, key: object, text: str) -> None:
        if key in self._entries:
            self._entries[key].text = text[-MAX_CHARACTERS:]
        if self._size > MAX_CHARACTERS:
            self._forget_older_half()

    def _forget_older_half(self) -> None:
        """Forgetting much at once keeps the start of the request the same for many turns, so prefix caches hit."""
        question = next((entry for entry in reversed(self._entries.values()) if entry.role == "user"), None)
        for key, entry in list(self._entries.items())[:-1]:
            room = MAX_EXCHANGE_CHARACTERS if entry is question else MAX_CHARACTERS // 2
            if entry.role == "user" and self._size <= room:
                break
            del self._entries[key]

    @property
    def _size(self) -> int:
        return sum(
            1 + len(each.text) + len(each.call.arguments if each.call else "") for each in self._entries.values()
        )

    @property
    def awaits_answer(self) -> bool:
        spoken = [entry.role for entry in self._entries.values() if entry.text and entry.role != "system"]
        return spoken[-1:] in (["user"], ["tool"])

    def messages(self, prompt: str | None, unfinished_turn: str = "") -> list[Message]:
        """Neighbours of one role are joined, since many chat templates insist that roles alternate."""
        prompt = DEFAULT_PROMPT if prompt is None else prompt
        messages: list[Message] = []
        for entry in (Entry("system", prompt), *self._entries.values(), Entry("user", unfinished_turn)):
            if not entry.text:
                continue
            if call := entry.call:
                made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                messages.append({"role": "assistant", "content": entry.preamble, "tool_calls": [made]})
                messages.append({"role": "tool", "tool_call_id": call.id, "content": entry.text})
            elif messages and messages[-1]["role"] == entry.role:
                messages[-1]["content"] += f" {entry.text}"
            else:
                messages.append({"role": entry.role, "content": entry.text})
        return messages
