"""What runs a worker's passes: a thread of its own, or a front end's event loop."""

import asyncio
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from duplex.core.core import Core, stuck_after_s
from duplex.core.messages import FromCore
from duplex.errors import DuplexError
from duplex.models.base import Model, Scorer, Scores
from duplex.runtime.call import Arrival
from duplex.runtime.cores import RemoteCores
from duplex.runtime.host import busy_seconds
from duplex.runtime.vad import SpeechDetector
from duplex.runtime.worker import Worker
from duplex.scheduler.costs import FADE_S

STOP_WAIT_S = 10.0  # for the running pass; a stuck worker must not hold up the exit

log = logging.getLogger("duplex")


class Runner(ABC):
    def __init__(self, model: Model[Any] | RemoteCores, detector: SpeechDetector, chats: bool) -> None:
        cores = (
            partial(Core, model, time.monotonic, time.process_time) if isinstance(model, Model) else lambda send: model
        )
        self.worker = Worker(model.info, cores, detector, time.monotonic, busy_seconds, chats)
        self.failure: DuplexError | None = None  # set once the worker has stopped, for whatever reason

    async def start(self) -> None:  # noqa: B027
        """On the event loop."""

    @abstractmethod
    def wake(self) -> None:
        """From any thread."""

    def submit(self, arrival: Arrival) -> None:
        self.worker.arrivals.append(arrival)
        self.wake()
        if self.failure:
            arrival.mailbox.close(self.failure)

    def fail(self, error: DuplexError) -> None:
        """End every call and take no more. Any thread may call this, even while the worker is stuck."""
        self.failure = self.failure or error
        self.worker.close_all(self.failure)
        self.wake()

    def join(self) -> None:  # noqa: B027
        """After `fail`."""

    def _crashed(self) -> None:
        log.exception("The worker failed")
        self.fail(DuplexError("engine_failed", "The engine's worker failed. Its log says why."))

    def _next_wake(self) -> float:
        """Even with no calls it wakes, or a slow spell's costs would refuse them for ever."""
        return self.worker.wake_at() if self.worker.core.seated else time.monotonic() + FADE_S


class ThreadRunner(Runner):
    """For a core that is in this process, beside an app that may block its event loop. It has a watchdog."""

    def __init__(self, model: Model[Any], detector: SpeechDetector, chats: bool) -> None:
        super().__init__(model, detector, chats)
        assert isinstance(self.worker.core, Core)
        self._scoring = self.worker.core.scoring
        self._busy_since = math.inf  # when the running pass began
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="duplex-worker", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, args=[stuck_after_s(model)], name="duplex-watchdog", daemon=True).start()

    def wake(self) -> None:
        if not self._work.is_set():
            self._work.set()

    def score(self, scorer: Scorer, progress: Callable[[float], object]) -> Future[Scores]:
        result = self._scoring.add(scorer, progress)
        result.add_done_callback(lambda _: self.wake())  # a pass frees its pages
        self.wake()
        if self.failure:
            self._scoring.fail(self.failure)
        return result

    def fail(self, error: DuplexError) -> None:
        super().fail(error)
        self._scoring.fail(self.failure or error)

    def join(self) -> None:
        self._thread.join(STOP_WAIT_S)

    def _run(self) -> None:
        try:
            while not self.failure:
                self._work.clear()
                self._busy_since = started = time.monotonic()
                more = self.worker.run_pass()
                self._busy_since = math.inf
                if (left := self.worker.gather_until(started) - time.monotonic()) > 0:
                    time.sleep(left)
                if not more:
                    self._work.wait(self._next_wake() - time.monotonic())
            self.fail(self.failure)  # for calls that the last pass took in
        except Exception:
            self._crashed()

    def _watch(self, limit_s: float) -> None:
        while self._thread.is_alive() and not self.failure:
            self._thread.join(limit_s / 30)
            if time.monotonic() - self._busy_since > limit_s:
                log.error("The worker has been stuck for %.0f s", limit_s)
                self.fail(DuplexError("engine_failed", "The engine's worker is stuck."))


class LoopRunner(Runner):
    """For a front end, whose passes never wait for a model. Its frames are spared the cost of changing threads."""

    _loop: asyncio.AbstractEventLoop | None = None
    _timer: asyncio.Handle | None = None
    _woken = False
    _gather_until = 0.0

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        if isinstance(self.worker.core, RemoteCores):
            await self.worker.core.start(self._take_reports)
        self.wake()

    def wake(self) -> None:
        if self._loop and not self._woken:
            self._woken = True
            on_loop = asyncio._get_running_loop() is self._loop
            self._run_at(0) if on_loop else self._loop.call_soon_threadsafe(self._run_at, 0)

    def _take_reports(self, reports: list[FromCore]) -> None:
        """Their audio leaves at once, and does not wait for a pass."""
        if self.worker.take_reports(reports):
            self.wake()

    def _run_at(self, when: float) -> None:
        assert self._loop
        if self._timer:
            self._timer.cancel()
        # The loop's timers count in milliseconds, and one that fired early would find nothing due.
        wait_s = max(when + 0.001, self._gather_until) - time.monotonic()
        self._timer = self._loop.call_later(wait_s, self._run) if wait_s > 0 else self._loop.call_soon(self._run)

    def _run(self) -> None:
        self._woken, started = False, time.monotonic()
        if self.failure:
            return
        try:
            more = self.worker.run_pass()
        except Exception:
            return self._crashed()
        self._gather_until = self.worker.gather_until(started)
        self._woken |= more
        self._run_at(0 if self._woken else self._next_wake())
