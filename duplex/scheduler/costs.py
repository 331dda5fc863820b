"""How long work takes: measured at start-up, and corrected by every pass."""

from dataclasses import dataclass, field

FADE_S = 1.0  # with no work to measure, a drift above 1 falls to its square root this often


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


@dataclass
class Costs:
    step: Cost  # a unit is a row
    encode: Cost = field(default_factory=Cost)  # a frame encoded
    prefill: Cost = field(default_factory=Cost)  # a frame
    move: Cost = field(default_factory=Cost)  # a page
    rows_per_page: float = 0.0  # what reading a page adds to a step
    asynchronous: bool = False  # a GPU steps while it copies pages, and while the host works
    host: float = 200e-6  # seconds for each frame of each call: sockets, speech detection and turns
    score: Cost = field(init=False)  # a frame

    def __post_init__(self) -> None:
        self._assumed_host = self.host
        # Prefill, and then the heads and the depth transformer. This guess is corrected once there is a recording.
        self.score = Cost(2 * self.prefill.fixed, 1.5 * self.prefill.per_unit, chunk=self.prefill.chunk)

    def step_units(self, rows: float, pages: float) -> float:
        return rows + pages * self.rows_per_page

    def observe_host(self, seconds: float) -> None:
        self.host += 0.3 * (min(seconds, 2 * self.host) - self.host)

    def fade_host(self, half_lives: float) -> None:
        """While there are too few calls to measure it. A high figure would keep away those that could correct it."""
        self.host = min(self.host, self._assumed_host + 0.5**half_lives * (self.host - self._assumed_host))

    def fade(self, now: float) -> None:
        """Call this before each pass."""
        for cost in (self.step, self.encode, self.prefill, self.move, self.score):
            cost.fade(now)
