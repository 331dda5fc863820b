"""A call inside the core: its stream in the model, its job in the scheduler, and the work that waits for them."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from duplex.core.messages import Open, Report, Request, StepResult
from duplex.frames import Pcm
from duplex.models.base import Model, PagedModel, Row
from duplex.scheduler.job import Demand, Phase
from duplex.scheduler.scheduler import Scheduler
from duplex.system.share import cpu_time
from duplex.turns.values import (
    MAX_WAITING_FRAMES,
    Anticipate,
    Apologise,
    Encode,
    Forget,
    ModelOp,
    Progress,
    SetPersona,
    SetSpeech,
    Speak,
    Step,
    StopSpeaking,
)

NO_SCRIPT = Progress()


class Seat:
    def __init__(self, opening: Open, model: Model[Any], scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self.call_id, self._persona, self._options = opening
        self._model, self._scheduler, self._clock = model, scheduler, clock
        slot, options = scheduler.free_slot(), opening.options
        self.stream = model.open(self._persona, options, slot)
        backlog = self.stream if isinstance(model, PagedModel) else None
        self.job = scheduler.add(backlog, slot, options.mode == "duplex", options.realtime, clock())
        self.step: Step | None = None
        self.failed = False
        self._demand = Demand(Phase.CONNECTING)
        self._to_encode: deque[Pcm] = deque()
        self._encoded = 0  # since the last report
        self._ready = self._has_script = False
        self._discard_anticipated: Callable[[], None] | None = None

    def demand(self) -> Demand:
        asked, due = self._demand, self.step.due if self.step else None
        return Demand(asked.phase, due, len(self._to_encode), asked.reply, asked.reply_frames)

    def take(self, request: Request) -> Report | None:
        recalled = self.step is not None
        self._demand, self.step = request.demand, request.step
        if not request.ops:
            return self.report(recalled=True) if recalled else None
        began = cpu_time()
        for op in request.ops:
            self._apply(op)
        return self.report(recalled=recalled)._replace(ops_cpu_s=cpu_time() - began)

    def report(self, result: StepResult | None = None, recalled: bool = False) -> Report:
        job, stream = self.job, self.stream
        self._ready = self._ready or (job.can_step if job.always_speaking else job.caught_up)
        backlogged = job.to_prefill > job.table.context + MAX_WAITING_FRAMES
        progress = Progress(stream.to_say, stream.needs_text, stream.synthesising) if self._has_script else NO_SCRIPT
        encoded, self._encoded = self._encoded, 0
        return Report(self.call_id, self._ready, backlogged, progress, encoded, None, recalled, result)

    def row(self) -> Row[Any]:
        assert self.step
        return Row(self.stream, self.job.table, self.step.pcm, self.step.directive)

    def take_audio(self, frames: int) -> Pcm:
        self._encoded += frames
        return np.concatenate([self._to_encode.popleft() for _ in range(frames)])

    def fail(self) -> None:
        """Until its front end closes it, it must ask for nothing that could fail another step."""
        self.failed, self.step = True, None
        self._to_encode.clear()

    def close(self) -> None:
        self._scheduler.remove(self.job)
        self._anticipate("", final=True)
        self.stream.stop()  # which cancels any synthesis

    def _apply(self, op: ModelOp) -> None:
        match op:
            case Encode(frames):
                self._to_encode += frames
            case Speak(text, final):
                self._has_script = True
                self.stream.say(text, final)
            case Apologise():
                self._has_script = True
                self.stream.apologise(self._options)
            case StopSpeaking():
                self._has_script = False
                self.stream.stop()
            case Anticipate(text, final):
                self._anticipate(text, final)
            case SetSpeech(options):
                self._options = options
                self.stream.configure(options)
            case SetPersona(persona):
                self._persona = persona
                self._restart(forget=0)
            case Forget(frames):
                queued = min(frames, len(self._to_encode))
                for _ in range(queued):
                    self._to_encode.pop()
                self._encoded += queued
                if frames > queued:
                    self._restart(forget=frames - queued)

    def _restart(self, forget: int) -> None:
        self.stream.restart(self._persona, forget)
        self._scheduler.reset(self.job, self._clock())

    def _anticipate(self, text: str, final: bool) -> None:
        if text and not self._discard_anticipated:
            self._discard_anticipated = self._model.anticipate(self._persona, self._options, text, final)
        elif not text and self._discard_anticipated:
            self._discard_anticipated()
            self._discard_anticipated = None
