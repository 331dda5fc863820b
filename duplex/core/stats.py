"""Counts of what a core has done. It writes them, and anyone may read."""

import bisect
from collections import deque
from typing import NamedTuple


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class CoreStats:
    def __init__(self) -> None:
        self.model_cpu_seconds = 0.0
        self.frames = 0  # rows, over all steps
        self.prefilled_frames = self.moved_pages = 0
        self.seconds = dict.fromkeys(("step", "move", "encode", "prefill", "score"), 0.0)  # of the model, by work
        self.recent_steps: deque[tuple[int, float]] = deque(maxlen=1024)  # (rows, seconds)
        self.step_seconds = Histogram(0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.16, 0.5)
        self.batch_sizes = Histogram(1, 2, 4, 8, 16, 32, 64, 128)

    def record_step(self, rows: int, seconds: float) -> None:
        self.seconds["step"] += seconds
        self.frames += rows
        self.step_seconds.add(seconds)
        self.batch_sizes.add(rows)
        self.recent_steps.append((rows, seconds))


class CoreSnapshot(NamedTuple):
    stats: CoreStats
    parked_calls: int
    pages: dict[str, int]  # by place: "device" or "host"
    pages_used: dict[str, int]
    prefix_hits: int
    drops: int  # times that a call's pages were given up, to be prefilled again
    queued_replies: int
