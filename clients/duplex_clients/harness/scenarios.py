"""What callers do. A script yields input frames, and may look at what its call has heard so far."""

import itertools
import random
import wave
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.streaming.files import AudioFile
from duplex.streaming.pcm import from_int16
from duplex_clients.harness.trace import REPLY_WAIT_S, CallerSpeech, Purpose, Trace, sound_in

ANSWER_WAIT_S = 20.0  # for an agent that never stops
ANSWER_OVER_S = 1.2
PAUSE_S, LONG_PAUSE_S = 0.3, 1.0
MAX_RECORDING_S = 120

Frames = Iterator[Pcm]


class Speech:
    def __init__(self, recordings: Sequence[Path] = ()) -> None:
        self.questions = list(map(spoken_part, recordings)) or [_built_in(f"question-{n}") for n in (1, 2, 3)]
        self.halves = _built_in("first-half"), _built_in("second-half")
        self.hesitation = _built_in("hesitation"), _built_in("after-hesitation")
        self.interruption, self.objection = _built_in("interruption"), _built_in("objection")
        self.backchannel, self.long_backchannel = _built_in("backchannel"), _built_in("long-backchannel")


def _built_in(name: str) -> Pcm:
    """These are plain WAV at the model's rate, since the client's package comes without PyAV."""
    with wave.open(str(Path(__file__).with_name("speech") / f"{name}.wav")) as file:
        return _trimmed(from_int16(np.frombuffer(file.readframes(file.getnframes()), "<i2")), name)


def spoken_part(path: Path) -> Pcm:
    return _trimmed(AudioFile(path).read(MAX_RECORDING_S), str(path))


def _trimmed(pcm: Pcm, name: str) -> Pcm:
    if not (sound := sound_in(pcm)):
        raise DuplexError("invalid_audio", f"{name} is silent.")
    return pcm[round(sound[0] * SAMPLE_RATE) : round(sound[1] * SAMPLE_RATE)]


class Actor:
    """One caller. Its time is that of its audio, so it keeps its pace whatever the server does."""

    def __init__(self, trace: Trace, speech: Speech, rng: random.Random) -> None:
        self._trace, self._speech, self._rng = trace, speech, rng

    @property
    def _now(self) -> float:
        return (self._trace.ready or 0) + len(self._trace.sent) * FRAME_S

    def _say(self, pcm: Pcm, purpose: Purpose) -> Frames:
        self._trace.marks.append(CallerSpeech(purpose, self._now, self._now + len(pcm) / SAMPLE_RATE))
        yield from np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)

    def _wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> Frames:
        for _ in range(round(seconds / FRAME_S)):
            if until():
                return
            yield SILENT_FRAME

    def _ask(self) -> Frames:
        yield from self._wait(self._rng.uniform(0.4, 1))
        yield from self._say(self._rng.choice(self._speech.questions), "question")

    def _await_reply(self) -> Frames:
        asked = self._now
        yield from self._wait(REPLY_WAIT_S, until=lambda: self._trace.last_sound > asked)

    def _hear_out(self) -> Frames:
        yield from self._wait(ANSWER_WAIT_S, until=lambda: self._now - self._trace.last_sound > ANSWER_OVER_S)

    def steady(self) -> Frames:
        """Speaks half of the time, without listening."""
        for question in itertools.cycle(self._speech.questions):
            yield from self._wait(len(question) / SAMPLE_RATE)
            yield from self._say(question, "question")

    def turns(self) -> Frames:
        while True:
            yield from itertools.chain(self._ask(), self._await_reply(), self._hear_out())

    def pause(self) -> Frames:
        return self._pausing(*self._speech.halves, PAUSE_S)

    def long_pause(self) -> Frames:
        return self._pausing(*self._speech.hesitation, LONG_PAUSE_S)

    def barge_in(self) -> Frames:
        return self._interrupting(self._speech.interruption)

    def objection(self) -> Frames:
        return self._interrupting(self._speech.objection)

    def backchannel(self) -> Frames:
        return self._agreeing(self._speech.backchannel)

    def long_backchannel(self) -> Frames:
        return self._agreeing(self._speech.long_backchannel)

    def _pausing(self, first: Pcm, second: Pcm, pause_s: float) -> Frames:
        while True:
            yield from self._wait(0.5)
            yield from self._say(first, "fragment")
            yield from self._wait(pause_s - (-len(first) % FRAME_SAMPLES) / SAMPLE_RATE)
            yield from itertools.chain(self._say(second, "question"), self._await_reply(), self._hear_out())

    def _interrupting(self, pcm: Pcm) -> Frames:
        while True:
            yield from itertools.chain(self._ask(), self._await_reply(), self._wait(0.5))
            yield from self._say(pcm, "interruption")
            yield from itertools.chain(self._await_reply(), self._hear_out())

    def _agreeing(self, pcm: Pcm) -> Frames:
        while True:
            yield from itertools.chain(self._ask(), self._await_reply(), self._wait(0.5))
            yield from itertools.chain(self._say(pcm, "backchannel"), self._hear_out())


@dataclass(frozen=True)
class Scenario:
    script: Callable[[Actor], Frames]
    takes_turns: bool = False
    hesitates: bool = False  # for longer than a rule of silence allows
    duration_s: float = 30
    jitter_s: float = 0  # each packet is held up by as much as this
    stall_s: float = 0  # and every 5 s, all of them for this long
    call_s: tuple[float, float] | None = None  # callers hang up after a time in this range, and others ring

    def expects_replies(self, trace: Trace) -> bool:
        """A full-duplex model may let a monologue pass, and a caller who hangs up at random waits for nothing."""
        return self.takes_turns or not (trace.continuous or self.call_s)


SCENARIOS = {
    "steady": Scenario(Actor.steady),
    "turns": Scenario(Actor.turns, takes_turns=True),
    "pause": Scenario(Actor.pause, takes_turns=True),
    "long-pause": Scenario(Actor.long_pause, takes_turns=True, hesitates=True),
    "barge-in": Scenario(Actor.barge_in, takes_turns=True),
    "objection": Scenario(Actor.objection, takes_turns=True),
    "backchannel": Scenario(Actor.backchannel, takes_turns=True),
    "long-backchannel": Scenario(Actor.long_backchannel, takes_turns=True),
    "jitter": Scenario(Actor.steady, jitter_s=0.06),
    "bursts": Scenario(Actor.steady, stall_s=1),
    "churn": Scenario(Actor.steady, call_s=(3, 8)),
    "long": Scenario(Actor.steady, duration_s=300),  # past the model's window of four minutes
}
