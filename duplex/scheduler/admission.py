"""Whether one more call can be served on time.

A `duplex` call is promised a row in every step, and its whole window. A `turn` call is promised neither. It is priced
at the length that it has, and at the chance that it is speaking.
"""

import bisect
import math
from collections.abc import Collection
from typing import NamedTuple, Self

from duplex.cache.pages import context_within, pages_for, window_pages
from duplex.errors import DuplexError
from duplex.scheduler.background import SPAN_FRAMES, room_to_grow
from duplex.scheduler.costs import FRAME_LIMIT_S, Costs
from duplex.scheduler.job import REPLY_FRAMES, Capacity, Job, Phase

SPEAKING_SHARE = 0.4  # of `turn` calls, at any moment. About as many are listening
SPREAD = 2  # standard deviations above that, for which there must be rows. Beyond them, replies queue
TWO_STEPS = 0.75  # of a frame, under the heaviest load. The rest is the host's, and the margin
USUAL_LENGTH = 0.4  # of a window, as calls of two minutes have on average. No call is priced at less
USUAL_PERSONA = 250  # frames, for where a call's own is not known yet
COPIES_A_TURN = 3  # of a parked page: it comes back, another makes way, and some pauses were not the turn's end
SWAP_PAGES = 8  # kept free, so that two calls that cannot be dropped can trade places
TURN_S = 10.0  # from one of a call's replies to the next
RETRY_AFTER_S = 5.0


class Wanted(NamedTuple):
    """A call that asks for a place."""

    always_speaking: bool  # `duplex` mode
    window_s: float | None = None
    persona_frames: int = USUAL_PERSONA
    realtime: bool = True

    def window(self, capacity: Capacity) -> int:
        return window_pages(context_within(capacity.context, self.persona_frames, self.window_s))


class Group(NamedTuple):
    calls: int = 0
    pages: int = 0  # that they are priced at, in all

    def plus(self, calls: int, pages_each: float) -> "Group":
        return Group(self.calls + calls, self.pages + round(calls * pages_each))

    @property
    def mean_pages(self) -> float:
        return self.pages / max(1, self.calls)


class Census(NamedTuple):
    """The calls that a device has, as admission counts them. Only live ones have deadlines."""

    duplex: Group = Group()
    turn: Group = Group()
    live_duplex: Group = Group()
    live_turn: Group = Group()
    replying: int = 0  # of the live `turn` calls, now

    @classmethod
    def of(cls, jobs: Collection[Job], capacity: Capacity) -> Self:
        def group(members: list[Job]) -> Group:
            usual = sum(min(job.window, usual_pages(capacity.window, capacity.may_drop)) for job in members)
            return Group(len(members), max(usual, sum(job.wanted_pages for job in members)))

        duplex, turn = [job for job in jobs if job.always_speaking], [job for job in jobs if not job.always_speaking]
        live_duplex, live_turn = [job for job in duplex if job.realtime], [job for job in turn if job.realtime]
        replying = sum(job.phase is Phase.SPEAKING for job in live_turn)
        return cls(group(duplex), group(turn), group(live_duplex), group(live_turn), replying)

    def plus(self, count: int, wanted: Wanted, capacity: Capacity) -> "Census":
        window, live = wanted.window(capacity), count * wanted.realtime
        if wanted.always_speaking:
            duplex = self.duplex.plus(count, window)
            return self._replace(duplex=duplex, live_duplex=self.live_duplex.plus(live, window))
        like_the_others = max(usual_pages(capacity.window, capacity.may_drop), self.turn.mean_pages)
        pages = min(window, like_the_others)
        return self._replace(turn=self.turn.plus(count, pages), live_turn=self.live_turn.plus(live, pages))

    @property
    def listening(self) -> float:
        return SPEAKING_SHARE * self.live_turn.calls

    @property
    def replies(self) -> float:
        """The most that are expected at once."""
        return max(self.replying, _most_of(self.live_turn.calls, SPEAKING_SHARE))


def _most_of(count: float, chance: float) -> float:
    """How many of them are at all likely to be in some state at once."""
    return min(count, count * chance + SPREAD * math.sqrt(count * chance * (1 - chance)))


def spans_for(frames: float) -> int:
    """That listeners' frames come in. About half are short ones, at a pause."""
    return math.ceil(2 * frames / SPAN_FRAMES)


def usual_pages(window: int, may_drop: bool) -> int:
    """A call that cannot be dropped must be promised all of its window."""
    return round(USUAL_LENGTH * window) if may_drop else window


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


