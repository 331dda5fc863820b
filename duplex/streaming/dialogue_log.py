"""`session.history`: a call's conversation as chat messages, put together from its events."""

import copy
import json
from collections.abc import Iterable
from typing import Any

from duplex.events import ClientEvent, ToolEvent, TranscriptEvent, TurnEvent

MAX_ENTRIES = 10_000  # turns and tool calls: about a day of talk

Message = dict[str, Any]


class DialogueLog:
    """Any thread may give it events. Unlike a chat model's history, it is not shortened to fit a context."""

    def __init__(self, earlier: Iterable[Message]) -> None:
        self._entries: dict[object, list[Message]] = {"earlier": list(earlier)}

    @property
    def messages(self) -> list[Message]:
        return copy.deepcopy([message for entry in list(self._entries.values()) for message in entry])

    def take(self, event: ClientEvent) -> None:
        match event:
            case TurnEvent(kind="user_ended"):
                self._entries[event.turn_id] = []  # it keeps its place while it is transcribed
            case TranscriptEvent(final=True):
                said = {"role": "user" if event.role == "user" else "assistant", "content": event.text}
                self._entries[event.turn_id or object()] = [said] if event.text and not event.private else []
            case ToolEvent():
                function = {"name": event.name, "arguments": json.dumps(event.arguments, ensure_ascii=False)}
                call = {"id": event.id, "type": "function", "function": function}
                result = event.result or "Done." if event.error is None else f"Error: {event.error}"
                self._entries[event.id] = [
                    {"role": "assistant", "content": "", "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": event.id, "content": result},
                ]
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
