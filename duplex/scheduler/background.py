"""Fills a pass's slack with encoding, parking, restoring, prefill and scoring, earliest deadline first."""

from duplex.cache.pages import PAGE, pages_for
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import REPLY_FRAMES, Job, Phase, Plan
from duplex.scheduler.residency import Residency

SPAN_FRAMES = 8  # a user's frames gather to this many, since a span costs little more than one frame
MAX_UNITS = 512  # of one kind of work in a pass
LONG_BACKLOG = 750  # frames that may wait as codes before their call claims device memory to catch up
STARVED_S = 0.25  # after this long without slack, work of a kind gets a ration anyway
RATION = 16
PARKING_ORDER = (Phase.SCORING, Phase.IDLE, Phase.LISTENING, Phase.CONNECTING, Phase.EXPECTING, Phase.SPEAKING)


def room_to_grow(device_pages: int) -> int:
    """Pages that are kept from new replies, for those that run long: a minute for one, and more on a large device."""
    return pages_for(750) + device_pages // 16


def _must_catch_up(job: Job) -> bool:
    return job.always_speaking or job.phase is Phase.CONNECTING or job.demand.step_due is not None


def to_encode(job: Job, eagerly: bool = False) -> int:
    """Rounding depends on where a chunk ends. With `batch_invariant` the call alone decides that, never the slack.

    `eagerly` is for where a short span is cheap: once the user has paused, nothing is then left to hold up the reply.
    """
    frames = job.demand.to_encode
    if job.chunk > 1:
        return frames if _must_catch_up(job) else frames - frames % job.chunk
    gathering = (job.phase is Phase.LISTENING or (job.phase is Phase.EXPECTING and not eagerly)) and not job.flush
    return 0 if gathering and frames < SPAN_FRAMES else frames


def to_prefill(job: Job, encoded: int = 0) -> int:
    """`encoded` more frames will be ready in this pass. A call that was dropped stays so until its next turn."""
    stays_dropped = job.dropped and job.phase is Phase.IDLE and job.to_prefill - job.dropped < LONG_BACKLOG
    frames = 0 if stays_dropped else job.to_prefill + encoded
    if _must_catch_up(job) and encoded == job.demand.to_encode:
        return frames
    return max(0, frames - (job.table.length + frames) % job.chunk)


def _is_urgent(job: Job) -> bool:
    """Whether someone is waiting on its work. Then it goes first, and other calls may be parked for it."""
    if job.phase in (Phase.IDLE, Phase.LISTENING):
        return job.to_prefill - job.dropped >= LONG_BACKLOG and bool(to_prefill(job))
    return job.phase is not Phase.SCORING


def priority(job: Job) -> tuple[bool, bool, float]:
    """Earliest deadline first, but EXPECTING calls rank below SPEAKING ones."""
    return not _is_urgent(job), job.phase is Phase.EXPECTING, job.due


def _may_park(job: Job, other: Job) -> bool:
    if _is_urgent(job):
        return priority(other) >= priority(job)
    return other.phase is Phase.IDLE and not _is_urgent(other)


