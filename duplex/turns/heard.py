"""What the agent said in its recent turns, and how much of it the listener heard."""

from collections import deque
from dataclasses import dataclass, field

from duplex.frames import FRAME_MS

KEPT_TURNS = 8
KEPT_PIECES = 4096  # a turn in `duplex` mode has no limit of its own


@dataclass
class SpokenTurn:
    pieces: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=KEPT_PIECES))  # (ms into it, text)
    length_ms: int = 0
    played_ms: int | None = None  # None: all of it, for all we know
    ended: bool = False

    def add_frame(self, text: str) -> None:
        if text:
            self.pieces.append((self.length_ms, text))
        self.length_ms += FRAME_MS

    def heard(self) -> str:
        """The words that were played, without one that was cut in half."""
        limit = self.length_ms if self.played_ms is None else self.played_ms
        heard = "".join(text for start, text in self.pieces if start < limit)
        unheard = "".join(text for start, text in self.pieces if start >= limit)
        if unheard[:1].isalnum() and unheard[0].isascii():  # scripts without spaces can be cut anywhere
            heard = heard.rpartition(" ")[0]
        return heard.strip()


class Heard:
    def __init__(self) -> None:
        self.turns: dict[int, SpokenTurn] = {}

    def begin(self, turn_id: int) -> None:
        self.turns[turn_id] = SpokenTurn()
        if len(self.turns) > KEPT_TURNS:
            del self.turns[min(self.turns)]

    def end(self, turn_id: int, interrupted: bool) -> str:
        turn = self.turns[turn_id]
        turn.ended = True
        if not interrupted:
            turn.played_ms = None  # a report from the middle of the turn was only progress
        return turn.heard()

    def played(self, turn_id: int, ms: int) -> str | None:
        """The new transcript, if this report changes one that has been sent."""
        turn = self.turns[turn_id]
        before, turn.played_ms = turn.heard(), ms
        return turn.heard() if turn.ended and turn.heard() != before else None
