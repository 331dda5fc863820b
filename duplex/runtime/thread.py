"""A worker on its own thread, with a watchdog."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from duplex.errors import DuplexError
from duplex.models.base import Model, Scorer, Scores
from duplex.runtime.call import Arrival
from duplex.runtime.vad import SpeechDetector
from duplex.runtime.worker import Worker
from duplex.scheduler.costs import FADE_S

STUCK_S = 30.0  # for one pass, unless this machine needs over a second for a step
STOP_WAIT_S = 10.0  # for the running pass; a stuck worker must not hold up the exit

log = logging.getLogger("duplex")


class WorkerThread:
    def __init__(self, model: Model[Any], detector: SpeechDetector) -> None:
        self.worker = Worker(model, detector, time.monotonic, time.process_time)
        self.failure: DuplexError | None = None  # set once the worker has stopped, for whatever reason
        self._busy_since = math.inf  # when the running pass began
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="duplex-worker", daemon=True)
        self._thread.start()
        limit_s = STUCK_S * max(1, model.costs.step.seconds(model.capacity.sessions))
        threading.Thread(target=self._watch, args=(limit_s,), name="duplex-watchdog", daemon=True).start()

    def wake(self) -> None:
        self._work.set()

    def submit(self, arrival: Arrival) -> None:
        self.worker.arrivals.append(arrival)
        self.wake()
        if self.failure:
            arrival.mailbox.close(self.failure)

    def score(self, scorer: Scorer, progress: Callable[[float], object]) -> Future[Scores]:
        result = self.worker.core.scoring.add(scorer, progress)
        result.add_done_callback(lambda _: self.wake())  # a pass frees its pages
        self.wake()
        if self.failure:
            self.worker.core.scoring.fail(self.failure)
        return result

    def fail(self, error: DuplexError) -> None:
        """End every call and take no more. Any thread may call this, even while the worker is stuck."""
        self.failure = self.failure or error
        self.worker.close_all(self.failure)
        self.wake()

    def join(self) -> None:
        self._thread.join(STOP_WAIT_S)

    def _run(self) -> None:
        worker = self.worker
        try:
            while not self.failure:
                self._work.clear()
                self._busy_since = started = time.monotonic()
                more = worker.run_pass()
                self._busy_since = math.inf
                if (left := worker.gather_until(started) - time.monotonic()) > 0:
                    time.sleep(left)
                if not more:  # even with no calls it wakes, or a slow spell's costs would refuse them for ever
                    self._work.wait(worker.wake_at() - time.monotonic() if worker.core.seats else FADE_S)
        except Exception:
            log.exception("The worker failed")
            self.failure = DuplexError("engine_failed", "The engine's worker failed. Its log says why.")
        assert self.failure
        worker.close_all(self.failure)

    def _watch(self, limit_s: float) -> None:
        while self._thread.is_alive() and not self.failure:
            self._thread.join(limit_s / 30)
            if time.monotonic() - self._busy_since > limit_s:
                log.error("The worker has been stuck for %.0f s", limit_s)
                self.fail(DuplexError("engine_failed", "The engine's worker is stuck."))
