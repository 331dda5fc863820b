"""What a chat model is told of the conversation."""

from dataclasses import dataclass

Message = dict[str, str]  # "role" and "content", as in OpenAI's chat API

DEFAULT_PROMPT = "You are a friendly voice assistant. Answer in one or two short sentences."
MOST_CHARACTERS = 6000


@dataclass
class Entry:
    key: object  # a turn's id, or whatever an adapter calls a typed message
    role: str
    text: str


class History:
    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def set(self, key: object, role: str, text: str) -> None:
        """Add an entry, or change the one that has this key. With no text, it only holds a place."""
        entry = next((entry for entry in self._entries if entry.key == key), None)
        if entry:
            entry.text = text[-MOST_CHARACTERS:]
        else:
            self._entries = [each for each in self._entries if each.text or each.role != role]
            self._entries.append(Entry(key, role, text[-MOST_CHARACTERS:]))
        if not text and role != "assistant":
            self._entries = [each for each in self._entries if each.key != key]
        # Forgetting half at once keeps the start of the request the same for many turns, so prefix caches hit.
        if self._size > MOST_CHARACTERS:
            while len(self._entries) > 1 and (self._size > MOST_CHARACTERS // 2 or self._entries[0].role != "user"):
                del self._entries[0]

    @property
    def _size(self) -> int:
        return sum(len(entry.text) for entry in self._entries)

    def messages(self, prompt: str | None, unfinished_turn: str = "") -> list[Message]:
        """Neighbours of one role are joined, since many chat templates insist that roles alternate."""
        prompt = DEFAULT_PROMPT if prompt is None else prompt
        messages: list[Message] = []
        for entry in [Entry(None, "system", prompt), *self._entries, Entry(None, "user", unfinished_turn)]:
            if entry.text and messages and messages[-1]["role"] == entry.role:
                messages[-1]["content"] += f" {entry.text}"
            elif entry.text:
                messages.append({"role": entry.role, "content": entry.text})
        return messages


def ending_with_user(messages: list[Message]) -> list[Message]:
    """A chat model expects to be spoken to, also for a greeting or a second `respond`."""
    last = messages[-1]["role"] if messages else "system"
    return (
        messages
        if last == "user"
        else [*messages, {"role": "user", "content": "Go on." if last == "assistant" else "Hello."}]
    )
