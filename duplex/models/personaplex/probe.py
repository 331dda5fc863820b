"""Made-up calls that the model runs before it serves: to time itself, and to check its fast path."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from duplex.cache.formats import Float
from duplex.cache.pages import PAGE, PageTable, pages_for, window_pages
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import Kernels
from duplex.models.base import Directive, Output, Row, Span
from duplex.models.personaplex.model import CHUNK, PersonaPlex
from duplex.models.personaplex.runner import HostInputs, NewCapture, Runner
from duplex.models.personaplex.seeded import seeded_voice
from duplex.models.personaplex.stream import PersonaPlexStream
from duplex.options import SessionOptions
from duplex.prefill.persona import Persona, voice_from_codes
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Move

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


def step_seconds(model: PersonaPlex, new_capture: NewCapture, ops: Kernels) -> float:
    """The time of a captured step at a full window: the geometric mean of that for one call and for a batch.

    The calls read whatever the cache holds, and write only to the scratch page.
    """
    capacity = model.capacity
    sizes = {1, min(TIMED_BATCH, capacity.sessions, capacity.pages // capacity.window)}
    runner = Runner(model.network, model.memory, ops, new_capture(), list(sizes))

    def fill(inputs: HostInputs) -> None:
        inputs.tables[:] = 1 + np.arange(inputs.tables.size).reshape(inputs.tables.shape)
        inputs.spans[:, 2] = capacity.context - 1

    return statistics.geometric_mean(_seconds(partial(runner.run, rows, fill)) for rows in sizes)


def _seconds(work: Callable[[], object]) -> float:
    """The quickest of a few runs; the first may compile or allocate."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and sum(times) < 0.2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _fit(work: Callable[[int], object], most: int) -> Cost:
    """The line through the times for one unit of work and for `most`."""
    one = _seconds(lambda: work(1))
    if most == 1:
        return Cost(0, one)
    per_unit = max((_seconds(lambda: work(most)) - one) / (most - 1), one / 1000)
    return Cost(max(0, one - per_unit), per_unit)


def measure_costs(model: PersonaPlex) -> Costs:
    """Time each kind of work on the scratch page."""
    on_gpu = model.network.device.type == "cuda"

    def probe(frames: int) -> ProbeCall:
        return ProbeCall(model, 0, 0, frames)

    def prefill(frames: int) -> None:
        model.prefill([probe(frames).span()])

    def encode(frames: int) -> None:
        model.encode([(probe(1).stream, np.zeros(frames * FRAME_SAMPLES, np.float32))])

    def move(pages: int) -> None:
        model.start_moves([Move(0, 1, to_host=i % 2 == 0) for i in range(pages)])
        model.finish_moves()

    def take_adapters(inputs: HostInputs) -> None:
        """A step is priced with an adapter on every row, since admission does not know which calls will come."""
        if count := len(model.info.adapters):
            inputs.adapter[:] = 1 + np.arange(len(inputs.adapter)) % count

    def run(rows: int) -> None:
        size = model.fixed_batch or rows
        for _ in range(0, rows, size):
            model.runner.run(size, take_adapters)

    def by_frames(work: Callable[[int], object], most: int) -> Cost:
        return Cost(0, _seconds(lambda: work(CHUNK)) / CHUNK, chunk=CHUNK) if model.fixed_batch else _fit(work, most)

    step = _fit(run, min(model.capacity.sessions, TIMED_BATCH if on_gpu else 4))
    longest = min(256 if on_gpu else 32, (window_pages(model.capacity.context) - 4) * PAGE)
    moves = _fit(move, 8) if model.capacity.host_pages else Cost(0, 0)
    # A step's fixed cost is reading the weights, which prices the pages that it reads too.
    page_s = (step.seconds(1) if model.fixed_batch else step.fixed) * model.page_bytes / model.step_bytes
    return Costs(step, by_frames(encode, 8), by_frames(prefill, longest), moves, page_s / step.per_unit, on_gpu)
