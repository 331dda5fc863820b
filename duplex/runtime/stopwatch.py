"""Splits the wait for a reply into stages. Each stage includes the time that its work spent queued."""

import logging
from collections import deque

from duplex.commands import Lap
from duplex.events import TimingEvent, TurnEvent, WarningEvent
from duplex.frames import FRAME_MS
from duplex.runtime.mailbox import InputFrame
from duplex.runtime.stats import CallStats
from duplex.turns.values import Outcome, ReplyRequested

SLOW_REPLY_MS = 3000  # and it is logged

log = logging.getLogger("duplex")


class Stopwatch:
    """The conversation's outcomes start and stop it, and the agent's pipeline sends laps between."""

    def __init__(self, call_id: str, realtime: bool, stats: CallStats) -> None:
        self._call_id, self._realtime, self._stats = call_id, realtime, stats
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=512)  # each frame's end in ms, and when it came
        self._stages: dict[str, float] | None = None  # None while it is stopped
        self._at = 0.0
        self._speaking = False  # the voice has words, so whatever else goes on is no longer holding it up

    def arrived(self, frame: InputFrame) -> None:
        self._arrivals.append(((frame.number + 1) * FRAME_MS, frame.arrived))

    def take(self, outcome: Outcome, now: float, timeline_ms: int) -> TimingEvent | None:
        match outcome:
            case TurnEvent(kind="user_ended") if outcome.reason != "cleared":
                spoke = next((at for end_ms, at in reversed(self._arrivals) if end_ms <= outcome._input_ms), now)
                waited = now - spoke if outcome.reason not in ("commit", "text", "respond") and self._realtime else 0
                endpointing = min(waited, (timeline_ms - outcome.at_ms) / 1000)
                self._start(now, endpointing=endpointing, queue=waited - endpointing)
            case ReplyRequested() if self._stages is None:
                self._start(now)
            case ReplyRequested(by_app=True):
                self.lap(Lap("app", at=now))
            case TurnEvent(kind="user_started" | "user_idle") | WarningEvent(code="no_response"):
                self._stages = None
            case TurnEvent(kind="agent_started") if self._stages is not None:
                stages, self._stages = self._stages | {"voice": max(0, now - self._at)}, None
                return self._report(outcome.turn_id, stages)
        return None

    def lap(self, lap: Lap) -> None:
        if self._stages is not None and not self._speaking:
            before, self._at, self._speaking = self._at, max(self._at, lap.at), lap.last
            self._stages[lap.stage] = self._stages.get(lap.stage, 0) + self._at - before

    def _start(self, now: float, **seconds_so_far: float) -> None:
        self._stages, self._at, self._speaking = seconds_so_far, now, False

    def _report(self, turn_id: int, stages: dict[str, float]) -> TimingEvent:
        for stage, seconds in {**stages, "total": sum(stages.values())}.items():
            self._stats.reply_seconds[stage].add(seconds)
        ms = {stage: round(seconds * 1000, 1) for stage, seconds in stages.items()}
        if (total_ms := round(sum(ms.values()), 1)) > SLOW_REPLY_MS:
            log.info("slow reply", extra={"fields": {"session": self._call_id, **ms}})
        return TimingEvent(turn_id=turn_id, total_ms=total_ms, stages=ms)
