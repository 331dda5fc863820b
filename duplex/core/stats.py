"""Counts of what the worker has done. It writes them, and anyone may read."""

import bisect
from collections import deque
from dataclasses import dataclass, field

from duplex.events import TimingEvent

STAGES = ("endpointing", "queue", "transcription", "app", "chat", "tools", "voice", "total")


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Stats:
    input_frames: int = 0
    model_cpu_seconds: float = 0.0  # of the worker's thread
    steps: int = 0
    frames: int = 0  # rows, over all steps
    late_frames: int = 0  # real-time frames that missed their deadline, as `Call.is_late` judges it
    prefilled_frames: int = 0
    moved_pages: int = 0
    refusals: int = 0
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("step", "move", "encode", "prefill", "score"), 0.0)
    )  # model time, by kind of work
    recent_steps: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=1024))  # (rows, seconds)
    step_seconds: Histogram = field(default_factory=lambda: Histogram(0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.16, 0.5))
    batch_sizes: Histogram = field(default_factory=lambda: Histogram(1, 2, 4, 8, 16, 32, 64, 128))
    reply_seconds: dict[str, Histogram] = field(
        default_factory=lambda: {
            stage: Histogram(0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10) for stage in STAGES
        }
    )

    def record_reply(self, timing: TimingEvent) -> None:
        for stage, ms in {**timing.stages, "total": timing.total_ms}.items():
            self.reply_seconds[stage].add(ms / 1000)

    def record_step(self, rows: int, seconds: float) -> None:
        self.steps += 1
        self.seconds["step"] += seconds
        self.frames += rows
        self.step_seconds.add(seconds)
        self.batch_sizes.add(rows)
        self.recent_steps.append((rows, seconds))


@dataclass(frozen=True)
class Snapshot:
    """The worker at one moment, for health checks and metrics."""

    stats: Stats
    calls: dict[str, int]  # by turn state
    parked_calls: int
    pages: dict[str, int]  # by place: "device" or "host"
    pages_used: dict[str, int]
    prefix_hits: int
    queued_replies: int
