"""The worker owns every call's state, and moves them all forward one pass at a time."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from duplex.core.scoring import Scoring
from duplex.core.stats import Snapshot, Stats
from duplex.errors import DuplexError
from duplex.frames import FRAME_S
from duplex.models.base import Model, Output, PagedModel, Span
from duplex.runtime.call import Call
from duplex.runtime.mailbox import Channel
from duplex.runtime.vad import OneAtATime, SpeechDetector
from duplex.scheduler.job import Demand, Job, Phase, Plan
from duplex.scheduler.scheduler import Scheduler
from duplex.streaming.buffers import gathered_wakeups
from duplex.turns.table import State

EARLY = 0.8  # of a step's expected time
DETECT_ROUNDS = 16  # frames of one call that a pass detects speech in, so that a burst cannot hold up the others

log = logging.getLogger("duplex")


@dataclass
class Step:
    """A plan, from the start of its step until its outputs have been sent."""

    plan: Plan
    calls: list[Call]
    started: float
    ended: float = 0.0
    units: float = 0.0
    deadlines: Sequence[float] = ()
    moves_begun: bool = False
    wait: Callable[[], list[Output | Exception]] | None = None
    wait_from: float = 0.0  # until then the host has better things to do
    outputs: Sequence[Output | Exception] = ()


class Worker:
    """Has no thread of its own: `Runtime` gives it one, and tests and the simulator give it a virtual clock."""

    def __init__(self, model: Model[Any], detector: SpeechDetector, clock: Callable[[], float]) -> None:
        self.model, self.clock = model, clock
        self.scheduler = Scheduler(model.capacity, model.costs)
        self.calls: dict[Job, Call] = {}
        self.arrivals: deque[Channel] = deque()  # any thread may append
        self.recordings: deque[Scoring] = deque()  # likewise. The first is being scored
        self.stats = Stats()
        self._detector = OneAtATime(detector) if model.info.batch_invariant else detector
        self._demands: dict[Job, Demand] = {}  # those that have changed since the last plan
        self._step: Step | None = None  # on the device now
        self._busy: set[Job] = set()  # in its plan, so their conversations must stand still

    def run_pass(self) -> bool:
        """Returns whether to run another at once. If not, wait for input or for `wake_at`.

        A GPU steps by itself. Meanwhile passes go on taking input, and the next step starts before this one's outputs
        are sent. Any other device has finished its step within the pass.
        """
        self.model.costs.fade(self.clock())
        awake = self._take_input()
        if self._step and self.clock() < self._step.wait_from:
            return any(call.undetected for call in awake)
        stepped = self._finish_step()
        if stepped and stepped.plan.has_background:  # the outputs must not wait behind that
            self._complete(stepped)
            return True

        self._take_recording()
        demands, self._demands = self._demands, {}
        plan = self.scheduler.plan(demands, self.clock())
        self._start_step(plan)
        if stepped:
            self._complete(stepped)
        if not (plan.steps and self.model.costs.asynchronous):
            self._complete(self._finish_step())
        return bool(plan or stepped) or any(call.undetected for call in awake)

    def wake_at(self) -> float:
        calls = (call.wake_at for call in self.calls.values() if call.job not in self._busy)
        return min(self.clock() + FRAME_S, self._step.wait_from if self._step else math.inf, *calls)

    # Input

    def _take_input(self) -> list[Call]:
        """Returns the calls that had any, or other work."""
        if self.arrivals:
            self._retire(list(self.calls.values()))
            self._admit()
        now = self.clock()
        awake = [
            call
            for call in self.calls.values()
            if call.has_work or call.channel.inbox.items or call.wake_at <= now or call.channel.outbox.closed
        ]
        self._detect(awake)
        now = self.clock()
        with gathered_wakeups():
            for call in awake:
                try:
                    if call.job in self._busy:
                        call.has_work = True
                    elif not call.channel.outbox.closed:
                        self._demands[call.job] = call.advance(now)
                except Exception as error:
                    self._fail(error, call.channel)
        self._retire(awake)
        return awake

    def _admit(self) -> None:
        while self.arrivals:
            channel = self.arrivals.popleft()
            always_speaking = channel.options.mode == "duplex"
            if error := self.scheduler.refusal(always_speaking):
                self.stats.refusals += 1
                channel.close(error)
                continue
            with self._contained(channel):
                slot = self.scheduler.free_slot()
                stream, detector_state = self.model.open(channel.persona, channel.options, slot), self._detector.open()
                backlog = stream if isinstance(self.model, PagedModel) else None
                job = self.scheduler.add(backlog, slot, always_speaking, channel.options.realtime, self.clock())
                self.calls[job] = Call(
                    channel, stream, job, detector_state, self._reset, self.stats, self.model.info.silence_ms
                )
                channel.stopwatch.clock = self.clock

    def _reset(self, job: Job) -> None:
        self.scheduler.reset(job, self.clock())

    def _retire(self, calls: list[Call]) -> None:
        for call in calls:
            if call.channel.outbox.closed and call.job not in self._busy:
                self.scheduler.remove(call.job)
                self._demands.pop(call.job, None)
                del self.calls[call.job]
                call.stream.stop()  # which cancels any synthesis

    def _detect(self, calls: list[Call]) -> None:
        for call in calls:
            call.collect()
        for _ in range(DETECT_ROUNDS):
            if not (calls := [call for call in calls if call.undetected]):
                break
            frames = [call.undetected.popleft() for call in calls]
            with self._contained(*(call.channel for call in calls)):
                speech = self._detector.detect([call.detector_state for call in calls], [frame.pcm for frame in frames])
                for frame, speech_ms in zip(frames, speech, strict=True):
                    frame.speech_ms = speech_ms
            self.stats.input_frames += len(frames)

    # The model's work

    def _start_step(self, plan: Plan) -> None:
        step = self._step = Step(plan, [self.calls[job] for job in plan.steps], self.clock())
        self._busy = {*plan.steps, *(job for job, _ in (*plan.encodes, *plan.prefills))}
        if isinstance(self.model, PagedModel) and plan.moves and plan.steps and self.model.costs.asynchronous:
            self.model.start_moves(plan.moves)
            step.moves_begun, step.started = True, self.clock()
        if step.calls:
            step.units = self.scheduler.step_units(plan.steps)
            with self._contained(*(call.channel for call in step.calls)), self._model_cpu():
                step.wait = self.model.start_step([call.row() for call in step.calls])
            # Waking early costs a short wait. Waking late would idle the device, and be taken for a slower step.
            step.wait_from = step.started + EARLY * self.model.costs.step.seconds(step.units)
            step.deadlines = [job.demand.step_due or step.started for job in plan.steps]

    def _finish_step(self) -> Step | None:
        step, self._step = self._step, None
        if step and step.wait:
            with self._contained(*(call.channel for call in step.calls)), self._model_cpu():
                step.outputs = step.wait()
                step.ended = self.clock()
                self.stats.record_step(len(step.calls), step.ended - step.started)
                self.model.costs.step.observe(step.units, step.ended - step.started)
        self._busy = set()
        return step

    def _complete(self, step: Step | None) -> None:
        """Send a step's outputs, then do the background work that was planned with it."""
        if step is None:
            return
        with gathered_wakeups():
            for call, output, due in zip(step.calls, step.outputs, step.deadlines, strict=False):
                try:
                    if isinstance(output, Exception):
                        raise output
                    self.stats.late_frames += call.is_late(due, self.clock())
                    self._demands[call.job] = call.stepped(output, due, step.started, step.ended)
                except Exception as error:
                    self._fail(error, call.channel)
        model, plan = self.model, step.plan
        if not isinstance(model, PagedModel):
            return
        if plan.moves:  # not contained: if a copy fails, no call's cache can be trusted
            with self._timed("move", None if step.moves_begun else len(plan.moves)):
                if not step.moves_begun:
                    model.start_moves(plan.moves)
                model.finish_moves()
            self.stats.moved_pages += len(plan.moves)
        self._encode(model, [(self.calls[job], count) for job, count in plan.encodes])
        self._prefill(model, [(self.calls[job], count) for job, count in plan.prefills])
        if plan.scoring:
            self._score(self.recordings[0], plan.scoring)

    def _encode(self, model: PagedModel[Any], work: list[tuple[Call, int]]) -> None:
        if work:
            with self._contained(*(call.channel for call, _ in work)), self._timed("encode", sum(n for _, n in work)):
                model.encode([(call.stream, call.take_audio(count)) for call, count in work])

    def _prefill(self, model: PagedModel[Any], work: list[tuple[Call, int]]) -> None:
        if work := [(call, count) for call, count in work if not call.channel.outbox.closed]:
            frames = sum(count for _, count in work)
            with self._contained(*(call.channel for call, _ in work)), self._timed("prefill", frames):
                model.prefill([Span(call.stream, call.job.table, count) for call, count in work])
                for call, count in work:
                    self.scheduler.prefilled(call.job, count)
                self.stats.prefilled_frames += frames

    def _take_recording(self) -> None:
        """One at a time, so that scoring holds one slot, and each can share the opening of the one before."""
        while self.recordings and self.recordings[0].result.done():
            if job := self.recordings.popleft().job:
                self.scheduler.remove(job)
                self._demands.pop(job, None)
        if self.recordings and not (scoring := self.recordings[0]).job:
            if error := self.scheduler.refusal(always_speaking=False):
                scoring.finish(error)
                return self._take_recording()
            slot = self.scheduler.free_slot()
            scoring.job = self.scheduler.add(scoring.scorer.open(slot), slot, False, False, self.clock())
            self._demands[scoring.job] = Demand(Phase.SCORING, to_encode=scoring.scorer.to_encode)

    def _score(self, scoring: Scoring, count: int) -> None:
        job, scorer = scoring.job, scoring.scorer
        assert job
        try:
            with self._timed("encode" if scorer.to_encode else "score", count):
                scorer.advance(job.table, count)
        except Exception as error:
            if self.model.is_fatal(error):
                raise
            log.exception("Scoring failed")
            return scoring.finish(DuplexError("internal_error", "Scoring failed. The engine's log says why."))
        self.scheduler.prefilled(job, count)
        self._demands[job] = Demand(Phase.SCORING, to_encode=scorer.to_encode)
        scoring.advanced()

    @contextlib.contextmanager
    def _timed(self, kind: str, units: float | None) -> Iterator[None]:
        started = self.clock()
        with self._model_cpu():
            yield
        seconds = self.clock() - started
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
    def _contained(self, *channels: Channel) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error, *channels)

    def _fail(self, error: Exception, *channels: Channel) -> None:
        """A failure ends the calls that the work was for, and no others, unless it took the device with it."""
        if self.model.is_fatal(error):
            raise error
        log.exception("A failure ended these sessions: %s", ", ".join(channel.id for channel in channels))
        for channel in channels:
            channel.fail()

    def snapshot(self) -> Snapshot:
        """Any thread may ask."""
        calls, residency = list(self.calls.values()), self.scheduler.residency
        pools = {"device": residency.pool, "host": residency.host}
        return Snapshot(
            self.stats,
            {state.name.lower(): sum(call.conversation.machine.state is state for call in calls) for state in State},
            sum(bool(call.job.parked) for call in calls),
            {place: pool.size for place, pool in pools.items()},
            {place: pool.size - pool.free for place, pool in pools.items()},
            residency.prefixes.hits,
            self.scheduler.queued_replies,
        )

    def close_all(self, error: DuplexError) -> None:
        for channel in [*self.arrivals.copy(), *(call.channel for call in list(self.calls.values()))]:
            channel.close(error)
        for scoring in self.recordings.copy():
            scoring.finish(error)
