"""What each input frame goes through before the model: is it the caller's voice, and what time is it now."""

from collections.abc import Callable

from duplex.events import CallerFrame
from duplex.frames import FRAME_MS, SILENT_FRAME, frames_in, level
from duplex.streaming.pacing import Frame, Pacer
from duplex.turns.echo import EchoGate
from duplex.turns.machine import TurnMachine
from duplex.turns.timeline import InputTimes
from duplex.turns.user_audio import UserAudio
from duplex.turns.voice import CallerLevel


class Hearing:
    def __init__(
        self,
        machine: TurnMachine,
        pacer: Pacer,
        echo: EchoGate,
        user: UserAudio,
        record: Callable[[CallerFrame], None] | None,
    ) -> None:
        self.times = InputTimes()
        self._machine, self._pacer, self._echo, self._user, self._record = machine, pacer, echo, user, record
        self._caller = CallerLevel()

    def hear(self, frame: Frame) -> None:
        machine, loudness = self._machine, level(frame.pcm)
        if frame.index is not None:
            frame.speech_ms = self._echo.hear(frame.pcm, loudness, frame.speech_ms)
        if machine.capabilities.voices and not self._caller.hear(loudness, frame.speech_ms, machine.state):
            frame.speech_ms = 0
        if machine.protected:
            frame.speech_ms = 0
        self._pass_time(frame)
        self._user.hear(frame, self.frames_since(machine.voice.onset_ms) if machine.voice.length_ms else 0)

    def keep_for_commit(self, frame: Frame) -> None:
        self._user.keep_uncommitted(frame)
        if not self._machine.agent_has_floor:
            self._machine.begin_user_turn(self._machine.now_ms)
            self._pass_time(frame)
        else:
            self._note(frame)

    def frames_since(self, at_ms: int) -> int:
        return frames_in(self._machine.now_ms - at_ms)

    def _pass_time(self, frame: Frame) -> None:
        self._pacer.take(frame)
        self._machine.hear(frame.speech_ms, self._pacer.position * FRAME_MS)
        self._note(frame)

    def _note(self, frame: Frame) -> None:
        if frame.index is not None:
            self.times.add(frame.index, self._machine.now_ms)
            if self._record and (frame.speech_ms or not frame.skip):
                pcm = SILENT_FRAME if self._user.hidden else frame.pcm
                self._record(CallerFrame(pcm, self._machine.now_ms - FRAME_MS))
