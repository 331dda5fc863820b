"""Plans each pass: every frame that is ready for a step, then background work in the slack."""

import math
from collections.abc import Callable, Mapping

from duplex.cache.pages import PAGE, PageTable
from duplex.scheduler.admission import RETRY_AFTER_S, Census, Load, frame_seconds, spans_for
from duplex.scheduler.background import Background, needs_background
from duplex.scheduler.costs import FRAME_LIMIT_S, MARGIN_S, Costs
from duplex.scheduler.job import Backlog, Capacity, Demand, Job, Phase, Plan
from duplex.scheduler.piggyback import fill_piggyback
from duplex.scheduler.residency import Residency

SLICE_S = 0.020  # background work in one pass beside real-time calls: a frame that arrives meanwhile waits this long
LONG_SLICE_S = 0.250  # and with no such call
LONE_SLICE_S = 1.5  # and for a recording that has the engine to itself
PATIENCE_S = 1.0  # the longest that a step without a deadline is passed over, or that a late reply is expected

# How soon after a call enters a phase its background work is due.
DUE_S = {Phase.CONNECTING: 0.5, Phase.IDLE: 1.0, Phase.LISTENING: 1.0, Phase.EXPECTING: 0.3, Phase.SPEAKING: 0.0}
DUE_S[Phase.SCORING] = math.inf


