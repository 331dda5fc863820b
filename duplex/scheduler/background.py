"""Fills a pass's slack with encoding, parking, restoring, prefill and scoring, earliest deadline first."""

from duplex.cache.pages import PAGE
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Job, Phase, Plan
from duplex.scheduler.residency import Residency

SPAN_FRAMES = 8  # a user's frames gather to this many, since a span costs little more than one frame
MAX_UNITS = 512  # of one kind of work in a pass
LONG_BACKLOG = 750  # frames that may wait as codes before their call claims device memory to catch up
STARVED_S = 0.25  # after this long without slack, work of a kind gets a ration anyway
RATION = 16
PARKING_ORDER = (Phase.SCORING, Phase.IDLE, Phase.LISTENING, Phase.CONNECTING, Phase.EXPECTING, Phase.SPEAKING)


def _must_catch_up(job: Job) -> bool:
    return job.always_speaking or job.phase is Phase.CONNECTING or job.demand.step_due is not None


def _to_encode(job: Job) -> int:
    """Rounding depends on where a chunk ends. With `batch_invariant` the call alone decides that, never the slack."""
    frames = job.demand.to_encode
    if job.chunk > 1:
        return frames if _must_catch_up(job) else frames - frames % job.chunk
    gathering = job.phase in (Phase.LISTENING, Phase.EXPECTING) and not job.flush
    return 0 if gathering and frames < SPAN_FRAMES else frames


def _to_prefill(job: Job, encoded: int = 0) -> int:
    """`encoded` more frames will be ready in this pass."""
    frames = job.to_prefill + encoded
    if _must_catch_up(job) and encoded == job.demand.to_encode:
        return frames
    return max(0, frames - (job.table.length + frames) % job.chunk)


def _is_urgent(job: Job) -> bool:
    """Whether someone is waiting on its work. Then it goes first, and other calls may be parked for it."""
    if job.phase in (Phase.IDLE, Phase.LISTENING):
        return job.to_prefill >= LONG_BACKLOG
    return job.phase is not Phase.SCORING


def _priority(job: Job) -> tuple[bool, bool, float]:
    """Earliest deadline first, but EXPECTING calls rank below SPEAKING ones."""
    return not _is_urgent(job), job.phase is Phase.EXPECTING, job.due


def _may_park(job: Job, other: Job) -> bool:
    if job.phase is Phase.SCORING:
        return other.phase is Phase.IDLE and not _is_urgent(other)
    return _is_urgent(job) and _priority(other) >= _priority(job)


def needs_background(job: Job) -> bool:
    if job.phase is Phase.SCORING:
        return not job.caught_up
    if job.phase is Phase.SPEAKING:
        return not job.can_step
    return bool(_to_encode(job) or _to_prefill(job) or (job.parked and job.phase is Phase.EXPECTING))


class Meter:
    """Spends one pass's slack on one kind of work, whose fixed cost is paid once."""

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.units = 0
        self._denied_since: float | None = None

    @property
    def seconds(self) -> float:
        return self.cost.seconds(self.units)

    def grant(self, wanted: int, slack: float, now: float) -> int:
        most = min(MAX_UNITS, self.cost.units_within(slack + self.seconds))
        if wanted > 0 and most == self.units == 0:
            self._denied_since = now if self._denied_since is None else self._denied_since
            most = RATION if now - self._denied_since >= STARVED_S else 0
        granted = max(0, min(wanted, most - self.units))
        if granted:
            self._denied_since = None
        self.units += granted
        return granted


