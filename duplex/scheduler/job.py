"""What the scheduler knows about a call, and what it hands back."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from duplex.cache.pages import PAGE, PageTable, pages_for, window_pages
from duplex.scheduler.costs import Piggyback

REPLY_FRAMES = 64  # that a reply has pages for in advance. A usual one takes about 50


@dataclass(frozen=True)
class Capacity:
    sessions: int
    context: int  # 0 for a model with no cache
    pages: int
    host_pages: int = 0
    may_drop: bool = True  # a call's pages. Not where prefilling them again would change what the call computes

    @property
    def window(self) -> int:
        """The pages that a call can grow to."""
        return window_pages(self.context)


class Backlog(Protocol):
    """What a call's cache still lacks, as its stream reports it."""

    context: int  # positions in view
    pinned: int  # those that stay in view for the whole call
    prefix_keys: Sequence[bytes]  # one for each leading page that other calls may share

    @property
    def to_prefill(self) -> int:
        """Frames that must be in the cache before the next step."""

    def skip(self, count: int) -> None:
        """Pass over frames that the prefix cache already holds."""

    def rewind(self) -> None:
        """The cache has been emptied, so all that was in view must be prefilled again."""


class Phase(enum.Enum):
    CONNECTING = enum.auto()  # a `turn` call whose persona is being prefilled
    IDLE = enum.auto()  # nobody's turn: no work, and the first to be parked
    LISTENING = enum.auto()  # the user's turn: prefill when there is slack and room
    EXPECTING = enum.auto()  # the user has paused, so a reply is likely: catch up, and come back to the device
    SPEAKING = enum.auto()  # a `duplex` call or the agent's turn: a row in the step
    SCORING = enum.auto()  # a recording, and not a call: it gets only the time that calls leave


class Demand(NamedTuple):
    """What a conversation needs of the model now."""

    phase: Phase
    step_due: float | None = None  # the deadline of the frame that waits for a step
    to_encode: int = 0  # frames of user audio that wait for the encoder
    reply: int = 0  # counts the agent's turns, each of which needs its own reservation
    reply_frames: int = 0  # the longest that this one can run


@dataclass(eq=False)
class Job:
    """The scheduler's own record of a call."""

    backlog: Backlog | None  # None for a model with no cache
    table: PageTable
    slot: int
    always_speaking: bool  # `duplex` mode
    realtime: bool
    phase: Phase  # as demanded, except that a long pause falls back to LISTENING
    due: float  # when its background work should be done
    demand: Demand = Demand(Phase.CONNECTING)  # noqa: RUF009
    since: float = 0.0  # when its turn, or the wait between two, began
    next_frame: float = 0.0  # when the frame after the last one stepped should arrive
    flush: bool = False  # encode its audio now, without waiting for a full span
    reserved: int | None = None  # pages promised while it speaks, once they have been found. A long reply needs more
    parked: int = 0  # pages in host memory
    dropped: int = 0  # frames to prefill again, because its pages were given to other calls
    chunk: int = 1  # above 1, its frames are encoded and prefilled in whole chunks until a step needs the rest

    @property
    def to_prefill(self) -> int:
        return self.backlog.to_prefill if self.backlog else 0

    @property
    def prefix_keys(self) -> Sequence[bytes]:
        return self.backlog.prefix_keys if self.backlog else ()

    @property
    def resident(self) -> int:
        return len(self.table.pages) - self.parked

    @property
    def claim(self) -> int:
        return max(self.reserved or 0, self.resident)

    @property
    def window(self) -> int:
        return window_pages(self.table.context)

    def pages_after(self, frames: int) -> int:
        """The pages that it will have once it has caught up, and then had so many more frames."""
        table = self.table
        frames += table.length + self.demand.to_encode + self.to_prefill
        return min(self.window, max(len(table.pages), pages_for(frames) - table.skipped))

    @property
    def wanted_pages(self) -> int:
        """The device pages that it needs in order to catch up and, if it is to speak, to go on for a while."""
        if self.always_speaking:
            return self.window
        speaks = self.phase in (Phase.SPEAKING, Phase.EXPECTING)
        return self.pages_after(min(REPLY_FRAMES, self.demand.reply_frames or REPLY_FRAMES) if speaks else 0)

    @property
    def reserved_frames(self) -> float:
        """How many more frames its reserved pages have room for. A whole window slides, and so never runs out."""
        table, reserved = self.table, self.reserved or 0
        return math.inf if reserved >= window_pages(table.context) else (reserved + table.skipped) * PAGE - table.length

    @property
    def caught_up(self) -> bool:
        return not (self.parked or self.demand.to_encode or (self.backlog and self.backlog.to_prefill))

    @property
    def can_step(self) -> bool:
        return self.reserved is not None and self.caught_up


class Move(NamedTuple):
    page: int
    host_page: int
    to_host: bool


@dataclass
class Plan:
    """One pass's work, in order. The moves touch no page that the step does, so the two may overlap."""

    steps: list[Job] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    encodes: list[tuple[Job, int]] = field(default_factory=list)
    prefills: list[tuple[Job, int]] = field(default_factory=list)
    piggyback: Piggyback | None = None  # the encodes and prefills are part of the step, which has this room for them
    scoring: int = 0  # frames for the recording that is being scored: to encode if it has any left, else to score
    unblocked: bool = False  # a reservation or a shared prefix has let a call go on, with no work for the model

    @property
    def has_own_passes(self) -> bool:
        """Whether it has work for the model that comes after the step."""
        return not self.piggyback and bool(self.encodes or self.prefills or self.scoring)

    def __bool__(self) -> bool:
        return bool(self.steps or self.moves) or self.has_own_passes or self.unblocked
