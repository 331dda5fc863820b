"""Splits the wait for a reply into stages. Each stage includes the time that its work spent queued."""

import time
from collections.abc import Callable

from duplex.events import TimingEvent


class Stopwatch:
    """The worker starts and stops it, and the agent layer adds its own laps between."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self._stages: dict[str, float] | None = None
        self._at = 0.0
        self._speaking = False  # the voice has words, so whatever else goes on is no longer holding it up

    @property
    def running(self) -> bool:
        return self._stages is not None

    def start(self, **seconds_so_far: float) -> None:
        self._stages, self._at, self._speaking = seconds_so_far, self.clock(), False

    def lap(self, stage: str, last: bool = False) -> None:
        if (stages := self._stages) is not None and not self._speaking:
            before, self._at, self._speaking = self._at, self.clock(), last
            stages[stage] = stages.get(stage, 0) + self._at - before

    def discard(self) -> None:
        self._stages = None

    def stop(self, turn_id: int) -> TimingEvent | None:
        stages, self._stages = self._stages, None
        if stages is None:
            return None
        ms = {
            stage: round(seconds * 1000, 1) for stage, seconds in {**stages, "voice": self.clock() - self._at}.items()
        }
        return TimingEvent(turn_id=turn_id, total_ms=round(sum(ms.values()), 1), stages=ms)
