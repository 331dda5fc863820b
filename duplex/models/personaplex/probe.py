"""Made-up calls that the model runs before it serves: to time itself, and to check its fast path."""

import statistics
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor

from duplex.cache.formats import Float
from duplex.cache.pages import PAGE, PageTable, pages_for
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import Kernels
from duplex.models.base import Directive, Output, Row, Span
from duplex.models.personaplex.model import CHUNK, PersonaPlex
from duplex.models.personaplex.piggyback import fill_heard, fill_spans
from duplex.models.personaplex.runner import HostInputs, HostPiggyback, NewCapture, Runner
from duplex.models.personaplex.seeded import seeded_voice
from duplex.models.personaplex.stream import PersonaPlexStream
from duplex.options import SessionOptions
from duplex.prefill.columns import USER
from duplex.prefill.persona import Persona, voice_from_codes
from duplex.scheduler.costs import Piggyback
from duplex.scheduler.job import Move
from duplex.scheduler.measure import quickest

TRIAL_CALLS = 17  # so that a large batch's graph is replayed, with padding
TIMED_BATCH = 32  # on a GPU


def tolerance_for(model: PersonaPlex) -> float:
    """The largest difference between two ways to compute the same steps, as a share of the result's length."""
    # In a quantised cache, a tiny difference can flip a rounding, even if the arithmetic is float32.
    return 1e-3 if model.memory.cache.format == Float(torch.float32) else 0.08