class Scheduler:
    def __init__(self, capacity: Capacity, costs: Costs, pinned: Callable[[int], int] | None = None) -> None:
        self.capacity, self.costs = capacity, costs
        self.residency = Residency(capacity, not costs.asynchronous, pinned)
        self.jobs = self.residency.jobs
        # A pass looks only at these, so calls with nothing to do cost it nothing.
        self._ready: dict[Job, float] = {}  # with a frame for the step, and its deadline
        self._waiting: list[Job] = []  # for background work
        self._speakers: set[Job] = set()  # real-time `turn` calls whose replies have been given a row
        self._background = Background(self.residency, costs)
        self._census: Census | None = None
        self._now, self._overloaded_until, self._stepped_at = 0.0, -math.inf, -math.inf

    def load(self) -> Load:
        """Reads a copy, so any thread may ask."""
        census = Census.of(list(self.jobs), self.capacity)
        return Load(self.capacity, self.costs.under_load(), census, self._now < self._overloaded_until)

    @property
    def census(self) -> Census:
        """As of the last call to come or go, which is close enough for planning."""
        self._census = self._census or Census.of(self.jobs, self.capacity)
        return self._census

    @property
    def has_speakers(self) -> bool:
        return any(job.reserved is not None for job in self.jobs)

    @property
    def queued_replies(self) -> int:
        """Those that are waiting for a row or for memory. Any thread may ask."""
        return sum(job.reserved is None or not self._has_row(job) for job in list(self._ready))

    def free_slot(self) -> int:
        return min(set(range(1, self.capacity.sessions + 1)) - {job.slot for job in self.jobs})

    def add(self, backlog: Backlog | None, slot: int, always_speaking: bool, realtime: bool, now: float) -> Job:
        phase = Phase.SPEAKING if always_speaking else Phase.CONNECTING
        table = PageTable(backlog.context, backlog.pinned) if backlog else PageTable(0)
        self.jobs.append(Job(backlog, table, slot, always_speaking, realtime, phase, now + DUE_S[Phase.CONNECTING]))
        self.jobs[-1].chunk, self._census = self.costs.prefill.chunk, None
        return self.jobs[-1]

    def remove(self, job: Job) -> None:
        self.residency.release(job)
        self.jobs.remove(job)
        self._census = None
        self._ready.pop(job, None)
        self._speakers.discard(job)
        self._waiting = [other for other in self._waiting if other is not job]

    def reset(self, job: Job, now: float) -> None:
        """The job's stream has restarted, and needs an empty cache."""
        self.residency.release(job)
        job.due = now
        if job.backlog:
            job.table.context, job.table.pinned = job.backlog.context, job.backlog.pinned
        if job.reserved is not None:
            job.reserved = min(job.reserved, job.window)
        if not job.always_speaking:
            job.reserved = None
            self._speakers.discard(job)

    def _update(self, job: Job, demand: Demand, now: float) -> None:
        before, job.demand = job.demand, demand
        same_reply = (demand.reply, demand.reply_frames) == (before.reply, before.reply_frames)
        same_turn = same_reply and demand.phase is before.phase
        if same_turn or job.always_speaking:  # a `duplex` call keeps its row whoever speaks
            return
        keeps_place = job.phase is Phase.EXPECTING and demand.phase is Phase.SPEAKING
        job.due = min(job.due, now) if keeps_place else now + DUE_S[demand.phase]
        if {job.phase, demand.phase} != {Phase.LISTENING, Phase.EXPECTING}:
            job.since = now
        job.phase, job.reserved, job.flush = demand.phase, None, demand.phase is Phase.EXPECTING
        self._speakers.discard(job)

    def plan(self, demands: Mapping[Job, Demand], now: float) -> Plan:
        """A job that is not in `demands` wants what it wanted before."""
        self._now = now
        for job, demand in demands.items():
            self._update(job, demand, now)
            if demand.step_due is None:
                self._ready.pop(job, None)
            else:
                self._ready[job] = demand.step_due
            if job.reserved is not None and job.reserved_frames < 1:
                job.reserved = None  # its reply has outrun its pages, and must wait for more
        self._waiting = [job for job in dict.fromkeys([*self._waiting, *demands]) if self._still_waits(job, now)]

        plan = Plan(self._choose_rows(now))
        for job in plan.steps:
            if job.table.length % PAGE == 0:  # the page before is full
                self.residency.grow(job, 1)
            job.next_frame = self._ready.pop(job)
        self._stepped_at = now if plan.steps else self._stepped_at
        if any(self._is_held_up(job) and now > job.due + PATIENCE_S for job in self._ready):
            self._overloaded_until = now + RETRY_AFTER_S
        if self._waiting:
            self._fill_slack(plan, now)
        return plan

    def _still_waits(self, job: Job, now: float) -> bool:
        if job.phase is Phase.EXPECTING and now > job.due + PATIENCE_S:
            job.phase = Phase.LISTENING
        return needs_background(job, eagerly=bool(self.costs.piggybacks))

    def _is_held_up(self, job: Job) -> bool:
        """Whether a live reply waits for a row or for memory, and not for its own work."""
        return (
            job.realtime
            and not job.always_speaking
            and (job.reserved is None or (job.caught_up and job not in self._speakers))
        )

    def _live(self) -> list[Job]:
        return [job for job in self.jobs if job.realtime and job.can_step and self._has_row(job)]

    def _has_row(self, job: Job) -> bool:
        return job.always_speaking or not job.realtime or job in self._speakers

    def _start_replies(self, queued: list[Job], now: float) -> None:
        """Admission expects only some calls to speak at once. Beyond what a frame has time for, replies queue."""
        # A call that has stopped sending frames, as when its caller is away, must not keep others waiting.
        self._speakers = {job for job in self._speakers if job in self._ready or now < job.next_frame + PATIENCE_S}
        census = self.census
        replies, pages = len(self._speakers), sum(job.claim for job in self._speakers)
        for job in sorted(queued, key=lambda job: job.due):
            replies, pages = replies + 1, pages + job.claim
            if replies > 1 and frame_seconds(self.costs, census, replies, pages) > FRAME_LIMIT_S + MARGIN_S / 2:
                return
            self._speakers.add(job)

    def _budget(self, live: list[Job]) -> float:
        """A frame that arrives just as this pass begins must wait it out, and still make its own step in time."""
        costs, listening = self.costs, self.census.listening / 2
        pages: float = sum(len(job.table.pages) for job in live)
        if costs.piggybacks:
            pages += spans_for(listening) * self.census.live_turn.mean_pages
        units = costs.step_units(len(live), pages, costs.piggyback_for(listening))
        return FRAME_LIMIT_S - costs.step.seconds(units) - costs.handling_seconds(len(live)) if live else math.inf

    def _choose_rows(self, now: float) -> list[Job]:
        """Every real-time frame that has a row, and as many others as the budget allows, longest waiting first."""
        ready = {job: due for job, due in self._ready.items() if job.can_step}
        if queued := [job for job in ready if not self._has_row(job)]:
            self._start_replies(queued, now)
            ready = {job: due for job, due in ready.items() if self._has_row(job)}
        rows = [job for job in ready if job.realtime]
        if len(rows) == len(ready):
            return rows
        budget = min([self._budget(self._live()), *(ready[job] - MARGIN_S - now for job in rows)])
        for job in sorted((job for job in ready if not job.realtime), key=ready.__getitem__):
            starving = now > ready[job] + PATIENCE_S and all(row.realtime for row in rows)
            if starving or self._step_seconds([*rows, job]) <= budget:
                rows.append(job)
        return rows

    def _fill_slack(self, plan: Plan, now: float) -> None:
        undisturbed = {job for job in self.jobs if job.realtime} <= set(self._waiting)
        longest = max(LONG_SLICE_S if undisturbed else SLICE_S, 2 * self.costs.prefill.seconds(1))
        if any(job.phase is Phase.SCORING for job in self._waiting):
            least = max(self.costs.score.seconds(1), self.costs.encode.seconds(1))  # nearly all of it is a fixed cost
            longest = max(longest, 2 * least) if len(self.jobs) > 1 else max(LONE_SLICE_S, 8 * least)
        stepping, live = self._step_seconds(plan.steps), self._live()
        # Only frames that arrive during this pass will be in the next step.
        piggybacks = bool(self.costs.piggybacks and live and now < self._stepped_at + PATIENCE_S)
        horizon = now + stepping + (SLICE_S if piggybacks else longest)
        arriving = [job for job in live if job.next_frame <= horizon] or live[:1]
        handling = self.costs.handling_seconds(len(plan.steps))
        slack = min(self._budget(arriving) - stepping - handling, longest)
        if piggybacks and plan.steps:
            due = min((job.next_frame for job in plan.steps if job.realtime), default=math.inf)
            slack = min(slack, due - MARGIN_S - now - stepping - handling)
            fill_piggyback(plan, self._waiting, self.residency, self.costs, slack, self.census.listening / 2)
            longer = self.costs.step.seconds(self.step_units(plan))
            slack, stepping = slack - (longer - stepping), longer
        hidden = max(0, stepping - handling) if self.costs.asynchronous else 0
        self._background.fill(plan, self._waiting, slack, hidden, now, piggybacks)
        for job, count in plan.encodes:
            job.flush &= count < job.demand.to_encode
        plan.unblocked = not all(self._still_waits(job, now) for job in self._waiting)
        self._waiting += self._background.displaced

    def step_units(self, plan: Plan) -> float:
        readers = [*plan.steps, *(job for job, _ in plan.prefills)] if plan.piggyback else plan.steps
        return self.costs.step_units(len(plan.steps), sum(len(job.table.pages) for job in readers), plan.piggyback)

    def _step_seconds(self, rows: list[Job]) -> float:
        return self.costs.step.seconds(self.step_units(Plan(rows)))

    def prefilled(self, job: Job, count: int) -> None:
        """The plan's span for this job has run."""
        if job.table.length - count < len(job.prefix_keys) * PAGE:
            self.residency.publish_prefix(job)
        self.residency.slide(job)
        job.dropped = min(job.dropped, job.to_prefill)
