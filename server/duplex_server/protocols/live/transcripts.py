"""Both speakers' words, as fragments on the session's timeline. A fragment cannot be taken back."""

import time
from collections import deque

from duplex.events import ClientEvent, TextEvent, TranscriptEvent, TurnEvent
from duplex.frames import FRAME_MS
from duplex.streaming.playout import PlayoutQueue
from duplex_server.protocols.live.outgoing import Outgoing

KEPT_TURNS = 64  # of the user's, that await their words


class Timeline:
    """Time since the session started. The engine's own stands still between turns if no audio comes.

    LiveKit sets the fragments against the output, which never stops, so this follows the clock. It only skips ahead
    for input that was sent ahead of time.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._started, self._input_ms, self._ahead_ms, self._input_origin_ms = time.monotonic(), 0.0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def now_ms(self) -> int:
        return round(self.seconds * 1000 + self._ahead_ms)

    def heard(self, ms: float) -> None:
        self._input_ms += ms
        self._ahead_ms = max(self._ahead_ms, self._input_ms - self.seconds * 1000)
        self._input_origin_ms = self.now_ms - self._input_ms

    def place(self, event: TurnEvent) -> int:
        return max(0, min(self.now_ms, round(self._input_origin_ms + event._input_ms)))


class Fragments:
    """One speaker's. They join with no separator, and their spans never go back."""

    def __init__(self, out: Outgoing, kind: str) -> None:
        self._out, self._kind = out, kind
        self._turn: object = None
        self._end_ms: int | None = None

    def send(self, turn: object, text: str, start_ms: int, end_ms: int) -> None:
        if self._end_ms is None or turn != self._turn:
            text = text.strip() and f"{' ' * (self._end_ms is not None)}{text.lstrip()}"
        if text:
            start_ms = max(start_ms, self._end_ms or 0)
            self._turn, self._end_ms = turn, max(start_ms, end_ms)
            self._out.send(self._kind, delta=text, start_ms=start_ms, end_ms=self._end_ms)


class UserTranscript:
    def __init__(self, out: Outgoing, timeline: Timeline) -> None:
        self._fragments, self._timeline = Fragments(out, "session.input_transcript.delta"), timeline
        self._spans: dict[int, tuple[int, int | None]] = {}  # of the turns whose last words are still to come
        self._sent = ""  # of the oldest of those

    @property
    def complete(self) -> bool:
        return not self._spans

    def take(self, event: ClientEvent, transcribed: bool) -> None:
        spans, timeline = self._spans, self._timeline
        match event:
            case TurnEvent(kind="user_started") if transcribed:
                spans[event.turn_id] = timeline.place(event), None
                if len(spans) > KEPT_TURNS:
                    del spans[min(spans)]
            case TurnEvent(kind="user_ended", reason="cleared"):
                spans.pop(event.turn_id, None)
            case TurnEvent(kind="user_ended") if event.turn_id in spans:
                spans[event.turn_id] = spans[event.turn_id][0], timeline.place(event)
            case TurnEvent(kind="backchannel", text=str(text)):
                self._fragments.send(event, text, timeline.place(event), timeline.now_ms)
            case TranscriptEvent(role="user"):  # a long turn gives several, each with all its words so far
                start_ms, end_ms = spans.get(event.turn_id, (timeline.now_ms, None))
                new = event.text.removeprefix(self._sent)
                self._fragments.send(event.turn_id, new, start_ms, timeline.now_ms if end_ms is None else end_ms)
                self._sent = "" if event.final else event.text
                if event.final:
                    spans.pop(event.turn_id, None)


class AgentTranscript:
    """A word is sent when its sound is, so one that an interruption cuts off is never sent."""

    def __init__(self, out: Outgoing, timeline: Timeline, playout: PlayoutQueue) -> None:
        self._fragments = Fragments(out, "session.output_transcript.delta")
        self._timeline, self._playout = timeline, playout
        self._waiting: deque[tuple[int, TextEvent]] = deque()  # each with the number of the piece that comes before it

    def add(self, event: TextEvent) -> None:
        self._waiting.append((self._playout.newest.number, event))

    def cut_off(self) -> None:
        self.release()
        self._waiting.clear()

    def release(self) -> None:
        while self._waiting and self._waiting[0][0] < self._playout.last_heard.number:
            event, now_ms = self._waiting.popleft()[1], self._timeline.now_ms
            self._fragments.send(event.turn_id, event.text, now_ms, now_ms + FRAME_MS)
