"""The core: it has the model and the scheduler, and runs the scheduler's plans one pass at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from duplex.core.messages import Close, Failed, FromCore, Open, Report, StepResult, ToCore
from duplex.core.scoring import ScoringQueue
from duplex.core.seat import Seat
from duplex.core.stats import CoreSnapshot, CoreStats
from duplex.errors import call_failed
from duplex.frames import Pcm
from duplex.models.base import Model, Output, PagedModel, Span
from duplex.scheduler.admission import Room, Wanted
from duplex.scheduler.job import Demand, Job, Plan
from duplex.scheduler.measure import Clock
from duplex.scheduler.scheduler import Scheduler
from duplex.system.failures import log_failure

EARLY = 0.8  # of a step's expected time
NOTICEABLE_S = 0.001
STUCK_S = 30.0


def stuck_after_s(model: Model[Any]) -> float:
    """For one pass. It is longer on a machine that needs over a second for a step."""
    return STUCK_S * max(1, model.costs.step.seconds(model.capacity.sessions))


@dataclass
class Batch:
    """A plan, from the start of its step until its work is done."""

    plan: Plan
    seats: list[Seat]
    started: float
    units: float = 0.0
    moves_from: float | None = None
    wait: Callable[[], list[Output | Exception]] | None = None
    wait_from: float = 0.0  # until then the host has better things to do


class Core:
    """Call `receive` and `run_pass` in turn, on one thread. It answers through `send`. Turns reach it as demands."""

    def __init__(self, model: Model[Any], clock: Clock, cpu: Clock, send: Callable[[list[FromCore]], object]) -> None:
        self.model, self._clock, self._send = model, clock, send
        self._cpu, self._steps_here = cpu, isinstance(model, PagedModel) and not model.costs.asynchronous
        pinned = model.pinned_pages if isinstance(model, PagedModel) else None
        self.scheduler = Scheduler(model.capacity, model.costs, pinned)
        self.scoring = ScoringQueue(model, self.scheduler)
        self.stats = CoreStats()
        self.seats: dict[str, Seat] = {}
        self._seat_of: dict[Job, Seat] = {}
        self._demands: dict[Job, Demand] = {}  # those that have changed since the last plan
        self._batch: Batch | None = None  # on the device now
        self._busy: set[Job] = set()  # in its plan, so their streams must not change
        self._deferred: list[ToCore] = []  # for those jobs
        self._watched: dict[Seat, Report | None] = {}  # each has a front end that waits for its report to change
        self._reports: list[FromCore] = []
        self._launch_first = False  # the device is idle, so reports wait until it has its next step

    def receive(self, messages: Sequence[ToCore]) -> None:
        self.model.costs.fade(self._clock())
        if not self._busy:
            messages, self._deferred = [*self._deferred, *messages], []
        for message in messages:
            seat = self.seats.get(message.call_id)
            if seat and seat.job in self._busy:
                self._deferred.append(message)
                continue
            try:
                self._take(message, seat)
            except Exception as error:
                self._fail(error, message.call_id)
        for seat, before in list(self._watched.items()):
            try:
                if seat.job not in self._busy and (report := seat.report()) != before:
                    self._report(seat, report)
            except Exception as error:
                self._fail(error, seat.call_id)
        if not self._launch_first:
            self._flush()

    def run_pass(self) -> bool:
        """Returns whether to run another at once. If not, wait for messages or for `wake_at`.

        A GPU steps by itself, so one pass starts a step and a later one finishes it. Frames that came meanwhile are
        then received, and the next step starts before this one's outputs are sent. Any other device finishes at once.
        """
        if not self._batch:
            demands, self._demands = self._demands | self.scoring.demands(self._clock()), {}
            self._batch = self._start(self.scheduler.plan(demands, self._clock()))
        batch = self._batch
        if batch.wait and self.model.costs.asynchronous and self._clock() < batch.wait_from:
            return False
        self._batch = None
        self._finish(batch)
        return bool(batch.plan)

    @property
    def wake_at(self) -> float:
        return self._batch.wait_from if self._batch else math.inf

    @property
    def can_wait_until(self) -> float:
        """How long it can be left alone, so that frames gather, without keeping a GPU idle."""
        if self._batch or not self.model.costs.asynchronous:
            return self.wake_at
        return -math.inf if self.scheduler.has_speakers else math.inf

    @property
    def seated(self) -> int:
        return len(self.seats)

    @property
    def model_cpu_seconds(self) -> float:
        return self.stats.model_cpu_seconds

    def share_interpreter(self, frame_s: float) -> None:
        """A front end in this process takes that long for each frame of each call."""
        self.model.costs.host = frame_s

    def room(self, wanted: Wanted) -> Room:
        """Any thread may ask."""
        return self.scheduler.load().room(wanted)

    def snapshots(self) -> list[CoreSnapshot]:
        return [self.snapshot()]

    def snapshot(self) -> CoreSnapshot:
        """Any thread may ask."""
        residency = self.scheduler.residency
        pools = {"device": residency.pool, "host": residency.host}
        return CoreSnapshot(
            self.stats,
            sum(bool(seat.job.parked) for seat in list(self.seats.values())),
            {place: pool.size for place, pool in pools.items()},
            {place: pool.size - pool.free for place, pool in pools.items()},
            residency.prefixes.hits,
            residency.drops,
            self.scheduler.queued_replies,
        )

    # Messages

    def _take(self, message: ToCore, seat: Seat | None) -> None:
        if isinstance(message, Open):
            self._open(message)
        elif seat is None:  # it was refused
            return
        elif isinstance(message, Close):
            del self.seats[seat.call_id], self._seat_of[seat.job]
            self._demands.pop(seat.job, None)
            self._watched.pop(seat, None)
            seat.close()
        elif not seat.failed:
            if report := seat.take(message):
                self._report(seat, report)
            self._demands[seat.job] = seat.demand()

    def _open(self, opening: Open) -> None:
        """The front end has asked whether there is room, but other calls may have come since."""
        options = opening.options
        wanted = Wanted(options.mode == "duplex", options.window_s, self.model.persona_frames(opening.persona))
        if error := self.room(wanted).refusal:
            return self._reports.append(Failed(opening.call_id, error))
        seat = self.seats[opening.call_id] = Seat(opening, self.model, self.scheduler, self._clock)
        self._seat_of[seat.job], self._demands[seat.job], self._watched[seat] = seat, seat.demand(), None

    def _report(self, seat: Seat, report: Report) -> None:
        self._reports.append(report)
        if not report.ready or report.backlogged or report.progress.synthesising:
            self._watched[seat] = Report(*report[:4])
        else:
            self._watched.pop(seat, None)

    def _flush(self) -> None:
        reports, self._reports = self._reports, []
        if reports:
            self._send(reports)

    # The model's work

    def _start(self, plan: Plan) -> Batch:
        model, batch = self.model, Batch(plan, [self._seat_of[job] for job in plan.steps], self._clock())
        self._busy = {*plan.steps, *(job for job, _ in (*plan.encodes, *plan.prefills))}
        if batch.seats:
            batch.units = self.scheduler.step_units(plan)
            with self._contained(*self._in_step(batch)), self._model_cpu(self._steps_here):
                rows = [seat.row() for seat in batch.seats]
                if plan.piggyback and isinstance(model, PagedModel):
                    batch.wait = model.start_piggybacked_step(
                        rows, plan.piggyback, self._heard(plan), self._spans(plan)
                    )
                else:
                    batch.wait = model.start_step(rows)
            # Waking early costs a short wait. Waking late would idle the device, and be taken for a slower step.
            batch.wait_from = batch.started + EARLY * model.costs.step.seconds(batch.units)
        self._launch_first = False
        self._flush()
        if isinstance(model, PagedModel) and plan.moves and model.costs.asynchronous:
            batch.moves_from = self._clock()
            with self._model_cpu():
                model.start_moves(plan.moves)
        return batch

    def _in_step(self, batch: Batch) -> list[Seat]:
        return [self._seat_of[job] for job in self._busy] if batch.plan.piggyback else batch.seats

    def _finish(self, batch: Batch) -> None:
        """Take the step's outputs, then do the background work that was planned with it."""
        model, plan = self.model, batch.plan
        if batch.wait:
            with self._contained(*self._in_step(batch)):
                self._take_outputs(batch, batch.wait)
        self._busy = set()
        copying = self._clock() < (batch.moves_from or 0) + model.costs.move.seconds(len(plan.moves))
        self._launch_first = bool(batch.wait) and model.costs.asynchronous and not (plan.has_own_passes or copying)
        if not self._launch_first:
            self._flush()
        if plan.moves and isinstance(model, PagedModel):  # not contained: if a copy fails, no cache can be trusted
            self._finish_moves(model, batch)
        if plan.has_own_passes and isinstance(model, PagedModel):
            self._run_own_passes(model, plan)
            self._flush()

    def _take_outputs(self, batch: Batch, wait: Callable[[], list[Output | Exception]]) -> None:
        with self._model_cpu(self._steps_here):
            outputs = wait()
        ended = self._clock()
        self.stats.record_step(len(batch.seats), ended - batch.started)
        self.model.costs.step.observe(batch.units, ended - batch.started)
        for seat, output in zip(batch.seats, outputs, strict=True):
            seat.step = None
            self._demands[seat.job] = seat.demand()
            try:
                if isinstance(output, Exception):
                    raise output
                self._report(seat, seat.report(StepResult(output, batch.started, ended)))
            except Exception as error:
                self._fail(error, seat.call_id)
        if batch.plan.piggyback:
            self._encoded(batch.plan)
            self._prefilled(batch.plan)

    def _finish_moves(self, model: PagedModel[Any], batch: Batch) -> None:
        cost, pages, waited_from = model.costs.move, len(batch.plan.moves), self._clock()
        with self._model_cpu():
            if batch.moves_from is None:
                model.start_moves(batch.plan.moves)
            model.finish_moves()
        waited = self._clock() - waited_from
        took = self._clock() - (batch.moves_from or waited_from)
        if waited > NOTICEABLE_S or took < cost.seconds(pages):  # otherwise they ended, unseen, during the step
            cost.observe(pages, took)
        self.stats.seconds["move"] += waited
        self.stats.moved_pages += pages

    def _run_own_passes(self, model: PagedModel[Any], plan: Plan) -> None:
        if work := plan.encodes:
            with self._contained(*self._seats(work)), self._timed("encode", sum(count for _, count in work)):
                model.encode(self._heard(plan))
                self._encoded(plan)
        plan.prefills = [(job, count) for job, count in plan.prefills if not self._seat_of[job].failed]
        if work := plan.prefills:
            reading_s = model.costs.reading_seconds(sum(len(job.table.pages) for job, _ in work))
            with self._contained(*self._seats(work)), self._timed("prefill", sum(n for _, n in work), reading_s):
                model.prefill(self._spans(plan))
                self._prefilled(plan)
        if plan.scoring:
            with self._timed(self.scoring.next_work, plan.scoring):
                self.scoring.advance(plan.scoring)

    def _seats(self, work: list[tuple[Job, int]]) -> list[Seat]:
        return [self._seat_of[job] for job, _ in work]

    def _heard(self, plan: Plan) -> list[tuple[Any, Pcm]]:
        return [(self._seat_of[job].stream, self._seat_of[job].take_audio(count)) for job, count in plan.encodes]

    def _spans(self, plan: Plan) -> list[Span[Any]]:
        return [Span(self._seat_of[job].stream, job.table, count) for job, count in plan.prefills]

    def _encoded(self, plan: Plan) -> None:
        for seat in self._seats(plan.encodes):
            self._demands[seat.job] = seat.demand()
            self._report(seat, seat.report())

    def _prefilled(self, plan: Plan) -> None:
        for job, count in plan.prefills:
            self.scheduler.prefilled(job, count)
            self.stats.prefilled_frames += count

    @contextlib.contextmanager
    def _timed(self, kind: str, units: float, priced_apart_s: float = 0.0) -> Iterator[None]:
        started = self._clock()
        with self._model_cpu():
            yield
        seconds = self._clock() - started
        self.stats.seconds[kind] += seconds
        getattr(self.model.costs, kind).observe(units, seconds - priced_apart_s)

    @contextlib.contextmanager
    def _model_cpu(self, counts: bool = True) -> Iterator[None]:
        """So that the rest of the process's time counts as the host's. So does a GPU's or a voice's step."""
        started = self._cpu() if counts else None
        yield
        if started is not None:
            self.stats.model_cpu_seconds += self._cpu() - started

    @contextlib.contextmanager
    def _contained(self, *seats: Seat) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error, *(seat.call_id for seat in seats))

    def _fail(self, error: Exception, *call_ids: str) -> None:
        """A failure ends the calls that the work was for, and no others, unless it took the device with it."""
        if self.model.is_fatal(error):
            raise error
        log_failure("A failure ended these sessions: %s", ", ".join(call_ids), quoted=(RuntimeError,))  # torch's
        for call_id in call_ids:
            self._reports.append(Failed(call_id, call_failed(call_id)))
            if seat := self.seats.get(call_id):
                seat.fail()
                self._demands[seat.job] = seat.demand()
