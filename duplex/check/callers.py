"""How many callers a core carries in real time, as it does in a process of its own: the scheduler and the model.

Seeded weights never stop talking, so the callers take their turns by the clock.
"""

import itertools
import math
import random
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplex.core.core import Core
from duplex.core.messages import Failed, FromCore, Open, Request, ToCore
from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.models.base import Directive
from duplex.models.personaplex.model import PersonaPlex
from duplex.options import EngineOptions, SessionOptions
from duplex.prefill.columns import CARD, STREAMS
from duplex.runtime.vad import load_detector
from duplex.scheduler.background import SPAN_FRAMES
from duplex.scheduler.job import Demand, Phase
from duplex.turns.values import Encode, Step

# Synthetic speech, from Piper's `en_US-ljspeech-medium` voice. Its data set, LJ Speech, is in the public domain.
SPEECH = Path(__file__).with_name("question.wav")
PAUSE_S = 2
LATE_SHARE = 0.001  # of frames, below which callers count as served in real time
OVERLOADED_SHARE = 0.25  # fewer late frames than this may be one stall, so the next round still runs
MEAN_TURN_CALL = 1275  # frames on the tape of a `turn` call of two minutes
AGEING_ROUNDS = 6  # the most that prefilling the callers' pasts may take, in rounds' lengths
SILENCE_FRAMES, REPLY_FRAMES, THINKING_FRAMES = 6, (25, 75), (12, 38)


class Round(NamedTuple):
    """A few seconds with one number of callers."""

    callers: int
    mean_age: int  # in frames
    frames: int
    late_frames: int
    parked: int  # the most calls at once
    added_ms: float | None  # to `turn` calls' replies, at the 95th percentile
    errors: list[str]  # why callers were refused or cut off

    @property
    def in_real_time(self) -> bool:
        return not self.errors and self.late_frames < LATE_SHARE * self.frames


