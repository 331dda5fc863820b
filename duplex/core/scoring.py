"""Recordings that wait to be scored. They go one at a time, so each can share the opening of the one before."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from duplex.errors import DuplexError
from duplex.models.base import Model, Scorer, Scores
from duplex.scheduler.admission import Wanted
from duplex.scheduler.job import Demand, Job, Phase
from duplex.scheduler.scheduler import Scheduler

log = logging.getLogger("duplex")


class Entry(NamedTuple):
    scorer: Scorer
    progress: Callable[[float], object]
    result: Future[Scores]

    def finish(self, outcome: Scores | DuplexError) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            self.result.set_exception(outcome) if isinstance(outcome, DuplexError) else self.result.set_result(outcome)


class ScoringQueue:
    def __init__(self, model: Model[Any], scheduler: Scheduler) -> None:
        self._model, self._scheduler = model, scheduler
        self._entries: deque[Entry] = deque()
        self._job: Job | None = None  # the first entry's

    def add(self, scorer: Scorer, progress: Callable[[float], object]) -> Future[Scores]:
        """From any thread. Cancel the result to give up."""
        self._entries.append(entry := Entry(scorer, progress, Future()))
        return entry.result

    def fail(self, error: DuplexError) -> None:
        """From any thread."""
        for entry in self._entries.copy():
            entry.finish(error)

    def demands(self, now: float) -> dict[Job, Demand]:
        while self._entries:
            entry = self._entries[0]
            if not (self._job or entry.result.done()):
                self._begin(entry, now)
            if self._job and not entry.result.done():
                return {self._job: Demand(Phase.SCORING, to_encode=entry.scorer.to_encode)}
            if self._job:
                self._scheduler.remove(self._job)
            self._job = None
            self._entries.popleft()
        return {}

    def _begin(self, entry: Entry, now: float) -> None:
        if error := self._scheduler.load().room(Wanted(always_speaking=False)).refusal:
            return entry.finish(error)
        slot = self._scheduler.free_slot()
        self._job = self._scheduler.add(entry.scorer.open(slot), slot, False, False, now)

    @property
    def next_work(self) -> str:
        return "encode" if self._entries[0].scorer.to_encode else "score"

    def advance(self, count: int) -> None:
        assert self._job
        entry = self._entries[0]
        try:
            entry.scorer.advance(self._job.table, count)
        except Exception as error:
            if self._model.is_fatal(error):
                raise
            log.exception("Scoring failed")
            return entry.finish(DuplexError("internal_error", "Scoring failed. The engine's log says why."))
        self._scheduler.prefilled(self._job, count)
        if not entry.result.done():
            entry.progress(entry.scorer.progress)
        if entry.scorer.progress == 1:
            entry.finish(entry.scorer.result())
