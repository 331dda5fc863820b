"""Turns a call's outputs and boundaries into its events."""

from duplex.cascade.tap import Said
from duplex.events import AudioEvent, ErrorEvent, FrameTrace, TextEvent, TranscriptEvent, TurnEvent
from duplex.frames import SILENT_FRAME, level
from duplex.model.base import Output
from duplex.serving.line import Line
from duplex.streaming.pcm import faded
from duplex.turns.echo import EchoGate
from duplex.turns.heard import Heard


class Emitter:
    def __init__(self, line: Line) -> None:
        self.echo = EchoGate()
        self.put = line.outbox.put
        self._line = line
        self._heard = Heard()
        self._turn: int | None = None  # the agent's, while it lasts
        self._interrupted = False
        self._index = 0
        self._gain = 1.0

    def error(self, code: str, message: str) -> None:
        self.put(ErrorEvent(code=code, message=message))

    def boundary(self, event: TurnEvent) -> None:
        if event.kind == "agent_started":
            self._turn, self._interrupted = event.turn_id, False
            self._heard.begin(event.turn_id)
            if self._line.tap:  # so that what the user says over this turn comes after it
                self._line.tap.put(Said(event.turn_id, ""))
        elif event.kind == "interrupted":
            self._interrupted = True
            # Without real time there is no playback to get ahead of, and dropping would depend on the reader's speed.
            self._line.outbox.interrupted(event.turn_id, drop_audio=self._line.options.realtime)
        self.put(event)
        if event.kind == "agent_ended":
            self._turn = None
            self._transcript(event.turn_id, self._heard.end(event.turn_id, self._interrupted))

    def played(self, turn_id: int, ms: int) -> None:
        if turn_id not in self._heard.turns:
            self.error("unknown_turn", f"Turn {turn_id} is not one of the agent's recent turns.")
        elif (text := self._heard.played(turn_id, ms)) is not None:
            self._transcript(turn_id, text)

    def _transcript(self, turn_id: int, text: str) -> None:
        self.put(TranscriptEvent(text=text, role="agent", turn_id=turn_id, final=True))
        if self._line.tap:
            self._line.tap.put(Said(turn_id, text))

    def silence(self) -> None:
        """A frame went by with no output."""
        self.echo.played(SILENT_FRAME, 0)

    def frame(self, output: Output, gain: float, input_index: int, at_ms: int, trace: FrameTrace) -> None:
        if self._turn is None and self._line.options.mode == "turn":
            return self.silence()
        pcm = faded(output.pcm, self._gain, gain)
        self.echo.played(pcm, level(pcm))
        self._gain = gain
        if self._turn is not None:
            self._heard.turns[self._turn].add_frame(output.text)
            self._line.agent_has_spoken |= input_index >= 0 or self._index > 0
        if output.text:
            self.put(TextEvent(text=output.text, turn_id=self._turn, at_ms=at_ms))
        self.put(
            AudioEvent(
                pcm=pcm, index=self._index, input_index=input_index, turn_id=self._turn, at_ms=at_ms, _trace=trace
            )
        )
        self._index += 1
