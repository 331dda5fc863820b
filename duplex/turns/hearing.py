"""What each input frame goes through before the model: is it the caller's voice, and what time is it now."""

from collections import deque
from collections.abc import Callable

from duplex.events import CallerFrame, ClassifyFaint
from duplex.frames import FRAME_MS, SILENT_FRAME, Pcm, frames_in, level
from duplex.streaming.pacing import Frame, Pacer
from duplex.turns.echo import EchoGate
from duplex.turns.faint import FaintSpeech
from duplex.turns.machine import TurnMachine
from duplex.turns.timeline import InputTimes
from duplex.turns.tones import is_tone
from duplex.turns.user_audio import UserAudio
from duplex.turns.voice import CallerLevel

TONE_FRAMES = 3  # the ends of a tone are not pure, so a frame goes with those before it
SURELY_VOICE_MS = 400  # from here, no time is spent on looking for tones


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
        self._caller, self.faint = CallerLevel(), FaintSpeech()
        self._latest: deque[Pcm] = deque(maxlen=TONE_FRAMES)

    def hear(self, frame: Frame) -> ClassifyFaint | None:
        """May give a question for the turn detector."""
        machine, loudness, faint_ms = self._machine, level(frame.pcm), 0
        self._latest.append(frame.pcm)
        if frame.index is not None:
            frame.speech_ms = self._echo.hear(frame.pcm, loudness, frame.speech_ms)
        if machine.capabilities.voices:
            if frame.speech_ms and machine.voice.length_ms < SURELY_VOICE_MS and any(map(is_tone, self._latest)):
                frame.speech_ms = 0
            if not self._caller.hear(loudness, frame.speech_ms, machine.state):
                frame.speech_ms, faint_ms = 0, frame.speech_ms
        if machine.protected:
            frame.speech_ms = faint_ms = 0
        self._pass_time(frame)
        has_ended = machine.capabilities.words and self.faint.hear(frame, faint_ms)
        voice_frames = self.frames_since(machine.voice.onset_ms) if machine.voice.length_ms else 0
        self._user.hear(frame, max(voice_frames, len(self.faint)))
        if not has_ended or machine.verdicts.faint_is_open or machine.options.endpointing == "manual":
            return None
        machine.verdicts.faint_is_open = True
        return ClassifyFaint(self.faint.overheard())

    def judged_faint(self, is_callers: bool) -> None:
        """If it was the caller's, it is a whole turn, and their level is learnt afresh."""
        machine = self._machine
        machine.verdicts.faint_is_open = False
        if is_callers and self.faint and not machine.protected:
            self.faint.credit()
            self._caller = CallerLevel()
            machine.take_whole_turn(machine.now_ms - len(self.faint) * FRAME_MS)
        self.faint.forget()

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
