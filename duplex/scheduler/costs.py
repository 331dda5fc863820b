"""How long work takes: measured at start-up, and corrected by every pass."""

import bisect
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from duplex.frames import FRAME_S

FADE_S = 1.0  # with no work to measure, a drift above 1 falls to its square root this often
MARGIN_S = 0.010  # of each frame, left for noise and for the way to the socket
FRAME_LIMIT_S = FRAME_S - MARGIN_S


@dataclass
class Cost:
    """Seconds for a batch of some units of work."""

    fixed: float = 0.0
    per_unit: float = 0.0
    drift: float = 1.0  # recent times over the start-up ones
    chunk: int = 1  # the model works on this many units at a time, and fewer take as long
    _as_of: float | None = field(default=None, init=False, compare=False, repr=False)  # None: just observed

    def in_whole_chunks(self, units: float) -> float:
        return units if self.chunk == 1 else units + -units % self.chunk

    def seconds(self, units: float) -> float:
        return self.drift * (self.fixed + self.per_unit * self.in_whole_chunks(units)) if units else 0.0

    def units_within(self, seconds: float) -> int:
        units = max(0, int((seconds / self.drift - self.fixed) / max(self.per_unit, 1e-9)))
        return units - units % self.chunk

    def observe(self, units: float, seconds: float) -> None:
        self._as_of = None
        if expected := self.fixed + self.per_unit * self.in_whole_chunks(units):
            # A sample is clamped, so that one stall does not stop admission.
            self.drift += 0.1 * (min(max(seconds / expected, 0.01), 3 * self.drift) - self.drift)

    def fade(self, now: float) -> None:
        """Decay the estimate when idle: a high one refuses calls, and so would never be measured again."""
        if self._as_of is None:
            self._as_of = now
        elif (elapsed := now - self._as_of) >= FADE_S:
            self.drift, self._as_of = min(self.drift, self.drift ** (0.5 ** (elapsed / FADE_S))), now


class Piggyback(NamedTuple):
    """Room in a step for other calls' frames, which then share its reading of the weights. It is always padded."""

    frames: int  # to prefill
    rows: float = 0.0  # that would take as long, apart from the pages that its spans read

    @property
    def spans(self) -> int:
        return min(self.frames, 32)

    @property
    def heard(self) -> int:
        """Frames to encode."""
        return min(self.frames, 64)


@dataclass
class Costs:
    step: Cost  # a unit is a row
    encode: Cost = field(default_factory=Cost)  # a frame encoded
    prefill: Cost = field(default_factory=Cost)  # a frame
    move: Cost = field(default_factory=Cost)  # a page
    rows_per_page: float = 0.0  # what reading a page adds to a step
    asynchronous: bool = False  # a GPU steps while it copies pages, and while the host works
    batch_sizes: tuple[int, ...] = ()  # a step is padded to the next of these
    piggybacks: tuple[Piggyback, ...] = ()  # smallest first
    core: float = 200e-6  # the core's own seconds for a row. In a process of its own, it learns them
    host: float = 0.0  # seconds for each frame of each call, of a front end that shares the core's interpreter
    score: Cost = field(init=False)  # a frame

    def __post_init__(self) -> None:
        # Prefill, and then the heads and the depth transformer. This guess is corrected once there is a recording.
        self.score = Cost(2 * self.prefill.fixed, 1.5 * self.prefill.per_unit, chunk=self.prefill.chunk)

    def under_load(self) -> "Costs":
        """For admission. A GPU's small steps can beat the line that start-up drew, and its large ones then do not."""
        return replace(self, step=replace(self.step, drift=max(1, self.step.drift))) if self.asynchronous else self

    def step_units(self, rows: float, pages: float, piggyback: Piggyback | None = None) -> float:
        if rows and (index := bisect.bisect_left(self.batch_sizes, rows)) < len(self.batch_sizes):
            rows = self.batch_sizes[index]
        return rows + pages * self.rows_per_page + (piggyback.rows if piggyback else 0)

    def rows_seconds(self, rows: float) -> float:
        """What so many more rows add to a step."""
        return rows * self.step.per_unit * self.step.drift

    def reading_seconds(self, pages: float) -> float:
        return self.rows_seconds(pages * self.rows_per_page)

    def handling_seconds(self, rows: float) -> float:
        """The host's part in so many rows' delay. A step's time has some of the core's in it already."""
        return rows * (0.5 * self.core + 0.5 * self.host * self.asynchronous)

    def piggyback_for(self, frames: float) -> Piggyback | None:
        """The smallest that holds so many, or else the largest."""
        fitting = [each for each in self.piggybacks if each.frames >= frames] or self.piggybacks[-1:]
        return fitting[0] if fitting else None

    def fade(self, now: float) -> None:
        """Call this before each pass."""
        for cost in (self.step, self.encode, self.prefill, self.move, self.score):
            cost.fade(now)
