"""A recording on its way through the worker: all that the event loop and the worker share for it."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from duplex.errors import DuplexError
from duplex.models.base import Scorer
from duplex.scheduler.job import Job


class Scoring:
    def __init__(self, scorer: Scorer, report: Callable[[float], object]) -> None:
        self.scorer, self._report = scorer, report
        self.job: Job | None = None  # once its turn has come
        self.result: Future[None] = Future()  # cancel it to give up

    def advanced(self) -> None:
        if not self.result.done():
            self._report(self.scorer.progress)
        if self.scorer.progress == 1:
            self.finish()

    def finish(self, error: DuplexError | None = None) -> None:
        """From either side."""
        with contextlib.suppress(InvalidStateError):
            self.result.set_exception(error) if error else self.result.set_result(None)