class Load(NamedTuple):
    """All that a device's admission goes by. It is a value, so a front end can be sent it, and ask for itself."""

    capacity: Capacity
    costs: Costs
    census: Census = Census()
    overloaded: bool = False  # a reply has lately had to wait for time or memory

    def room(self, wanted: Wanted) -> Room:
        """For one more real-time call."""
        calls, why = self.census.duplex.calls + self.census.turn.calls, self._shortage(wanted, 1)
        return Room.counted(calls, calls + (0 if why else self.most_calls(wanted)), why)

    def most_calls(self, wanted: Wanted) -> int:
        """How many more such calls would be admitted."""
        counts = range(1, self.capacity.sessions + 1)
        return bisect.bisect_left(counts, True, key=lambda count: self._shortage(wanted, count) is not None)

    def serves_one(self, wanted: Wanted) -> bool:
        """Whether a lone call is on time, even at the end of its window."""
        return self.costs.step.seconds(self.costs.step_units(1, wanted.window(self.capacity))) <= FRAME_LIMIT_S

    def _shortage(self, wanted: Wanted, count: int) -> str | None:
        capacity, census = self.capacity, self.census.plus(count, wanted, self.capacity)
        duplex, turn = census.duplex, census.turn
        if duplex.calls + turn.calls > capacity.sessions:
            return f"it takes {capacity.sessions} calls at once"
        if not _has_memory(capacity, census):
            return "its cache memory is taken by other calls"
        if census.live_duplex.calls + census.live_turn.calls == 1:  # there is no deadline that the newcomer could break
            return None
        if self.overloaded:
            return "replies are already waiting for the model"
        seconds = frame_seconds(self.costs, census, census.replies, census.replies * census.live_turn.mean_pages)
        if seconds > FRAME_LIMIT_S:
            return f"with one more call a frame could take {seconds * 1000:.0f} ms of its 80"
        parked = max(0, duplex.pages + turn.pages - capacity.pages)
        if self.costs.move.seconds(COPIES_A_TURN * parked) > TURN_S / 2:
            return "its parked calls could not be brought back in time"
        return None


def _has_memory(capacity: Capacity, census: Census) -> bool:
    """Those that speak must fit on the device, and all of them on the device and the host together."""
    usual = _pages_of_replies(census, capacity.window) + room_to_grow(capacity.pages)
    longest = capacity.window if census.turn.calls else 0  # any one call must be able to speak, however long it grows
    replying = max(longest, min(usual, census.replies * capacity.window))
    parking = capacity.host_pages if capacity.may_drop else max(0, capacity.host_pages - SWAP_PAGES)
    return census.duplex.pages + max(replying, census.turn.pages - parking) <= capacity.pages


def _pages_of_replies(census: Census, window: int) -> float:
    """More calls than usual may speak at once, and they may also be the long ones."""
    calls, mean = census.live_turn.calls, census.live_turn.mean_pages
    of_lengths = mean * max(0, window - mean) / 3  # their variance, as when they are spread evenly over a window
    of_total = calls * SPEAKING_SHARE * (of_lengths + (1 - SPEAKING_SHARE) * mean**2)
    likely = min(calls * mean, calls * SPEAKING_SHARE * mean + SPREAD * math.sqrt(of_total))
    return max(likely, census.replies * mean) + census.replies * pages_for(REPLY_FRAMES)


def frame_seconds(costs: Costs, census: Census, replies: float, their_pages: float) -> float:
    """The longest that a frame takes, while so many `turn` calls are replying.

    One that arrives just after a step has begun waits that out, and then its own. The two read the weights twice. They
    have the rows that arrive in most of a frame, which of a few calls may well be all.
    """
    rows, pages = census.live_duplex.calls + replies, census.live_duplex.pages + their_pages
    share = _most_of(rows, TWO_STEPS) / max(rows, 1e-9)
    listening = _most_of(max(0, min(census.live_turn.calls - replies, census.listening)), TWO_STEPS)
    rows, pages = share * rows, share * pages + spans_for(listening) * census.live_turn.mean_pages
    piggyback = costs.piggyback_for(listening / 2)
    seconds = 2 * costs.step.seconds(costs.step_units(rows / 2, pages / 2, piggyback)) + costs.handling_seconds(rows)
    if listening and not piggyback:
        frames = max(listening, SPAN_FRAMES)
        seconds += costs.encode.seconds(frames) + costs.prefill.seconds(frames)
    if not costs.asynchronous:
        seconds += (census.live_duplex.calls + census.live_turn.calls) * costs.host
    return seconds
