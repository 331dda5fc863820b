"""Drives the model with no worker and no clock: for checks, scoring and benchmarks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from duplex.cache.pages import PAGE, PageTable
from duplex.frames import Pcm
from duplex.models.base import Directive, Output, Row, Span
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.stream import PersonaPlexStream
from duplex.options import SessionOptions
from duplex.prefill.persona import Persona
from duplex.scheduler.background import MAX_UNITS
from duplex.scheduler.job import Job, Phase
from duplex.scheduler.residency import Residency


def _randomise(tensor: torch.Tensor) -> None:
    """Floats may be scales, which are never 0."""
    tensor.uniform_(0.001, 0.01) if tensor.is_floating_point() else tensor.random_(torch.iinfo(tensor.dtype).min, None)


class SteppedCall(NamedTuple):
    stream: PersonaPlexStream
    job: Job


class Stepper:
    """Takes the model's whole cache, so no engine may be serving from the same model."""

    def __init__(self, model: PersonaPlex) -> None:
        self.model = model
        self.residency = Residency(model.capacity)
        self._slots = set(range(1, model.capacity.sessions + 1))

    def open(self, persona: Persona, **options: Any) -> SteppedCall:
        slot = min(self._slots)
        self._slots.remove(slot)
        stream = self.model.open(persona, SessionOptions(**options).resolved("duplex"), slot)
        table = PageTable(stream.context, stream.pinned)
        return SteppedCall(stream, Job(stream, table, slot, True, False, Phase.SPEAKING, due=0))

    def close(self, *calls: SteppedCall) -> None:
        for call in calls:
            self.residency.release(call.job)
            self._slots.add(call.job.slot)

    def next_span(self, call: SteppedCall, most: int = MAX_UNITS) -> Span[PersonaPlexStream]:
        """As many of the call's unread frames as can go in one pass, with their pages in place."""
        self.residency.share_prefix(call.job, call.job.window)
        self.residency.slide(call.job)
        count = min(most, call.stream.to_prefill, call.job.table.room(call.job.window))
        self.residency.grow(call.job, count)
        return Span(call.stream, call.job.table, count)

    def prefill(self, calls: Sequence[SteppedCall], most: int = MAX_UNITS) -> None:
        """Read all that these calls have waiting, packed together, at most `most` frames of each to a pass."""
        while spans := [self.next_span(call, most) for call in calls if call.stream.to_prefill]:
            self.model.prefill(spans)
            for call in calls:
                self.residency.publish_prefix(call.job)

    def step(
        self, calls: Sequence[SteppedCall], frames: Sequence[Pcm | None], directive: Directive = Directive.FREE
    ) -> list[Output]:
        for call in calls:
            self.residency.grow(call.job, 1)
        rows = [Row(call.stream, call.job.table, pcm, directive) for call, pcm in zip(calls, frames, strict=True)]
        outputs = []
        for output in self.model.step(rows):
            if isinstance(output, Exception):
                raise output
            outputs.append(output)
        return outputs

    def fill_with_noise(self) -> None:
        """Give every slot of the cache a finite value, so that calls can be `aged`."""
        self.residency = Residency(self.model.capacity)  # no cached persona survives this
        for layer in self.model.memory.cache.layers:
            for tensor in layer:
                if tensor is not None:
                    _randomise(tensor)

    def aged(self, count: int, frames: int) -> list[SteppedCall]:
        """Calls with `frames` of noise behind them, for timing. They take their pages in turn, as live calls do."""
        calls = [self.open(self.model.prepare("", None), mode="turn") for _ in range(count)]
        for call in calls:
            call.stream.skip(call.stream.to_prefill)
        for start in range(0, frames, PAGE):
            for call in calls:
                self.residency.grow(call.job, PAGE)
                call.job.table.length = min(start + PAGE, frames)
        return calls
