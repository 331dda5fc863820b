"""What the agent says around its tools: the model's words before a call, and fillers."""

from duplex.agent.history import History

KEPT_TURNS = 8  # as many as `played` can trim

Said = list[tuple[str, str | None]]  # each text, and the tool call that it led up to


class Asides:
    """They are part of the agent's turn, and the history holds them with their tool calls, or not at all."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._unspoken: Said = []  # of a reply whose turn has not begun
        self._by_turn: dict[int, Said] = {}
        self.turn_id: int | None = None  # the agent's, while it lasts

    def add(self, text: str, call_id: str | None = None) -> None:
        (self._unspoken if self.turn_id is None else self._by_turn[self.turn_id]).append((text, call_id))

    def turn_began(self, turn_id: int) -> None:
        self._by_turn = dict([*self._by_turn.items(), (turn_id, self._unspoken)][-KEPT_TURNS:])
        self.turn_id, self._unspoken = turn_id, []

    def reply_cancelled(self) -> None:
        self._keep_only_heard(self._unspoken, "")
        self._unspoken = []

    def rest_of(self, turn_id: int, heard: str) -> str:
        """A turn's transcript without them. A model would copy the fillers, and its calls hold the other words."""
        if turn_id == self.turn_id:
            self.turn_id = None
        return self._keep_only_heard(self._by_turn.get(turn_id, []), heard)

    def _keep_only_heard(self, said: Said, heard: str) -> str:
        for text, call_id in said:
            kept = _heard_part(text, heard)
            if call_id:
                self._history.edit_preamble(call_id, kept)
            before, found, after = heard.partition(kept) if kept == text else heard.rpartition(kept or "\0")
            heard = before + after if found else heard
        return heard.strip()


def _heard_part(text: str, heard: str) -> str:
    """All of it, or the words that the turn was cut off in. Spacing and marks may differ, since a voice drops some."""
    letters, words = _letters(heard), text.split()
    if _letters(text) in letters:
        return text
    beginnings = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    return next((each for each in beginnings if letters.endswith(_letters(each))), "")


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))
