"""A worker on its own thread."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from duplex.core.scoring import Scoring
from duplex.errors import DuplexError
from duplex.models.base import Model, Scorer
from duplex.options import Mode
from duplex.runtime.mailbox import Channel
from duplex.runtime.vad import SpeechDetector
from duplex.runtime.worker import Worker
from duplex.scheduler.admission import RETRY_AFTER_S

STUCK_S = 30.0  # for one pass, unless this machine needs over a second for a step
HOST_SAMPLE_FRAMES, HOST_SAMPLE_S = 2000, 4.0  # which takes 40 live calls
STOP_WAIT_S = 10.0  # for the running pass; a stuck worker must not hold up the exit
# A pass visits every call, so with many calls and a quick model, frames gather for a moment and share one.
GATHER_S_PER_CALL, MAX_GATHER_S = 80e-6, 0.008

log = logging.getLogger("duplex")


class Runtime:
    def __init__(self, model: Model[Any], detector: SpeechDetector) -> None:
        self.model = model
        self.worker = Worker(model, detector, time.monotonic)
        self.failure: DuplexError | None = None  # set once the worker has stopped, for whatever reason
        self.busy_since: float | None = None  # when the running pass began
        self.connecting = 0  # sessions whose personas are being prepared
        self.loop_cpu_seconds = 0.0  # a server reports its event loop's
        self._sample = 0.0, 0.0, 0  # the time, the host's CPU time, and the frames taken by then
        self._assumed_host = model.costs.host
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="duplex-worker", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="duplex-watchdog", daemon=True).start()

    def wake(self) -> None:
        self._work.set()

    def refusal(self, mode: Mode | None) -> DuplexError | None:
        """Why a new call would be refused now. The worker has the last word."""
        if self.failure:
            return self.failure
        if self.connecting >= 2 * self.model.capacity.sessions:
            message = f"Too many calls are connecting. Retry in {RETRY_AFTER_S:g} s."
            return DuplexError("server_full", message, RETRY_AFTER_S)
        # A call that has just hung up still counts until the worker's next pass.
        settled = not any(call.channel.outbox.closed for call in list(self.worker.calls.values()))
        return self.worker.scheduler.refusal(mode == "duplex") if settled else None

    def submit(self, channel: Channel) -> None:
        self.worker.arrivals.append(channel)
        self.wake()
        if self.failure:
            channel.close(self.failure)

    async def score(self, scorer: Scorer, progress: Callable[[float], object]) -> None:
        """Returns when `scorer` has finished. `progress` is called on this event loop."""
        loop = asyncio.get_running_loop()
        scoring = Scoring(scorer, lambda done: loop.call_soon_threadsafe(progress, done))
        self.worker.recordings.append(scoring)
        if self.failure:
            scoring.finish(self.failure)
        try:
            self.wake()
            await asyncio.wrap_future(scoring.result)
        finally:
            scoring.result.cancel()
            self.wake()

    def fail(self, error: DuplexError) -> None:
        """End every call and take no more. Any thread may call this, even while the worker is stuck."""
        self.failure = self.failure or error
        self.worker.close_all(self.failure)
        self.wake()

    async def stop(self) -> None:
        self.fail(DuplexError("engine_stopped", "The engine has stopped."))
        await asyncio.to_thread(self._thread.join, STOP_WAIT_S)
        await asyncio.to_thread(self.model.close)

    def _watch(self) -> None:
        limit = STUCK_S * max(1, self.model.costs.step.seconds(self.model.capacity.sessions))
        while self._thread.is_alive() and not self.failure:
            self._thread.join(limit / 30)
            if time.monotonic() - (self.busy_since or math.inf) > limit:
                log.error("The worker has been stuck for %.0f s", limit)
                self.fail(DuplexError("engine_failed", "The engine's worker is stuck."))

    def _measure_host(self, now: float) -> None:
        """The worker and the event loop share one interpreter, so their times add. A few calls say little of many."""
        stats, (began, before, frames) = self.worker.stats, self._sample
        if stats.input_frames - frames >= HOST_SAMPLE_FRAMES or now - began > HOST_SAMPLE_S:
            seconds = time.thread_time() - stats.model_cpu_seconds + self.loop_cpu_seconds
            self._sample, costs = (now, seconds, stats.input_frames), self.model.costs
            if before and now - began <= HOST_SAMPLE_S:
                costs.host += 0.3 * (
                    min((seconds - before) / (stats.input_frames - frames), 2 * costs.host) - costs.host
                )
            elif costs.host > self._assumed_host:  # a figure that keeps calls away would never be measured again
                kept = 0.5 ** ((now - began) / HOST_SAMPLE_S)
                costs.host = self._assumed_host + kept * (costs.host - self._assumed_host)

    def _run(self) -> None:
        try:
            while not self.failure:
                self._work.clear()
                self.busy_since = started = time.monotonic()
                more = self.worker.run_pass()
                self.busy_since = None
                self._measure_host(started)
                gather_s = min(GATHER_S_PER_CALL * len(self.worker.calls), MAX_GATHER_S)
                if (left := started + gather_s - time.monotonic()) > 0:
                    time.sleep(left)
                if not more:
                    self._work.wait(self.worker.wake_at() - time.monotonic() if self.worker.calls else None)
        except Exception:
            log.exception("The worker failed")
            self.failure = DuplexError("engine_failed", "The engine's worker failed. Its log says why.")
        assert self.failure
        self.worker.close_all(self.failure)
