"""Plans each pass: every frame that is ready for a step, then background work in the slack."""

import math

from duplex.cache.pages import PAGE, PageTable
from duplex.errors import DuplexError
from duplex.frames import FRAME_S
from duplex.scheduler import admission
from duplex.scheduler.background import Background, needs_background
from duplex.scheduler.costs import Costs
from duplex.scheduler.job import Backlog, Capacity, Job, Phase, Plan
from duplex.scheduler.residency import Residency
from duplex.turns.table import Cue

MARGIN_S = 0.010  # of each frame, left for everything that is not the model
SLICE_S = 0.020  # background work in one pass beside real-time calls: a frame that arrives meanwhile waits this long
LONG_SLICE_S = 0.250  # and with no such call
CONNECT_WITHIN_S = 0.5
PATIENCE_S = 1.0  # the longest that a step without a deadline is passed over, or that a late reply is expected

# What each cue makes of a `turn` call, and how soon after it the call's background work is due.
PHASES = {
    Cue.USER_SPEAKING: (Phase.LISTENING, 1.0),
    Cue.USER_PAUSED: (Phase.EXPECTING, 0.3),
    Cue.REPLY_WANTED: (Phase.SPEAKING, 0.0),
    Cue.FLOOR_FREE: (Phase.IDLE, 1.0),
}


class Scheduler:
    def __init__(self, capacity: Capacity, costs: Costs) -> None:
        self.capacity, self.costs = capacity, costs
        self.residency = Residency(capacity)
        self.jobs: list[Job] = []
        self._background = Background(self.jobs, self.residency, costs)

    def refusal(self, always_speaking: bool) -> DuplexError | None:
        """Why a new call would be refused now. Reads a snapshot, so any thread may ask."""
        return admission.refusal(list(self.jobs), self.capacity, self.costs, always_speaking)

    def free_slot(self) -> int:
        return min(set(range(1, self.capacity.sessions + 1)) - {job.slot for job in self.jobs})

    def add(self, backlog: Backlog, slot: int, always_speaking: bool, realtime: bool, now: float) -> Job:
        phase = Phase.SPEAKING if always_speaking else Phase.CONNECTING
        table = PageTable(self.capacity.context, backlog.pinned)
        self.jobs.append(Job(backlog, table, slot, always_speaking, realtime, phase, now + CONNECT_WITHIN_S))
        return self.jobs[-1]

    def remove(self, job: Job) -> None:
        self.residency.release(job)
        self.jobs.remove(job)

    def reset(self, job: Job, now: float) -> None:
        """The job's stream has restarted, and needs an empty cache."""
        self.residency.release(job)
        job.table.pinned, job.due = job.backlog.pinned, now
        if not job.always_speaking:
            job.reserved = None

    def notify(self, job: Job, cue: Cue, now: float) -> None:
        """Take a boundary from the job's turn machine. A `duplex` call keeps its row whoever speaks."""
        if job.always_speaking:
            return
        phase, within = PHASES[cue]
        keeps_place = job.phase is Phase.EXPECTING and phase is Phase.SPEAKING
        job.due = min(job.due, now) if keeps_place else now + within
        job.phase, job.reserved, job.flush = phase, None, phase is Phase.EXPECTING

    def plan(self, now: float) -> Plan:
        for job in self.jobs:
            if job.phase is Phase.EXPECTING and now > job.due + PATIENCE_S:
                job.phase = Phase.LISTENING
        waiting = [job for job in self.jobs if needs_background(job)]
        live = [job for job in self.jobs if job.realtime and job.can_step]

        # A frame that arrives just as this pass begins must wait it out, and still make its own step in time.
        budget = FRAME_S - MARGIN_S - self._step_seconds(live) if live else math.inf
        plan = Plan(self._choose_rows(budget, now))
        for job in plan.steps:
            self.residency.grow(job, 1)
            job.next_frame = job.step_due or now
        if waiting:
            undisturbed = all(job in waiting for job in self.jobs if job.realtime)
            longest = max(LONG_SLICE_S if undisturbed else SLICE_S, 2 * self.costs.prefill.seconds(1))
            stepping = self._step_seconds(plan.steps)
            hidden = stepping if self.costs.moves_beside_step else 0
            if live:  # only frames that arrive during this pass will be in the next step
                arriving = [job for job in live if job.next_frame <= now + stepping + longest]
                budget = FRAME_S - MARGIN_S - self._step_seconds(arriving or live[:1])
            self._background.fill(plan, waiting, min(budget - stepping, longest), hidden, now)
        return plan

    def _choose_rows(self, budget: float, now: float) -> list[Job]:
        """Every real-time frame, and as many others as the budget allows, longest waiting first."""
        ready = [(job.step_due, job) for job in self.jobs if job.step_due is not None and job.can_step]
        rows = [job for _, job in ready if job.realtime]
        budget = min([budget, *(due - MARGIN_S - now for due, job in ready if job.realtime)])
        for due, job in sorted((pair for pair in ready if not pair[1].realtime), key=lambda pair: pair[0]):
            starving = now > due + PATIENCE_S and all(row.realtime for row in rows)
            if starving or self._step_seconds([*rows, job]) <= budget:
                rows.append(job)
        return rows

    def step_units(self, rows: list[Job]) -> float:
        return self.costs.step_units(len(rows), sum(len(job.table.pages) for job in rows))

    def _step_seconds(self, rows: list[Job]) -> float:
        return self.costs.step.seconds(self.step_units(rows))

    def prefilled(self, job: Job, count: int) -> None:
        """The plan's span for this job has run."""
        if job.table.length - count < len(job.backlog.prefix_keys) * PAGE:
            self.residency.publish_prefix(job)
        self.residency.slide(job)
