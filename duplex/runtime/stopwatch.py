"""Splits the wait for a reply into stages. Each stage includes the time that its work spent queued."""

import logging
from collections import deque

from duplex.commands import Lap
from duplex.events import TextEvent, TimingEvent, TurnEvent, WarningEvent
from duplex.frames import FRAME_MS
from duplex.runtime.mailbox import InputFrame
from duplex.runtime.stats import CallStats
from duplex.turns.values import Outcome, ReplyRequested

SLOW_REPLY_MS = 3000  # and it is logged
MAX_LAPS = 256

log = logging.getLogger("duplex")


class Stopwatch:
    """The conversation's outcomes start and stop it, and the agent's pipeline sends laps between."""

    def __init__(self, call_id: str, realtime: bool, stats: CallStats) -> None:
        self._call_id, self._realtime, self._stats = call_id, realtime, stats
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=512)  # each frame's end in ms, and when it came
        self._began: dict[str, float] | None = None  # the stages before it was started. None while it is stopped
        self._at = 0.0
        self._laps: list[Lap] = []
        self._turn_id = self._letters = 0  # the reply's, once it has made a sound, and how much of it has been said
        self._due: int | None = None  # the lap of words that follow a tool, until they are heard

    def arrived(self, frame: InputFrame) -> None:
        self._arrivals.append(((frame.number + 1) * FRAME_MS, frame.arrived))

    def take(self, outcome: Outcome, now: float, timeline_ms: int) -> TimingEvent | None:
        match outcome:
            case TurnEvent(kind="user_ended") if outcome.reason != "cleared":
                spoke = next((at for end_ms, at in reversed(self._arrivals) if end_ms <= outcome._input_ms), now)
                waited = now - spoke if outcome.reason not in ("commit", "text", "respond") and self._realtime else 0
                endpointing = min(waited, (timeline_ms - outcome.at_ms) / 1000)
                self._start(now, endpointing=endpointing, queue=waited - endpointing)
            case ReplyRequested() if self._began is None:
                self._start(now)
            case ReplyRequested(by_app=True):
                self.lap(Lap("app", at=now))
            case TurnEvent(kind="agent_ended") if not self._turn_id:
                self.lap(Lap("floor", at=now))
            case TurnEvent(kind="user_started" | "user_idle" | "agent_ended") | WarningEvent(code="no_response"):
                self._began = None
            case TurnEvent(kind="agent_started") if self._began is not None:
                self._turn_id = outcome.turn_id
                first_words = next((at for at, lap in enumerate(self._laps) if lap.last), len(self._laps))
                return self._count(self._stages(first_words, now))
            case TextEvent() if self._began is not None and self._turn_id:
                self._letters += sum(map(str.isalnum, outcome.text))
                if (due := self._due) and self._letters > self._laps[due].letters_before:
                    self._due = None
                    return self._timing(self._stages(due, now))
        return None

    def lap(self, lap: Lap) -> None:
        goes_on = lap.last and self._laps and self._laps[-1].last  # with more of the same words
        if self._began is None or goes_on or len(self._laps) >= MAX_LAPS:
            return
        if lap.last and lap.letters_before and lap.stage == "chat":
            self._due = len(self._laps)
        self._laps.append(lap)

    def _start(self, now: float, **seconds_so_far: float) -> None:
        self._began, self._at, self._laps = seconds_so_far, now, []
        self._turn_id, self._letters, self._due = 0, 0, None

    def _stages(self, last_lap: int, now: float) -> dict[str, float]:
        stages, at = dict(self._began or {}), self._at
        for lap in (*self._laps[: last_lap + 1], Lap("voice", at=now)):
            stages[lap.stage], at = stages.get(lap.stage, 0) + max(0, lap.at - at), max(at, lap.at)
        return stages

    def _count(self, stages: dict[str, float]) -> TimingEvent:
        for stage, seconds in {**stages, "total": sum(stages.values())}.items():
            self._stats.reply_seconds[stage].add(seconds)
        return self._timing(stages)

    def _timing(self, stages: dict[str, float]) -> TimingEvent:
        ms = {stage: round(seconds * 1000, 1) for stage, seconds in stages.items()}
        if (total_ms := round(sum(ms.values()), 1)) > SLOW_REPLY_MS:
            log.info("slow reply", extra={"fields": {"session": self._call_id, **ms}})
        return TimingEvent(turn_id=self._turn_id, total_ms=total_ms, stages=ms)
