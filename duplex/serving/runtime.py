"""A worker on its own thread."""

import asyncio
import dataclasses
import logging
import threading
import time
from typing import Any, Self

from duplex.cascade.parts import Cascade
from duplex.config import EngineOptions
from duplex.errors import DuplexError
from duplex.model.base import Model
from duplex.model.load import load_model
from duplex.serving.line import Line
from duplex.serving.worker import Worker
from duplex.turns.detect import Detector, load_detector

STOP_WAIT_S = 10.0  # for the running pass; a stuck worker must not hold up the exit

log = logging.getLogger("duplex")


def _load(name: str | None, options: EngineOptions) -> tuple[Model[Any], Detector, Cascade]:
    detector, model = load_detector(options.detector), load_model(name, options)
    try:
        cascade = Cascade(options, model.info.needs_answerer)
    except BaseException:
        model.close()
        raise
    if cascade.answerer:  # it speaks only in `turn` mode, so that becomes the default
        modes = sorted(model.info.modes, key=lambda mode: mode != "turn")
        model.info = dataclasses.replace(model.info, modes=tuple(modes), takes_prompt=True)
    return model, detector, cascade


class Runtime:
    def __init__(self, model: Model[Any], detector: Detector, cascade: Cascade | None = None) -> None:
        self.model, self.cascade = model, cascade or Cascade()
        self.worker = Worker(model, detector, time.monotonic)
        self.failure: DuplexError | None = None  # set once the worker has stopped, for whatever reason
        self.busy_since: float | None = None  # when the running pass began
        self.connecting = 0  # sessions whose personas are being prepared
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="duplex-worker", daemon=True)
        self._thread.start()

    @classmethod
    async def load(cls, name: str | None, options: EngineOptions) -> Self:
        return cls(*await asyncio.to_thread(_load, name, options))

    @classmethod
    def load_now(cls, name: str | None, options: EngineOptions) -> Self:
        """On this thread, where Ctrl-C can stop a long download."""
        return cls(*_load(name, options))

    def wake(self) -> None:
        self._work.set()

    def submit(self, line: Line) -> None:
        self.worker.arrivals.append(line)
        self.wake()
        if self.failure:
            line.close(self.failure)

    def fail(self, error: DuplexError) -> None:
        """End every call and take no more. Any thread may call this, even while the worker is stuck."""
        self.failure = self.failure or error
        self.worker.close_all(self.failure)
        self.wake()

    async def stop(self) -> None:
        self.fail(DuplexError("engine_stopped", "The engine has stopped."))
        await asyncio.to_thread(self._thread.join, STOP_WAIT_S)
        await self.cascade.close()
        await asyncio.to_thread(self.model.close)

    def _run(self) -> None:
        try:
            while not self.failure:
                self._work.clear()
                self.busy_since = time.monotonic()
                more = self.worker.run_pass()
                self.busy_since = None
                if not more:
                    self._work.wait(self.worker.wake_at() - time.monotonic() if self.worker.calls else None)
        except Exception:
            log.exception("The worker failed")
            self.failure = DuplexError("engine_failed", "The engine's worker failed. Its log says why.")
        assert self.failure
        self.worker.close_all(self.failure)
