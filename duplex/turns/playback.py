"""The agent's side as the listener gets it: audio and text events, and the record of how much was heard."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from duplex.events import AudioEvent, Codes, ErrorEvent, Event, FrameTrace, TextEvent, TranscriptEvent, TurnEvent
from duplex.frames import FRAME_MS, SILENT_FRAME, Pcm, level
from duplex.models.base import Output
from duplex.streaming.pcm import faded, fading_tail
from duplex.turns.echo import EchoGate

KEPT_TURNS = 8
KEPT_PIECES = 4096  # a turn in `duplex` mode has no limit of its own


@dataclass
class AgentTurn:
    id: int
    pieces: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=KEPT_PIECES))  # (ms into it, text)
    length_ms: int = 0  # of the audio that reached the client, or still can
    played_ms: int | None = None  # None: all of it, for all we know
    interrupted: bool = False

    def heard(self) -> str:
        """The words that were played, without one that was cut in half."""
        limit = self.length_ms if self.played_ms is None else min(self.played_ms, self.length_ms)
        heard = "".join(text for start, text in self.pieces if start < limit)
        rest = "".join(text for start, text in self.pieces if start >= limit)
        if rest[:1].isalnum() and rest[0].isascii():  # scripts without spaces can be cut anywhere
            heard = heard.rpartition(" ")[0]
        return heard.strip()


class Playback:
    def __init__(
        self, takes_turns: bool, paced: bool, emit: Callable[[Event], None], is_private: Callable[[int], bool]
    ) -> None:
        self._is_private = is_private
        self.echo = EchoGate()
        self._takes_turns, self._paced, self._emit = takes_turns, paced, emit
        self._turns: deque[AgentTurn] = deque(maxlen=KEPT_TURNS)
        self._turn: AgentTurn | None = None  # the latest, while it lasts
        self._index = 0
        self._gain = 1.0
        self._last: AudioEvent | None = None

    @property
    def unheard_ms(self) -> int:
        """Of the agent's turn so far. Where the client plays the audio, it counts as heard once it has been sent."""
        turn = self._turn
        return max(0, turn.length_ms - (turn.played_ms or 0)) if turn and self._paced else 0

    def playing(self, turn_id: int, ms: int) -> None:
        if self._turn and self._turn.id == turn_id:
            self._turn.played_ms = ms
        elif self._turns and self._turns[-1].id == turn_id and self._turns[-1].interrupted:
            self.played(turn_id, max(ms, self._turns[-1].played_ms or 0))

    def boundary(self, event: TurnEvent, undelivered_frames: int) -> None:
        """An interruption throws away the turn's `undelivered_frames`, so nobody hears those."""
        if event.kind == "agent_started":
            self._turn = AgentTurn(event.turn_id, played_ms=0 if self._paced else None)
            self._turns.append(self._turn)
        elif self._turn and event.kind == "interrupted":
            self._turn.interrupted = True
            self._turn.length_ms -= undelivered_frames * FRAME_MS
        elif self._turn and event.kind == "agent_ended":
            turn, self._turn = self._turn, None
            if not turn.interrupted:
                turn.played_ms = None  # a report from the middle of the turn was only progress
            self._transcribe(turn)

    def fade_out(self) -> None:
        """The agent's turn is ending. If no more frames follow, and stopping here would click, add one that fades."""
        last, self._last = self._last, None
        if last and self._takes_turns and (tail := fading_tail(last.pcm)) is not None:
            self._send(tail, last.input_index, last.at_ms + FRAME_MS, FrameTrace(), None)

    def played(self, turn_id: int, ms: int) -> None:
        turn = next((turn for turn in self._turns if turn.id == turn_id), None)
        if turn is None:
            message = f"Turn {turn_id} is not one of the agent's recent turns."
            return self._emit(ErrorEvent(code="unknown_turn", message=message))
        before, turn.played_ms = turn.heard(), ms
        if turn is not self._turn and turn.heard() != before:
            self._transcribe(turn)

    def _transcribe(self, turn: AgentTurn) -> None:
        private = self._is_private(turn.id)
        self._emit(TranscriptEvent(text=turn.heard(), role="agent", turn_id=turn.id, final=True, private=private))

    def latest_words(self) -> str:
        return self._turns[-1].heard()

    def silence(self) -> None:
        """A frame went by with no output."""
        self.echo.played(SILENT_FRAME, 0)

    def frame(self, output: Output, gain: float, input_index: int, at_ms: int, trace: FrameTrace) -> None:
        turn, turn_id = self._turn, self._turn.id if self._turn else None
        if turn is None and self._takes_turns:
            return self.silence()
        pcm, self._gain = faded(output.pcm, self._gain, gain), gain
        self.echo.played(pcm, output.level if pcm is output.pcm else level(pcm))
        if turn:
            if output.text:
                turn.pieces.append((turn.length_ms, output.text))
            for _ in range(min(output.withdrawn, len(turn.pieces))):
                turn.pieces.pop()
            turn.length_ms += FRAME_MS
        if output.text:
            self._emit(TextEvent(text=output.text, turn_id=turn_id, at_ms=at_ms))
        self._last = self._send(pcm, input_index, at_ms, trace, output.codes)

    def _send(self, pcm: Pcm, input_index: int, at_ms: int, trace: FrameTrace, codes: Codes | None) -> AudioEvent:
        turn_id, self._index = self._turn.id if self._turn else None, self._index + 1
        event = AudioEvent(
            pcm=pcm,
            index=self._index - 1,
            input_index=input_index,
            turn_id=turn_id,
            at_ms=at_ms,
            _trace=trace,
            codes=codes,
        )
        self._emit(event)
        return event
