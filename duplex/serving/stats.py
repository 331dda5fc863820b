"""Counts of what the worker has done. It writes them, and anyone may read."""

from collections import deque
from dataclasses import dataclass, field


@dataclass
class Stats:
    steps: int = 0
    frames: int = 0  # rows, over all steps
    late_frames: int = 0  # real-time frames of a running call or reply that left over 80 ms after they arrived
    prefilled_frames: int = 0
    moved_pages: int = 0
    refusals: int = 0
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("step", "move", "listen", "prefill"), 0.0)
    )  # model time, by kind of work
    recent_steps: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=1024))  # (rows, seconds)

    def record_step(self, rows: int, seconds: float) -> None:
        self.steps += 1
        self.frames += rows
        self.recent_steps.append((rows, seconds))
