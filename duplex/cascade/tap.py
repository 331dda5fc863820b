"""The worker's side of the cascade: it notes what happens in a call, and never waits for the other side."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np

from duplex.frames import Pcm, level
from duplex.streaming.buffers import Signal

PREROLL_FRAMES = 4
RECENT_FRAMES = 750  # a turn is declared late if it began over the agent's
SEGMENT_FRAMES = 350  # 28 s, since Whisper takes 30
CUT_WITHIN_FRAMES = 100
MOST_NOTES = 32


@dataclass(frozen=True)
class Spoken:
    """The user's audio since the turn began, or since its last `segment`."""

    kind: Literal["pause", "segment", "end"]
    turn_id: int
    pcm: Pcm
    speech_ms: int  # by the detector. If this is the same at the end as at a pause, nothing was said between.
    gets_reply: bool = False  # without the app's asking


@dataclass(frozen=True)
class Said:
    """What the user heard of an agent's turn."""

    turn_id: int
    text: str


@dataclass(frozen=True)
class Wanted:
    reply: int
    prompt: str | None


@dataclass(frozen=True)
class Unwanted:
    """Drop any answer in progress. With `cleared`, also the open turn's words."""

    cleared: bool = False


@dataclass(frozen=True)
class Answer:
    """Back to the worker. Text for any reply but the latest is thrown away."""

    reply: int
    text: str
    final: bool = False


Note = Spoken | Said | Wanted | Unwanted


class Tap:
    def __init__(self, answers: bool) -> None:
        self.answers = answers
        self.notes: deque[Note] = deque()  # the other side removes each once it has dealt with it
        self.changed = Signal()
        self._recent: deque[tuple[Pcm, int]] = deque(maxlen=RECENT_FRAMES)
        self._turn: list[tuple[Pcm, int]] = []
        self._turn_id: int | None = None

    @property
    def full(self) -> bool:
        """The call takes no more input until there is room."""
        return len(self.notes) >= MOST_NOTES

    def put(self, note: Note) -> None:
        self.notes.append(note)
        self.changed.notify()

    def hear(self, pcm: Pcm, speech_ms: int) -> None:
        (self._recent if self._turn_id is None else self._turn).append((pcm, speech_ms))
        self._cut_segments()

    def _cut_segments(self) -> None:
        while len(self._turn) >= SEGMENT_FRAMES:
            ends = range(SEGMENT_FRAMES - CUT_WITHIN_FRAMES, SEGMENT_FRAMES)
            quietest = min(ends, key=lambda end: sum(level(pcm) for pcm, _ in self._turn[end - 1 : end + 1]))
            self._send("segment", self._turn[:quietest])
            del self._turn[:quietest]

    def begin_turn(self, turn_id: int, frames_since_onset: int) -> None:
        self._turn_id, self._turn = turn_id, list(self._recent)[-(frames_since_onset + PREROLL_FRAMES) :]
        self._recent.clear()
        self._cut_segments()

    def forget_recent(self) -> None:
        self._recent.clear()

    def pause(self) -> None:
        if self.answers:
            self._send("pause", self._turn)

    def end_turn(self, cleared: bool, gets_reply: bool) -> None:
        self.put(Unwanted(cleared=True)) if cleared else self._send("end", self._turn, gets_reply)
        self._turn_id, self._turn = None, []

    def _send(
        self, kind: Literal["pause", "segment", "end"], frames: list[tuple[Pcm, int]], gets_reply: bool = False
    ) -> None:
        if self._turn_id is not None:
            pcm = np.concatenate([np.zeros(0, np.float32), *(pcm for pcm, _ in frames)])
            self.put(Spoken(kind, self._turn_id, pcm, sum(speech_ms for _, speech_ms in frames), gets_reply))
