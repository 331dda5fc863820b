"""The core: it has the model and the scheduler, and runs the scheduler's plans one pass at a time."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from duplex.core.messages import Close, Failed, FromCore, Open, Report, StepResult, ToCore
from duplex.core.scoring import ScoringQueue
from duplex.core.seat import Seat
from duplex.core.stats import CoreSnapshot, CoreStats
from duplex.errors import call_failed
from duplex.models.base import Model, Output, PagedModel, Span
from duplex.scheduler.job import Demand, Job, Plan
from duplex.scheduler.scheduler import Scheduler
from duplex.system.failures import log_failure

EARLY = 0.8  # of a step's expected time


@dataclass
class Batch:
    """A plan, from the start of its step until its outputs have been sent."""

    plan: Plan
    seats: list[Seat]
    started: float
    ended: float = 0.0
    units: float = 0.0
    moves_begun: bool = False
    wait: Callable[[], list[Output | Exception]] | None = None
    wait_from: float = 0.0  # until then the host has better things to do
    outputs: Sequence[Output | Exception] = ()


class Core:
    """Call `receive` and `run_pass` in turn, on one thread. It answers through `send`. Turns reach it as demands."""

    def __init__(self, model: Model[Any], clock: Callable[[], float], send: Callable[[list[FromCore]], None]) -> None:
        self.model, self._clock, self._send = model, clock, send
        self.scheduler = Scheduler(model.capacity, model.costs)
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

    def receive(self, messages: Sequence[ToCore]) -> None:
        self.model.costs.fade(self._clock())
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
            with self._contained(seat):
                if seat.job not in self._busy and (report := seat.report()) != before:
                    self._report(seat, report)
        self._flush()

    def run_pass(self) -> bool:
        """Returns whether to run another at once. If not, wait for messages or for `wake_at`.

        A GPU steps by itself, so the next step starts before this one's outputs are sent. Any other device has
        finished its step within the pass.
        """
        if self._batch and self._clock() < self._batch.wait_from:
            return False
        stepped = self._finish_step()
        if stepped and stepped.plan.has_background:  # the outputs must not wait behind that
            self._complete(stepped)
            return True

        demands, self._demands = self._demands | self.scoring.demands(self._clock()), {}
        plan = self.scheduler.plan(demands, self._clock())
        self._start_step(plan)
        self._complete(stepped)
        if not (plan.steps and self.model.costs.asynchronous):
            self._complete(self._finish_step())
        return bool(plan or stepped)

    @property
    def wake_at(self) -> float:
        return self._batch.wait_from if self._batch else math.inf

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
        if error := self.scheduler.room(opening.options.mode == "duplex").refusal:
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

    def _start_step(self, plan: Plan) -> None:
        batch = self._batch = Batch(plan, [self._seat_of[job] for job in plan.steps], self._clock())
        self._busy = {*plan.steps, *(job for job, _ in (*plan.encodes, *plan.prefills))}
        if isinstance(self.model, PagedModel) and plan.moves and plan.steps and self.model.costs.asynchronous:
            self.model.start_moves(plan.moves)
            batch.moves_begun, batch.started = True, self._clock()
        if batch.seats:
            batch.units = self.scheduler.step_units(plan.steps)
            with self._contained(*batch.seats), self._model_cpu():
                batch.wait = self.model.start_step([seat.row() for seat in batch.seats])
            # Waking early costs a short wait. Waking late would idle the device, and be taken for a slower step.
            batch.wait_from = batch.started + EARLY * self.model.costs.step.seconds(batch.units)

    def _finish_step(self) -> Batch | None:
        batch, self._batch = self._batch, None
        if batch and batch.wait:
            with self._contained(*batch.seats), self._model_cpu():
                batch.outputs = batch.wait()
                batch.ended = self._clock()
                self.stats.record_step(len(batch.seats), batch.ended - batch.started)
                self.model.costs.step.observe(batch.units, batch.ended - batch.started)
        self._busy = set()
        return batch

    def _complete(self, batch: Batch | None) -> None:
        """Send a step's outputs, then do the background work that was planned with it."""
        if batch is None:
            return
        for seat, output in zip(batch.seats, batch.outputs, strict=False):
            seat.step = None
            self._demands[seat.job] = seat.demand()
            try:
                if isinstance(output, Exception):
                    raise output
                self._report(seat, seat.report(StepResult(output, batch.started, batch.ended)))
            except Exception as error:
                self._fail(error, seat.call_id)
        self._flush()
        model, plan = self.model, batch.plan
        if not isinstance(model, PagedModel):
            return
        if plan.moves:  # not contained: if a copy fails, no call's cache can be trusted
            with self._timed("move", None if batch.moves_begun else len(plan.moves)):
                if not batch.moves_begun:
                    model.start_moves(plan.moves)
                model.finish_moves()
            self.stats.moved_pages += len(plan.moves)
        self._encode(model, [(self._seat_of[job], count) for job, count in plan.encodes])
        self._prefill(model, [(self._seat_of[job], count) for job, count in plan.prefills])
        if plan.scoring:
            with self._timed(self.scoring.next_work, plan.scoring):
                self.scoring.advance(plan.scoring)
        self._flush()

    def _encode(self, model: PagedModel[Any], work: list[tuple[Seat, int]]) -> None:
        if work:
            with self._contained(*(seat for seat, _ in work)), self._timed("encode", sum(n for _, n in work)):
                model.encode([(seat.stream, seat.take_audio(count)) for seat, count in work])
                for seat, _ in work:
                    self._demands[seat.job] = seat.demand()
                    self._report(seat, seat.report())

    def _prefill(self, model: PagedModel[Any], work: list[tuple[Seat, int]]) -> None:
        if work := [(seat, count) for seat, count in work if not seat.failed]:
            frames = sum(count for _, count in work)
            with self._contained(*(seat for seat, _ in work)), self._timed("prefill", frames):
                model.prefill([Span(seat.stream, seat.job.table, count) for seat, count in work])
                for seat, count in work:
                    self.scheduler.prefilled(seat.job, count)
                self.stats.prefilled_frames += frames

    @contextlib.contextmanager
    def _timed(self, kind: str, units: float | None) -> Iterator[None]:
        started = self._clock()
        with self._model_cpu():
            yield
        seconds = self._clock() - started
        self.stats.seconds[kind] += seconds
        if units is not None:
            getattr(self.model.costs, kind).observe(units, seconds)

    @contextlib.contextmanager
    def _model_cpu(self) -> Iterator[None]:
        """So that the rest of this thread's time can be counted as the host's."""
        started = time.thread_time()
        yield
        self.stats.model_cpu_seconds += time.thread_time() - started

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
                seat.failed = True
