"""Finds a model's costs before it serves, by timing made-up work."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from duplex.cache.pages import PAGE
from duplex.scheduler.costs import Cost, Costs, Piggyback
from duplex.scheduler.job import Capacity

Clock = Callable[[], float]


class Workload(Protocol):
    """Each method returns when the device is done."""

    asynchronous: bool
    batch_sizes: tuple[int, ...]
    piggybacks: tuple[Piggyback, ...]
    chunk: int

    def step(self, rows: int, pages: int = 0, piggyback: Piggyback | None = None) -> object:
        """Each row reads `pages` of its own."""

    def encode(self, frames: int) -> object: ...

    def prefill(self, frames: int) -> object: ...

    def move(self, pages: int) -> object: ...


def quickest(work: Callable[[], object], clock: Clock) -> float:
    """Of a few runs; the first may compile or allocate."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and sum(times) < 0.2):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def measure_costs(load: Workload, capacity: Capacity, clock: Clock) -> Costs:
    def seconds(work: Callable[..., object], *arguments: object) -> float:
        return quickest(partial(work, *arguments), clock)

    def line(work: Callable[[int], object], most: int) -> Cost:
        """Through the times for one unit of work and for `most`."""
        one = seconds(work, 1)
        per_unit = max((seconds(work, most) - one) / (most - 1), one / 1000) if most > 1 else one
        return Cost(max(0, one - per_unit), per_unit)

    def by_frames(work: Callable[[int], object], most: int) -> Cost:
        chunk = load.chunk
        return Cost(0, seconds(work, chunk) / chunk, chunk=chunk) if chunk > 1 else line(work, most)

    on_gpu = load.asynchronous
    half = -(-capacity.sessions // 2)  # under load, each step has about half of the calls
    rows = next((size for size in load.batch_sizes if size >= max(2, half)), min(capacity.sessions, 4))
    step = line(load.step, rows)

    old, pages = min(rows, capacity.pages // capacity.window, 32 if on_gpu else 2), capacity.context // PAGE
    page_s = max(0, seconds(load.step, old, pages) - seconds(load.step, old)) / (old * max(1, pages))
    piggybacks = tuple(
        each._replace(rows=max(0, seconds(load.step, rows, 0, each) - step.seconds(rows)) / step.per_unit)
        for each in load.piggybacks
    )
    return Costs(
        step,
        by_frames(load.encode, 32 if on_gpu else 8),
        by_frames(load.prefill, min(512 if on_gpu else 32, capacity.context)),
        line(load.move, 8) if capacity.host_pages else Cost(),
        page_s / step.per_unit,
        on_gpu,
        load.batch_sizes,
        piggybacks,
    )