class ProbeCall:
    """A call whose agent is held silent, so that its tokens do not depend on rounding.

    It takes pages upwards from `first_page`, or only the scratch page if that is 0.
    """

    def __init__(self, model: PersonaPlex, slot: int, first_page: int, frames: int, extra: int = 0) -> None:
        codes = np.resize(seeded_voice(str(slot)), (frames, 8))
        persona = Persona(voice_from_codes(codes).frames)
        adapters = (*model.info.adapters, None)  # calls take them in turn, and a lone call takes the first
        lora = adapters[max(0, slot - 1) % len(adapters)]
        self.stream = model.open(persona, SessionOptions(mode="turn", greedy=True, lora=lora), slot)
        pages = [first_page + i if first_page else 0 for i in range(pages_for(frames + extra))]
        self.table = PageTable(model.capacity.context, min(self.stream.pinned, frames // 2), pages=pages)
        self._noise = np.random.default_rng(slot)

    def span(self, count: int | None = None) -> Span[PersonaPlexStream]:
        return Span(self.stream, self.table, count or self.stream.to_prefill)

    def row(self) -> Row[PersonaPlexStream]:
        return Row(
            self.stream, self.table, self._noise.normal(0, 0.05, FRAME_SAMPLES).astype(np.float32), Directive.HOLD
        )


def trial(model: PersonaPlex, runner: Runner, calls: int = TRIAL_CALLS) -> list[Tensor]:
    """Logits and audio from a prefill and a few steps, with calls of different lengths. No real call may be running."""
    serving, model.runner = model.runner, runner
    longest = min(5 * PAGE, model.capacity.context - 4)
    stride = pages_for(longest + 4)
    calls = min(calls, model.capacity.sessions, model.capacity.pages // stride)
    probes = [ProbeCall(model, 1 + i, 1 + i * stride, max(2, longest - 23 * (i % 4)), 4) for i in range(calls)]
    results = []
    try:
        model.prefill([probe.span() for probe in probes])
        for active in (probes, probes, probes[:1]):
            outputs = model.step([probe.row() for probe in active])
            results += [logits[: len(active)].float().cpu() for logits in runner.logits]
            audio = [out.pcm if isinstance(out, Output) else np.full(FRAME_SAMPLES, np.nan) for out in outputs]
            results.append(torch.from_numpy(np.stack(audio)))
    finally:
        model.runner = serving
    return results


def largest_error(got: list[Tensor], wanted: list[Tensor]) -> float:
    """The largest relative difference between the results of two trials."""
    errors = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(got, wanted, strict=True)])
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def piggyback_trial(model: PersonaPlex, room: Piggyback | None) -> list[Tensor]:
    """One call steps while another hears some frames and prefills others: inside that step, or with None after it.

    Returns the first's logits, what the second's codes stand for, and the logits that it then gets.
    """
    frames = min(PAGE, model.capacity.context // 2) - 3  # so that there is padding
    speaker, listener = (ProbeCall(model, slot, 2 * slot - 1, frames, 4) for slot in (1, 2))
    heard = [(listener.stream, np.concatenate([listener.row().pcm for _ in range(3)]))]
    model.prefill([speaker.span()])
    if room:
        model.start_piggybacked_step([speaker.row()], room, heard, [listener.span()])()
    else:
        model.step([speaker.row()])
        model.prefill([listener.span()])
        model.encode(heard)
    results = [model.runner.logits[0][:1].float().cpu()]
    codes = torch.as_tensor(listener.stream.tape.recent[None, :, USER], device=model.network.device)
    model.prefill([listener.span()])
    model.step([listener.row()])
    return [*results, model.network.mimi.quantizer.decode(codes).cpu(), model.runner.logits[0][:1].float().cpu()]


def step_seconds(model: PersonaPlex, new_capture: NewCapture, ops: Kernels) -> float:
    """The time of a captured step at a full window: the geometric mean of that for one call and for a batch."""
    capacity = model.capacity
    sizes = {1, min(TIMED_BATCH, capacity.sessions, capacity.pages // capacity.window)}
    runner = Runner(model.network, model.memory, ops, new_capture(), list(sizes))

    def step(rows: int) -> None:
        runner.launch(rows, partial(_age, rows=slice(rows), pages=capacity.context // PAGE))()

    return statistics.geometric_mean(quickest(partial(step, rows), time.perf_counter) for rows in sizes)


def _age(inputs: HostInputs, rows: slice, pages: int) -> None:
    """The rows read pages of their own, whatever those hold, and write only to the scratch page."""
    tables = inputs.tables[rows, :pages]
    tables[:] = 1 + np.arange(tables.size).reshape(tables.shape)
    inputs.spans[rows, 2] = max(0, pages * PAGE - 1)


class ProbeWork:
    """A `Workload`, on the scratch page."""

    def __init__(self, model: PersonaPlex) -> None:
        self._model, runner = model, model.runner
        self.asynchronous = model.network.device.type == "cuda"
        self.batch_sizes, self.piggybacks = runner.sizes, runner.piggybacks
        self.chunk = CHUNK if model.fixed_batch else 1

    def step(self, rows: int, pages: int = 0, piggyback: Piggyback | None = None) -> None:
        model, size = self._model, self._model.fixed_batch or rows

        def fill(inputs: HostInputs) -> None:
            """A step is priced with an adapter on every row, since admission does not know which calls will come."""
            _age(inputs, slice(min(rows, size)), pages)
            if count := len(model.info.adapters):
                inputs.adapter[:] = 1 + np.arange(len(inputs.adapter)) % count

        def pad(inputs: HostPiggyback) -> None:
            fill_spans(inputs, [], model.capacity.context)
            fill_heard(inputs, [], [])

        if piggyback:
            model.runner.stage(piggyback, pad)
        for _ in range(0, rows, size):
            model.runner.launch(size, fill, piggyback)()

    def encode(self, frames: int) -> None:
        self._model.encode([(ProbeCall(self._model, 0, 0, 1).stream, np.zeros(frames * FRAME_SAMPLES, np.float32))])

    def prefill(self, frames: int) -> None:
        self._model.prefill([ProbeCall(self._model, 0, 0, frames).span()])

    def move(self, pages: int) -> None:
        self._model.start_moves([Move(0, 1, to_host=i % 2 == 0) for i in range(pages)])
        self._model.finish_moves()