def needs_background(job: Job, eagerly: bool = False) -> bool:
    if job.phase is Phase.SCORING:
        return not job.caught_up
    if job.phase is Phase.SPEAKING:
        return not job.can_step or (job.reserved_frames < REPLY_FRAMES // 2 and job.wanted_pages > job.claim)
    return bool(to_encode(job, eagerly) or to_prefill(job) or (job.parked and job.phase is Phase.EXPECTING))


class Meter:
    """Spends one pass's slack on one kind of work, whose fixed cost is paid once."""

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.units = 0
        self._denied_since: float | None = None

    @property
    def seconds(self) -> float:
        return self.cost.seconds(self.units)

    def grant(self, wanted: int, slack: float, now: float, rationed: bool) -> int:
        most = min(MAX_UNITS, self.cost.units_within(slack + self.seconds))
        if rationed and wanted > 0 and most == self.units == 0:
            self._denied_since = now if self._denied_since is None else self._denied_since
            most = RATION if now - self._denied_since >= STARVED_S else 0
        granted = max(0, min(wanted, most - self.units))
        if granted:
            self._denied_since = None
        self.units += granted
        return granted


class Background:
    def __init__(self, residency: Residency, costs: Costs) -> None:
        self._jobs, self._residency, self._costs = residency.jobs, residency, costs
        self._meters = self._encode, self._move, self._prefill = (
            Meter(costs.encode),
            Meter(costs.move),
            Meter(costs.prefill),
        )
        self._slack = self._hidden = self._now = 0.0
        self._rationed, self._unclaimed = True, 0
        self.displaced: list[Job] = []  # by the latest plan

    def fill(self, plan: Plan, waiting: list[Job], slack: float, hidden: float, now: float, piggybacks: bool) -> None:
        """The first `hidden` seconds of copying cost nothing: they run beside the step.

        While live calls' steps have `piggybacks`, frames cannot starve, and get no pass of their own after a step.
        """
        self._slack, self._hidden, self._now, self._rationed = max(0, slack), hidden, now, not piggybacks
        for meter in self._meters:
            meter.units = 0
        self.displaced, self._unclaimed = [], self._residency.unclaimed()
        own_passes = not (piggybacks and plan.steps)
        blocked = False  # an earlier deadline is short of memory, so later ones get none
        in_progress: set[bytes] = set()
        for job in sorted(waiting, key=priority):
            claimed = job.claim
            if job.phase is not Phase.SCORING:
                encoded = self._plan_encoding(plan, job) if own_passes else 0
                pages, short = self._find_pages(plan, job, blocked)
                blocked |= short
                if self._restore(plan, job, pages) and own_passes:
                    self._plan_prefill(plan, job, encoded, pages, in_progress)
            elif not plan.piggyback:
                self._plan_scoring(plan, job, blocked)
            self._unclaimed -= job.claim - claimed

    def _left(self, for_copying: bool = False) -> float:
        copying = self._move.seconds - self._hidden
        spent = self._encode.seconds + self._prefill.seconds + (copying if for_copying else max(0, copying))
        return self._slack - spent

    def _grant(self, meter: Meter, wanted: int, besides_s: float = 0.0) -> int:
        """`besides_s` is what this work costs apart from its units."""
        copies = meter is self._move
        granted = meter.grant(wanted, self._left(copies) - besides_s, self._now, self._rationed or copies)
        self._slack -= besides_s if granted else 0
        return granted

    def _restore(self, plan: Plan, job: Job, pages: int) -> bool:
        """Returns whether all of its pages will be on the device."""
        if job.parked:
            count = self._grant(self._move, min(job.parked, pages - job.resident))
            plan.moves += self._residency.restore(job, count)
        return not job.parked

    def _grant_frames(self, meter: Meter, wanted: int, position: int = 0, besides_s: float = 0.0) -> int:
        """Each chunk that the frames from `position` on touch is paid for whole."""
        before = position % meter.cost.chunk
        granted = self._grant(meter, int(meter.cost.in_whole_chunks(before + wanted)), besides_s) if wanted > 0 else 0
        return max(0, min(wanted, granted - before))

    def _plan_encoding(self, plan: Plan, job: Job) -> int:
        count = self._grant_frames(self._encode, to_encode(job))
        if count:
            plan.encodes.append((job, count))
        return count

    def _find_pages(self, plan: Plan, job: Job, blocked: bool) -> tuple[int, bool]:
        """How many device pages the job may hold in this pass, and whether it is still short of them."""
        wanted, speaks = job.wanted_pages, job.phase is Phase.SPEAKING
        if wanted <= job.claim and not (speaks and job.reserved is None):
            return job.claim, False
        if speaks and job.reserved is None and not self._may_reply(job):
            return 0, True
        available = job.claim + (0 if blocked else self._unclaimed)
        if available < wanted and not blocked and (_is_urgent(job) or job.dropped or job.phase is Phase.SCORING):
            self._make_room(plan, job, wanted - available)
            available = job.claim + self._unclaimed
        if available < wanted:
            return (available, True) if _is_urgent(job) else (0, False)
        if speaks:
            job.reserved = wanted
        return wanted, False

    def _may_reply(self, job: Job) -> bool:
        """Running replies cannot be parked, so they must leave room for one another to run long.

        Few do, so on a large device they share that room. If it runs out after all, the latest reply pauses.
        """
        others, size = [other for other in self._jobs if other.reserved is not None], self._residency.pool.size
        speakers, held = [job, *others], job.wanted_pages + sum(other.claim for other in others)
        if job.always_speaking or held + room_to_grow(size) <= size:
            return True
        longest = (
            each.window if each.always_speaking else each.pages_after(each.demand.reply_frames) for each in speakers
        )
        return sum(longest) <= size

    def _make_room(self, plan: Plan, job: Job, count: int) -> None:
        """Park other calls' pages or, once the host is full too, drop them."""
        residency, busy = self._residency, {job, *(other for other, _ in (*plan.prefills, *plan.encodes))}
        victims = [
            other
            for other in self._jobs
            if other.resident and other.reserved is None and other not in busy and _may_park(job, other)
        ]
        # Among calls in one phase, whichever began its turn last is likely to be needed last.
        for victim in sorted(victims, key=lambda other: (PARKING_ORDER.index(other.phase), -other.since)):
            resident, copies = victim.resident, self._grant(self._move, residency.copies_to_park(victim, count))
            plan.moves += residency.park(victim, count, copies)
            self.displaced.append(victim)
            is_stuck = resident - victim.resident < min(count, resident) and residency.host_is_full
            has_tape = victim.phase is not Phase.SCORING
            if is_stuck and has_tape and residency.may_drop:
                residency.drop(victim)
            freed = resident - victim.resident
            self._unclaimed, count = self._unclaimed + freed, count - freed
            if count <= 0:
                return

    def _plan_prefill(self, plan: Plan, job: Job, encoded: int, pages: int, in_progress: set[bytes]) -> None:
        self._residency.share_prefix(job, pages)
        table, keys = job.table, job.prefix_keys
        page = table.length // PAGE
        if page < len(keys) and table.length % PAGE == 0 and keys[page] in in_progress:
            return  # another call is computing this page now, and will share it
        wanted, reading_s = (
            min(to_prefill(job, encoded), table.room(pages)),
            self._costs.reading_seconds(len(table.pages)),
        )
        if count := self._grant_frames(self._prefill, wanted, table.length, reading_s):
            self._residency.grow(job, count)
            plan.prefills.append((job, count))
            in_progress.update(keys[page : (table.length + count) // PAGE])

    def _plan_scoring(self, plan: Plan, job: Job, blocked: bool) -> None:
        """It comes last, and gets no ration: a recording waits for as long as calls leave no slack."""
        if job.demand.to_encode:
            plan.scoring = min(job.demand.to_encode, MAX_UNITS, self._costs.encode.units_within(self._left()))
            return
        pages, _ = self._find_pages(plan, job, blocked)
        if pages and self._residency.host_is_full:  # it could not be parked, so it must be able to finish
            job.reserved = pages
        if self._restore(plan, job, pages) and pages:
            self._residency.share_prefix(job, pages)
            affordable = self._costs.score.units_within(self._left())
            plan.scoring = min(job.to_prefill, job.table.room(pages), MAX_UNITS, affordable)
            self._residency.grow(job, plan.scoring)
