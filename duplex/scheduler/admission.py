"""Whether one more call can be promised all that it may come to need."""

import bisect
from collections.abc import Collection
from typing import NamedTuple, Self

from duplex.errors import DuplexError
from duplex.frames import FRAME_S
from duplex.scheduler.costs import Costs
from duplex.scheduler.job import Capacity, Job, Phase

SWAP_PAGES = 8  # kept free, so that two calls can trade places when device and host are both full
SPEAKING_SHARE = 0.5  # of `turn` calls, at any moment
TURN_S = 10.0  # from one of a call's replies to the next
STEP_LIMIT_S = 0.8 * FRAME_S  # the rest of a frame is for prefill
RETRY_AFTER_S = 5.0


class Census(NamedTuple):
    """The calls that an engine has, as admission counts them."""

    calls: int = 0
    duplex_calls: int = 0
    live_calls: int = 0  # only these have deadlines
    live_turn_calls: int = 0
    live_rows: float = 0  # that they are expected to need in a step

    @classmethod
    def of(cls, jobs: Collection[Job]) -> Self:
        live = [job for job in jobs if job.realtime]
        expected = sum(_rows(job.always_speaking) for job in live)
        rows = max(expected, sum(job.phase is Phase.SPEAKING for job in live))
        turn_calls = sum(not job.always_speaking for job in live)
        return cls(len(jobs), sum(job.always_speaking for job in jobs), len(live), turn_calls, rows)

    def plus(self, count: int, always_speaking: bool) -> "Census":
        """With so many more real-time calls."""
        calls, duplex_calls, live_calls, turn_calls, rows = self
        duplex_calls += count * always_speaking
        turn_calls += count * (not always_speaking)
        return Census(
            calls + count, duplex_calls, live_calls + count, turn_calls, rows + count * _rows(always_speaking)
        )


def _rows(always_speaking: bool) -> float:
    return 1 if always_speaking else SPEAKING_SHARE


class Room(NamedTuple):
    """Whether one more call can be taken, by one limit or by several."""

    fullness: float = 0.0  # from 0 with no calls, to 1 when it is full
    refusal: DuplexError | None = None

    @classmethod
    def counted(cls, used: int, limit: int, why: str | None) -> Self:
        """`why` finishes the sentence "The server is full:"."""
        if used < limit:
            return cls(used / limit)
        return cls(
            1, DuplexError("server_full", f"The server is full: {why}. Retry in {RETRY_AFTER_S:g} s.", RETRY_AFTER_S)
        )


def tightest(*rooms: Room) -> Room:
    """The first that refuses, or else the fullest."""
    return max(rooms, key=lambda room: (room.refusal is not None, room.fullness))


def room(jobs: Collection[Job], capacity: Capacity, costs: Costs, always_speaking: bool) -> Room:
    """For one more real-time call of that mode."""
    now = Census.of(jobs)
    why = _shortage(now.plus(1, always_speaking), capacity, costs)
    return Room.counted(len(jobs), len(jobs) + (0 if why else most_calls(capacity, costs, always_speaking, now)), why)


def most_calls(capacity: Capacity, costs: Costs, always_speaking: bool, now: Census = Census()) -> int:  # noqa: B008
    """How many more real-time calls of one mode would be admitted. By default, to an empty engine."""

    def too_many(count: int) -> bool:
        return _shortage(now.plus(count, always_speaking), capacity, costs) is not None

    return bisect.bisect_left(range(1, capacity.sessions + 1), True, key=too_many)


def _shortage(census: Census, capacity: Capacity, costs: Costs) -> str | None:
    calls, duplex_calls, live_calls, _, rows = census
    # `duplex` calls never leave the device. `turn` calls take turns on at least one window of it.
    on_device = (duplex_calls + (calls > duplex_calls)) * capacity.window
    in_all = capacity.pages + max(0, capacity.host_pages - SWAP_PAGES)
    if calls > capacity.sessions:
        return f"it takes {capacity.sessions} calls at once"
    if on_device > capacity.pages or calls * capacity.window > in_all:
        return "its cache memory is promised to other calls"
    if live_calls == 1:  # there is no deadline that the newcomer could break
        return None
    step_s = costs.step.seconds(costs.step_units(rows, rows * capacity.window))  # as long as they will all become
    host_s = live_calls * costs.host  # a call sends its frames whether or not they are stepped
    if step_s > STEP_LIMIT_S:
        return f"with one more call a step would take {step_s * 1000:.0f} ms of each 80 ms frame"
    if host_s + (0 if costs.asynchronous else step_s) > STEP_LIMIT_S:
        return f"with one more call the host would need {host_s * 1000:.0f} ms of each 80 ms frame"
    if costs.asynchronous and (total_s := step_s + _between_steps(census, capacity, costs)) > STEP_LIMIT_S:
        return f"with one more call its turns would take {total_s * 1000:.0f} ms of each 80 ms frame"
    return None


def _between_steps(census: Census, capacity: Capacity, costs: Costs) -> float:
    """What `turn` calls add to a GPU's frame. Most of their passes prefill, and the host cannot work during those."""
    calls = census.live_turn_calls
    prefill_s = (1 - SPEAKING_SHARE) * calls * (costs.encode.per_unit + costs.prefill.per_unit)
    parked = min(calls, max(0, census.calls - capacity.pages // capacity.window))
    restore_s = parked * costs.move.seconds(capacity.window) * FRAME_S / TURN_S
    return calls * costs.host + prefill_s + restore_s