class Background:
    def __init__(self, jobs: list[Job], residency: Residency, costs: Costs) -> None:
        self._jobs, self._residency, self._costs = jobs, residency, costs
        self._meters = self._encode, self._move, self._prefill = (
            Meter(costs.encode),
            Meter(costs.move),
            Meter(costs.prefill),
        )
        self._slack = self._hidden = self._now = 0.0

    def fill(self, plan: Plan, waiting: list[Job], slack: float, hidden: float, now: float) -> None:
        """The first `hidden` seconds of copying cost nothing: they run beside the step."""
        self._slack, self._hidden, self._now = max(0, slack), hidden, now
        for meter in self._meters:
            meter.units = 0
        blocked = False  # an earlier deadline is short of memory, so later ones get none
        in_progress: set[bytes] = set()
        for job in sorted(waiting, key=_priority):
            if job.phase is Phase.SCORING:
                self._plan_scoring(plan, job, blocked)
                continue
            encoded = self._plan_encoding(plan, job)
            pages, short = self._find_pages(plan, job, blocked)
            blocked |= short
            if self._restore(plan, job, pages):
                self._plan_prefill(plan, job, encoded, pages, in_progress)

    def _left(self, for_copying: bool = False) -> float:
        copying = self._move.seconds - self._hidden
        return (
            self._slack - self._encode.seconds - self._prefill.seconds - (copying if for_copying else max(0, copying))
        )

    def _grant(self, meter: Meter, wanted: int) -> int:
        return meter.grant(wanted, self._left(meter is self._move), self._now)

    def _restore(self, plan: Plan, job: Job, pages: int) -> bool:
        """Returns whether all of its pages will be on the device."""
        plan.moves += self._residency.restore(job, self._grant(self._move, min(job.parked, pages - job.resident)))
        return not job.parked

    def _grant_frames(self, meter: Meter, wanted: int, position: int = 0) -> int:
        """Each chunk that the frames from `position` on touch is paid for whole."""
        before = position % meter.cost.chunk
        granted = self._grant(meter, int(meter.cost.in_whole_chunks(before + wanted))) if wanted > 0 else 0
        return max(0, min(wanted, granted - before))

    def _plan_encoding(self, plan: Plan, job: Job) -> int:
        count = self._grant_frames(self._encode, _to_encode(job))
        if count:
            plan.encodes.append((job, count))
        job.flush &= count < job.demand.to_encode
        return count

    def _find_pages(self, plan: Plan, job: Job, blocked: bool) -> tuple[int, bool]:
        """How many device pages the job may hold in this pass, and whether it is still short of them."""
        if job.reserved is not None:
            return job.reserved, False
        wanted = job.wanted_pages
        available = job.resident + (0 if blocked else self._residency.unclaimed(self._jobs))
        if available < wanted and not blocked and (_is_urgent(job) or job.phase is Phase.SCORING):
            self._park_for(plan, job, wanted - available)
            available = job.resident + self._residency.unclaimed(self._jobs)
        if available < wanted:
            return (available, True) if _is_urgent(job) else (0, False)
        if job.phase is Phase.SPEAKING:
            job.reserved = wanted  # from here until its turn ends, nothing can hold it up
        return wanted, False

    def _park_for(self, plan: Plan, job: Job, count: int) -> None:
        busy = {job, *(other for other, _ in plan.prefills)}
        victims = [
            other for other in self._jobs if other.reserved is None and other not in busy and _may_park(job, other)
        ]
        # Among calls in one phase, whichever entered it last is likely to be needed last.
        for victim in sorted(victims, key=lambda other: (PARKING_ORDER.index(other.phase), -other.due)):
            if count and victim.resident:
                copies, resident = (
                    self._grant(self._move, self._residency.copies_to_park(victim, count)),
                    victim.resident,
                )
                plan.moves += self._residency.park(victim, count, copies)
                count -= resident - victim.resident

    def _plan_prefill(self, plan: Plan, job: Job, encoded: int, pages: int, in_progress: set[bytes]) -> None:
        self._residency.share_prefix(job, pages)
        table, keys = job.table, job.prefix_keys
        page = table.length // PAGE
        if page < len(keys) and table.length % PAGE == 0 and keys[page] in in_progress:
            return  # another call is computing this page now, and will share it
        count = self._grant_frames(self._prefill, min(_to_prefill(job, encoded), table.room(pages)), table.length)
        if count:
            self._residency.grow(job, count)
            plan.prefills.append((job, count))
            in_progress.update(keys[page : (table.length + count) // PAGE])

    def _plan_scoring(self, plan: Plan, job: Job, blocked: bool) -> None:
        """It comes last, and gets no ration: a recording waits for as long as calls leave no slack."""
        if job.demand.to_encode:
            plan.scoring = min(job.demand.to_encode, MAX_UNITS, self._costs.encode.units_within(self._left()))
            return
        pages, _ = self._find_pages(plan, job, blocked)
        if self._restore(plan, job, pages) and pages:
            self._residency.share_prefix(job, pages)
            affordable = self._costs.score.units_within(self._left())
            plan.scoring = min(job.to_prefill, job.table.room(pages), MAX_UNITS, affordable)
            self._residency.grow(job, plan.scoring)