def recorded_speech() -> Pcm:
    """[frames, 1920]: a question and a pause."""
    with wave.open(str(SPEECH)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    pcm = np.pad(pcm, (0, PAUSE_S * SAMPLE_RATE))
    return pcm[: len(pcm) - len(pcm) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)


def rising_counts(most: int) -> list[int]:
    return sorted({1, *(max(1, most * quarters // 4) for quarters in (2, 3, 4))})


class Caller:
    """Stands in for a call's front end. Like one, it has at most one step in the core at a time."""

    def __init__(self, call_id: str, mode: str, speech: list[Pcm], rng: random.Random) -> None:
        self.id, self.ready, self.stepping = call_id, False, False
        self.next_frame = math.inf  # when it is spoken
        self.asked_at: float | None = None  # the frame that began the reply which has had no step yet
        self.playout = -math.inf  # a reply that began late is played that much later
        self.requests = self._duplex(speech) if mode == "duplex" else self._turns(speech, rng)

    def _step(self, pcm: Pcm, demand: Demand) -> Request:
        self.stepping = True
        return Request(self.id, (), demand, Step(pcm, Directive.FREE, self.next_frame + FRAME_S))

    def _duplex(self, speech: list[Pcm]) -> Iterator[Request | None]:
        return (self._step(pcm, Demand(Phase.SPEAKING)) for pcm in itertools.cycle(speech))

    def _turns(self, speech: list[Pcm], rng: random.Random) -> Iterator[Request | None]:
        yield from [None] * rng.randrange(125) * (self.id != "0")  # out of step with the first, who begins at once
        for reply in itertools.count(1):
            unsent: list[Pcm] = []
            for index, pcm in enumerate([*speech, *speech, *[SILENT_FRAME] * SILENCE_FRAMES]):
                paused = index >= 2 * len(speech) + 2
                unsent.append(pcm)
                if paused or len(unsent) == SPAN_FRAMES:
                    frames, unsent = tuple(unsent), []
                    yield Request(
                        self.id, [Encode(frames)], Demand(Phase.EXPECTING if paused else Phase.LISTENING), None
                    )
                else:
                    yield None
            self.asked_at = self.next_frame
            for _ in range(rng.randint(*REPLY_FRAMES)):
                yield self._step(SILENT_FRAME, Demand(Phase.SPEAKING, reply=reply, reply_frames=REPLY_FRAMES[1]))
            yield Request(self.id, (), Demand(Phase.IDLE), None)
            yield from [None] * rng.randint(*THINKING_FRAMES)


class Crowd:
    def __init__(self, model: PersonaPlex, mode: str, speech: list[Pcm], oldest: int) -> None:
        self.core = Core(model, time.monotonic, time.process_time, self._take)
        self.callers: dict[str, Caller] = {}
        self.errors: list[str] = []
        self._model, self._mode, self._speech, self._oldest, self._rng = model, mode, speech, oldest, random.Random(0)
        self._ages: list[int] = []
        self._late, self._added_s = 0, list[float]()

    def add(self) -> None:
        """Returns when its past has been prefilled, or it has been refused. The others wait meanwhile."""
        caller = Caller(str(len(self.callers)), self._mode, self._speech, self._rng)
        self.callers[caller.id], options = caller, SessionOptions(mode="turn" if self._mode == "turn" else "duplex")
        self.core.receive([Open(caller.id, self._model.prepare("", None), options)])
        if seat := self.core.seats.get(caller.id):
            age = self._rng.expovariate(1 / MEAN_TURN_CALL) if self._mode == "turn" else math.inf
            self._ages.append(int(min(age, self._oldest)) + 1)
            seat.stream.tape.append(
                np.random.default_rng(0).integers(4, min(CARD, self._model.tokenizer.size), (self._ages[-1], STREAMS))
            )
        while not (caller.ready or self.errors):
            self._pass([], math.inf)
        if self._mode == "turn" and caller.ready:  # so that it can be parked for the next
            self.core.receive([Request(caller.id, (), Demand(Phase.IDLE), None)])

    def talk(self, seconds: float) -> Round:
        frames, self._late, self._added_s, parked = self.core.stats.frames, 0, [], 0
        ready, now = [each for each in self.callers.values() if each.ready], time.monotonic()
        for caller in ready:
            caller.next_frame = now + self._rng.uniform(0, FRAME_S)
        until = now + seconds
        while (now := time.monotonic()) < until or (any(each.stepping for each in ready) and not self.errors):
            requests: list[ToCore] = []
            for caller in [each for each in ready if each.next_frame <= now < until and not each.stepping]:
                requests += filter(None, [next(caller.requests)])
                caller.next_frame += FRAME_S
            self._pass(requests, min((each.next_frame for each in ready if not each.stepping), default=math.inf))
            parked = max(parked, sum(bool(job.parked) for job in self.core.scheduler.jobs))
        added_ms = float(np.percentile(self._added_s, 95)) * 1000 if self._added_s else None
        age = round(sum(self._ages) / max(1, len(self._ages)))
        return Round(len(ready), age, self.core.stats.frames - frames, self._late, parked, added_ms, self.errors.copy())

    def _pass(self, messages: list[ToCore], next_frame: float) -> None:
        self.core.receive(messages)
        if not self.core.run_pass():
            time.sleep(min(max(0.001, min(next_frame, self.core.wake_at) - time.monotonic()), 0.002))

    def _take(self, reports: list[FromCore]) -> None:
        now = time.monotonic()
        for report in reports:
            caller = self.callers[report.call_id]
            if isinstance(report, Failed):
                self.errors.append(report.error.message)
                continue
            caller.ready |= report.ready
            if report.result and caller.asked_at is not None:
                self._added_s.append(now - caller.asked_at)
                caller.asked_at, caller.stepping, caller.playout = None, False, now + FRAME_S
            elif report.result:
                self._late += now > max(caller.next_frame, caller.playout)
                caller.stepping, caller.playout = False, caller.playout + FRAME_S


def run_callers(
    model: PersonaPlex, options: EngineOptions, mode: str, most: int, seconds: float, report: Callable[[Round], None]
) -> list[Round]:
    """Add callers up to `most`, or until the core is plainly overloaded.

    `duplex` calls are at a full window, and `turn` calls as old as calls of two minutes are. On a device that would
    take long to prefill that much, they are younger.
    """
    detector, rounds = load_detector(options.detector), list[Round]()
    state = detector.open()
    speech = [pcm for pcm in recorded_speech() if detector.detect([state], [pcm])[0] or mode == "duplex"]
    oldest = min(model.capacity.context, model.costs.prefill.units_within(AGEING_ROUNDS * seconds / max(1, most)))
    crowd = Crowd(model, mode, speech, oldest)
    for count in rising_counts(most):
        while len(crowd.callers) < count and not crowd.errors:
            crowd.add()
        rounds.append(crowd.talk(seconds * (1 if mode == "duplex" or count < most else 3)))  # a turn takes 10 s
        report(rounds[-1])
        if crowd.errors or rounds[-1].late_frames > OVERLOADED_SHARE * rounds[-1].frames:
            break
    return rounds
