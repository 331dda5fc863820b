"""Puts listeners' frames and new personas in a step's own batch, so that no other pass stands between two steps."""

from duplex.scheduler.admission import spans_for
from duplex.scheduler.background import priority, to_encode, to_prefill
from duplex.scheduler.costs import Costs
from duplex.scheduler.job import Job, Phase, Plan
from duplex.scheduler.residency import Residency

SEGMENT_FRAMES = 16  # of one call, that the encoder takes in a step


def fill_piggyback(
    plan: Plan, waiting: list[Job], residency: Residency, costs: Costs, slack: float, priced: float
) -> None:
    """Admission has `priced` each step with so many frames, so they go whatever the `slack`, and at least one span.

    The step does not wait for the plan's moves, so its spans take only pages that are free already.
    """
    waiting = sorted((job for job in waiting if job.phase is not Phase.SCORING), key=priority)
    encodes = [(job, min(count, SEGMENT_FRAMES)) for job in waiting if (count := to_encode(job, eagerly=True))]
    prefills, unclaimed = [], residency.unclaimed()
    for job in waiting:
        if to_prefill(job) and not job.parked:
            pages = max(job.claim, min(job.wanted_pages, job.claim + unclaimed) if job.reserved is None else 0)
            if pages < job.wanted_pages and job.reserved is None:  # the background will find it memory first
                unclaimed = 0
                continue
            unclaimed -= pages - job.claim
            residency.share_prefix(job, pages)
            if count := min(job.to_prefill, job.table.room(pages)):
                prefills.append((job, count))
    if not (encodes or prefills):
        return

    wanted = costs.piggyback_for(max(sum(count for _, count in work) for work in (encodes, prefills)))
    least = costs.piggyback_for(priced)
    assert wanted and least
    size = min(wanted, max([least, *(each for each in costs.piggybacks if costs.rows_seconds(each.rows) <= slack)]))
    plan.piggyback, plan.encodes = size, _first(encodes, size.heard)
    slack -= costs.rows_seconds(size.rows)
    for job, count in _first(prefills[: size.spans], size.frames):
        slack -= costs.reading_seconds(len(job.table.pages))
        if slack < 0 and len(plan.prefills) >= max(1, spans_for(priced)):
            break
        residency.grow(job, count)
        plan.prefills.append((job, count))


def _first(work: list[tuple[Job, int]], room: int) -> list[tuple[Job, int]]:
    """As many of its frames as there is room for, in order."""
    taken = []
    for job, count in work:
        if room:
            taken.append((job, min(count, room)))
            room -= taken[-1][1]
    return taken
