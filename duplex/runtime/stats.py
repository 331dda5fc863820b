"""Counts of how the calls have fared. The worker writes them, and anyone may read."""

from typing import NamedTuple

from duplex.core.stats import CoreSnapshot, Histogram
from duplex.events import STAGES


class CallStats:
    def __init__(self) -> None:
        self.input_frames = 0
        self.late_frames = 0  # real-time frames that missed their deadline
        self.reply_seconds = {stage: Histogram(0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10) for stage in STAGES}


class Snapshot(NamedTuple):
    """The engine at one moment, for health checks and metrics."""

    calls: dict[str, int]  # by turn state
    stats: CallStats
    cores: list[CoreSnapshot]
